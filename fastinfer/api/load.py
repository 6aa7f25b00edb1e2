"""The two ways to get a model, and their options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fastinfer.api.model import Model
from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats import FileSource, ModelFile, open_model
from fastinfer.formats.keras.aliases import apply_aliases
from fastinfer.formats.keras.containers import Edit
from fastinfer.formats.keras.live import saved_from_keras
from fastinfer.lowering.replacements import in_use
from fastinfer.runtime.options import Options
from fastinfer.util.fork_lock import unforked


def load(
    path: FileSource,
    *,
    weights: FileSource | None = None,
    outputs: Sequence[str] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    device: str = "cpu",
    backend: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    calibration: Any = None,
    seed: int | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> Model:
    """Read a Keras model file and compile it. Nothing in the file is ever imported or run as code.

    path: a .keras, .h5 or architecture JSON file, as a path, bytes or a binary file.
    weights: the weights file of an architecture JSON.
    outputs: names of layers to return instead of the model's outputs.
    custom_objects: by name, functions to run in place of custom layers, activations and Lambda layers.
    device: "cpu", or "cuda" or "cuda:1" for an NVIDIA GPU.
    backend: "auto" for the tuned kernels, or "numba" for the plain ones alone.
    threads: the most that one call uses. By default, all cores that this process may use.
    precision: "float32"; or "bfloat16" or "int8", which trade accuracy for speed in the larger layers.
    calibration: sample inputs, from which int8 takes its scales once instead of from each row.
    seed: for a Dropout that was saved switched on.
    compile, safe_mode: accepted as in Keras, and without effect.
    """
    options = Options.checked(device, backend, threads, precision, seed, calibration)
    with unforked, open_model(path, weights, _aliasing(custom_objects)) as saved:
        return _model(saved, outputs, custom_objects, options)


def from_keras(
    keras_model: Any,
    *,
    outputs: Sequence[str] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    device: str = "cpu",
    backend: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    calibration: Any = None,
    seed: int | None = None,
) -> Model:
    """Compile a live Keras 3 or tf-keras model, with its current weights. The options are `load`'s."""
    options = Options.checked(device, backend, threads, precision, seed, calibration)
    with unforked, saved_from_keras(keras_model, _aliasing(custom_objects)) as saved:
        return _model(saved, outputs, custom_objects, options)


def _aliasing(custom_objects: Any) -> list[Edit]:
    if not isinstance(custom_objects, Mapping | None):
        raise InputError(f"custom_objects must be a dict, not a {type(custom_objects).__name__}")
    return [partial(apply_aliases, custom_objects or {})]


def _model(
    saved: ModelFile, outputs: Any, custom_objects: Mapping[str, Any] | None, options: Options
) -> Model:
    if outputs is not None:
        outputs = [outputs] if isinstance(outputs, str) else outputs
        if not (
            isinstance(outputs, list | tuple) and outputs and all(isinstance(name, str) for name in outputs)
        ):
            raise InputError(f"outputs must be a list of layer names, not {outputs!r}")
    options = replace(options, custom_objects=in_use(saved.network, custom_objects or {}))
    try:
        return Model(saved, outputs and list(outputs), options)
    except UnsupportedError:
        if not outputs or not set(outputs) <= {layer.name for layer in saved.network.walk()}:
            raise
    saved.keep_only(outputs)  # what is in the way may not be needed
    return Model(
        saved, list(outputs), replace(options, custom_objects=in_use(saved.network, options.custom_objects))
    )
