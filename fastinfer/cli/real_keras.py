"""Runs a file in the installed Keras of its own generation, watching every layer."""

from __future__ import annotations

import importlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import wraps
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import numpy as np

from fastinfer.api.model import Model
from fastinfer.compare.original import Original
from fastinfer.errors import FastInferError, UnsupportedError
from fastinfer.graph.oracle import Array
from fastinfer.loading.spec import ModelSpec
from fastinfer.util.nest import flatten, map_structure


class RealKeras:
    def __init__(self, spec: ModelSpec, ours: Model) -> None:
        original = Original.of(spec, ours)
        if original.objection:
            raise UnsupportedError(original.objection)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        package, version = _installed(original)
        self.title, self._ours = f"{package} {version}", ours
        try:
            self._keras = importlib.import_module(package)
            self._model = original.load(package)
        except Exception as error:  # Keras fails in every way on its older files
            raise self._failure("open the file", error) from error

    def run(self, inputs: list[Array]) -> tuple[list[Array], dict[str, list[Array]]]:
        """The outputs, and those of each layer that ran once, in the order in which they ran."""
        calls: dict[str, list[Any]] = defaultdict(list)

        def watched(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
            def run_and_note(*args: Any, **kwargs: Any) -> Any:
                calls[name].append(result := call(*args, **kwargs))
                return result

            return run_and_note

        for layer in dict.fromkeys(_leaves(self._model)):
            layer.call = wraps(layer.call)(watched(layer.name, layer.call))
        remaining = iter(inputs)
        try:
            x = map_structure(
                lambda port: self._tensor(next(remaining), port), self._ours._built.lowered.inputs
            )
            outputs = self._arrays(self._model(x, training=False))
            whole = {layer.name for layer in self._ours._built.saved.network.walk()}  # not within a trace
            once = {name: each[0] for name, each in calls.items() if len(each) == 1 and name in whole}
            return outputs, {name: self._arrays(result) for name, result in once.items()}
        except Exception as error:
            raise self._failure("run the model", error) from error

    def _tensor(self, array: Array, port: Any) -> Any:
        if port.dtype != "string" and hasattr(self._keras, "ops"):  # on whichever back end it has
            return self._keras.ops.convert_to_tensor(array, port.dtype)
        tf = importlib.import_module("tensorflow")
        return tf.constant(array) if port.dtype == "string" else tf.cast(array, port.dtype)

    def _arrays(self, tensors: Any) -> list[Array]:
        convert = self._keras.ops.convert_to_numpy if hasattr(self._keras, "ops") else np.asarray
        return [np.asarray(convert(tensor)) for tensor in flatten(tensors) if tensor is not None]

    def _failure(self, action: str, error: Exception) -> FastInferError:
        reason = " ".join(str(error).split())[:300]
        return FastInferError(f"{self.title} cannot {action}, so there is nothing to compare with: {reason}")


def _installed(original: Original) -> tuple[str, str]:
    if original.output_keys is not None:
        if find_spec("tensorflow") is None:
            raise UnsupportedError("a SavedModel needs TensorFlow to compare with: pip install tensorflow")
        return "tensorflow", importlib.import_module("tensorflow").__version__
    is_third = original.generation >= 3
    for package in ("keras", "tf_keras"):
        for found in metadata.distributions(name=package):
            if (int(found.version.partition(".")[0]) >= 3) == is_third:
                return package, found.version
    raise UnsupportedError(
        f"this file needs Keras {3 if is_third else 2} to compare with: pip install 'fastinfer[keras]'"
    )


def _leaves(layer: Any) -> Iterator[Any]:
    """The layers of a model, with nested models opened."""
    for inner in layer.layers:
        yield from _leaves(inner) if hasattr(inner, "predict") else [inner]
