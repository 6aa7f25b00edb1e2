"""Runs a file in the installed Keras of its own generation, watching every layer."""

from __future__ import annotations

import importlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from fastinfer.api.model import Model
from fastinfer.errors import FastInferError, UnsupportedError
from fastinfer.graph.oracle import Array
from fastinfer.util.nest import flatten, map_structure


class RealKeras:
    def __init__(self, path: Path, weights: Path | None, ours: Model) -> None:
        if any(x.class_name == "Lambda" for x in ours._built.saved.network.walk()):
            raise UnsupportedError("Keras would run the code that the file holds for its Lambda layer")
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        package, version = _installed(is_third=ours._generation >= 3)
        self.title, self._ours = f"{package} {version}", ours
        try:
            self._keras = importlib.import_module(package)
            if path.suffix.lower() == ".json":
                self._model = self._keras.models.model_from_json(json.dumps(json.loads(path.read_bytes())))
            else:
                self._model = self._keras.models.load_model(str(path), compile=False)
            if weights:
                self._model.load_weights(str(weights))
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
            layer.call = watched(layer.name, layer.call)
        remaining = iter(inputs)
        try:
            x = map_structure(
                lambda port: self._tensor(next(remaining), port), self._ours._built.lowered.inputs
            )
            outputs = self._arrays(self._model(x, training=False))
            return outputs, {name: self._arrays(each[0]) for name, each in calls.items() if len(each) == 1}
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


def _installed(is_third: bool) -> tuple[str, str]:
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
