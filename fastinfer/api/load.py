"""The two ways to get a model, and their options."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastinfer.api.model import Model
from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats import FileSource, ModelFile, open_model
from fastinfer.formats.files import rereadable
from fastinfer.formats.keras.aliases import apply_aliases
from fastinfer.formats.keras.containers import Contents, Edit, open_contents, open_weights
from fastinfer.formats.tensorflow.paths import find_saved_model
from fastinfer.lowering.replacements import in_use
from fastinfer.runtime.options import Options
from fastinfer.util.fork_lock import unforked


def load(
    path: FileSource,
    *,
    weights: FileSource | None = None,
    signature: str | None = None,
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
    """Read a Keras model file and compile it. The file itself never makes anything be imported or run.

    path: a .keras, .h5 or architecture JSON file, as a path, bytes or a binary file. Or the path of a
        SavedModel's folder, or of the model.json of TensorFlow.js.
    weights: the weights file or the TensorFlow checkpoint of an architecture JSON.
    signature: the signature of a SavedModel to run. Inputs and outputs then go by its names.
    outputs: names of layers to return instead of the model's outputs; or some outputs of a signature.
    custom_objects: by name, the classes and functions that Keras would need; or functions in their place.
    device: "cpu", or "cuda" or "cuda:1" for an NVIDIA GPU.
    backend: "auto" for the tuned kernels, or "numba" for the plain ones alone.
    threads: the most that one call uses. By default, all cores that this process may use.
    precision: "float32"; "float64"; or "bfloat16" or "int8", which trade accuracy for speed in large layers.
    calibration: sample inputs, from which int8 takes its scales once instead of from each row.
    seed: for a Dropout that was saved switched on.
    compile, safe_mode: accepted as in Keras, and without effect.
    """
    options = Options.checked(device, backend, threads, precision, seed, calibration)
    path, weights = rereadable(path), weights and rereadable(weights)
    with unforked, ExitStack() as closer:
        folder = find_saved_model(Path(path)) if isinstance(path, str | os.PathLike) else None
        if folder is not None and weights is None:
            return _from_graph(folder, signature, _names(outputs), custom_objects, options, closer)
        contents = open_contents(path, closer)
        if contents.graph is not None and weights is None:
            return _from_graph(contents, signature, _names(outputs), None, options, closer)
        if signature is not None:
            raise InputError(
                "signature= is for a SavedModel or a graph of TensorFlow.js, with its own weights"
            )
        try:
            return _from_file(contents, weights, outputs, custom_objects, options)
        except UnsupportedError as error:
            if not (sys.modules.get("keras") or sys.modules.get("tf_keras")):  # so there are no classes
                raise
            from fastinfer.api.real_classes import registered_objects, revive

            known = registered_objects() | dict(custom_objects or {})
            refusal = error
        if isinstance(weights, str | os.PathLike):  # Keras knows a checkpoint only by its prefix
            weights = open_weights(weights, closer).path or weights
        if not contents.is_tensorflow and (live := revive(path, weights, known)) is not None:
            return _from_live(live, outputs, custom_objects, options)
        if known.keys() - (custom_objects or {}).keys():  # a registered function may be all that is missing
            with suppress(UnsupportedError):
                return _from_file(path, weights, outputs, known, options)
        raise refusal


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
    with unforked:
        return _from_live(keras_model, outputs, custom_objects, options)


def _from_graph(
    source: Path | Contents,
    signature: str | None,
    outputs: list[str] | None,
    custom_objects: Mapping[str, Any] | None,
    options: Options,
    closer: ExitStack,
) -> Model:
    """From the folder of a SavedModel, or from a graph of TensorFlow.js."""
    from fastinfer.api.readings import first_that_runs, readings_of_folder, readings_of_graph
    from fastinfer.formats.tensorflow.saved_folder import SavedFolder

    if isinstance(source, Contents):
        readings = readings_of_graph(source, signature, outputs)
    else:
        folder, edits = SavedFolder(source, closer), _aliasing(custom_objects)
        readings = readings_of_folder(folder, signature, outputs, custom_objects or {}, edits)
    return first_that_runs(  # a model that is one function has been cut down to its `outputs` by now
        readings, lambda saved: _model(saved, None if saved.code.whole else outputs, custom_objects, options)
    )


def _from_file(
    path: FileSource | Contents,
    weights: FileSource | None,
    outputs: Any,
    custom_objects: Mapping[str, Any] | None,
    options: Options,
) -> Model:
    with open_model(path, weights, _aliasing(custom_objects)) as saved:
        return _model(saved, outputs, custom_objects, options)


def _from_live(model: Any, outputs: Any, custom_objects: Mapping[str, Any] | None, options: Options) -> Model:
    from fastinfer.formats.keras.live import saved_from_keras
    from fastinfer.formats.keras.live_layers import has_own_code, keras_of
    from fastinfer.formats.keras.own_code import saved_with_own_code

    if not all(hasattr(model, name) for name in ("save", "layers", "get_config", "_flatten_layers")):
        raise InputError(f"Expected a Keras model, not a {type(model).__name__}.")
    edits, backend = _aliasing(custom_objects), keras_of(model).backend.backend()
    is_plain = not has_own_code(model, custom_objects or {})
    try:
        if is_plain or backend != "tensorflow":  # a simple Lambda layer needs no trace
            saved = saved_from_keras(model, edits)
        else:
            saved = saved_with_own_code(model, custom_objects or {}, edits)
        with saved:
            return _model(saved, outputs, custom_objects, options)
    except UnsupportedError as error:
        if is_plain or backend == "tensorflow":
            raise
        raise UnsupportedError(
            f"The model has code of its own, which is traced with TensorFlow, but Keras runs on {backend} "
            "here. Save the model, and load it in a process with KERAS_BACKEND=tensorflow, giving its "
            f"classes in custom_objects. A pickle made there opens anywhere. Without a trace, {error}"
        ) from error


def _aliasing(custom_objects: Any) -> list[Edit]:
    if not isinstance(custom_objects, Mapping | None):
        raise InputError(f"custom_objects must be a dict, not a {type(custom_objects).__name__}")
    return [partial(apply_aliases, custom_objects or {})]


def _names(outputs: Any) -> list[str] | None:
    if outputs is None or isinstance(outputs, str):
        return None if outputs is None else [outputs]
    if not (isinstance(outputs, list | tuple) and outputs and all(isinstance(name, str) for name in outputs)):
        raise InputError(f"outputs must be a list of layer names, not {outputs!r}")
    return list(outputs)


def _model(
    saved: ModelFile, outputs: Any, custom_objects: Mapping[str, Any] | None, options: Options
) -> Model:
    outputs = _names(outputs)
    if custom_objects and any(layer.class_name == "Lambda" for layer in saved.network.walk()):
        from fastinfer.layers.code.lambda_layer import refuse_other_globals

        refuse_other_globals(saved, custom_objects)
    options = replace(options, custom_objects=in_use(saved.network, custom_objects or {}, saved.code.layers))
    try:
        return Model(saved, outputs and list(outputs), options)
    except UnsupportedError:
        if not outputs or not set(outputs) <= {layer.name for layer in saved.network.walk()}:
            raise
    saved.keep_only(outputs)  # what is in the way may not be needed
    return Model(
        saved,
        list(outputs),
        replace(options, custom_objects=in_use(saved.network, options.custom_objects, ())),
    )
