"""The two ways to get a model, and their options."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

from fastinfer.errors import DeviceError, InputError, UnsupportedError
from fastinfer.formats import FileSource, SavedModel, open_model, saved_from_keras
from fastinfer.model import Model
from fastinfer.runtime.arguments import positive_or_none
from fastinfer.runtime.cores import usable_cores
from fastinfer.runtime.engine import Settings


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
    seed: int | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> Model:
    """Read a Keras model file and compile it. Nothing in the file is ever imported or run as code.

    path: a .keras, .h5 or architecture JSON file, as a path, bytes or a binary file.
    weights: the weights file of an architecture JSON.
    outputs: names of layers to return instead of the model's outputs.
    custom_objects: accepted as in Keras, but it must not name anything that the model uses.
    backend: "auto" for the tuned kernels, or "numba" for the plain ones alone.
    threads: the most that one call uses. By default, all cores that this process may use.
    seed: for a Dropout that was saved switched on.
    compile, safe_mode: accepted as in Keras, and without effect.
    """
    settings = _settings(device, backend, threads, precision, seed)
    with open_model(path, weights) as saved:
        return _model(saved, outputs, custom_objects, settings)


def from_keras(
    keras_model: Any,
    *,
    outputs: Sequence[str] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    device: str = "cpu",
    backend: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    seed: int | None = None,
) -> Model:
    """Compile a live Keras 3 or tf-keras model, with its current weights. The options are `load`'s."""
    settings = _settings(device, backend, threads, precision, seed)
    with saved_from_keras(keras_model) as saved:
        return _model(saved, outputs, custom_objects, settings)


def _model(
    saved: SavedModel, outputs: Any, custom_objects: Mapping[str, Any] | None, settings: Settings
) -> Model:
    if outputs is not None:
        outputs = [outputs] if isinstance(outputs, str) else outputs
        if not (
            isinstance(outputs, list | tuple) and outputs and all(isinstance(name, str) for name in outputs)
        ):
            raise InputError(f"outputs must be a list of layer names, not {outputs!r}")
    if custom_objects:  # Keras would run the caller's object in place of its own one of that name
        settings_used = (
            value
            for layer in saved.network.walk()
            for key, value in layer.config.items()
            if "activation" in key
        )
        used = {layer.class_name for layer in saved.network.walk()} | {
            x for x in settings_used if isinstance(x, str)
        }
        replaced = [
            name for name, value in custom_objects.items() if name in used and not _is_from_keras(value)
        ]
        if replaced:
            raise UnsupportedError(
                f"custom_objects: the model uses {replaced}, and custom code cannot be run"
            )
    return Model(saved, outputs, settings)


def _is_from_keras(value: object) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in ("keras", "tf_keras", "tensorflow")


def _settings(device: str, backend: str, threads: Any, precision: str, seed: Any) -> Settings:
    if device != "cpu":
        raise DeviceError(f"device={device!r} is not available: fastinfer runs on 'cpu'")
    if precision != "float32":
        raise UnsupportedError(f"precision={precision!r} is not available: fastinfer computes in 'float32'")
    if backend not in ("auto", "numba"):
        raise InputError(f"backend must be 'auto' or 'numba', not {backend!r}")
    if seed is not None and not hasattr(seed, "__index__"):
        raise InputError(f"seed must be an integer or None, not {seed!r}")
    seed = int.from_bytes(os.urandom(8)) if seed is None else operator.index(seed) % 2**64
    return Settings(
        backend == "auto", min(positive_or_none("threads", threads) or usable_cores(), 1024), seed
    )
