"""The ways in which a SavedModel or a TensorFlow.js graph can be run, the best first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from fastinfer.errors import FastInferError, InputError, ModelFileError, UnsupportedError
from fastinfer.formats import ModelFile
from fastinfer.formats.keras.containers import Contents, Edit
from fastinfer.formats.tensorflow.graph import Function, Library
from fastinfer.formats.tensorflow.keras_folder import KerasFolder, StaleMetadataError
from fastinfer.formats.tensorflow.keras_objects import read_keras_model, weights_in_order
from fastinfer.formats.tensorflow.lost_masks import LostMasks
from fastinfer.formats.tensorflow.saved_folder import DEFAULT_SIGNATURE, SavedFolder
from fastinfer.formats.tensorflow.signatures import Reading, by_keys, by_signature, only_call, only_outputs
from fastinfer.lowering.replacements import replacement
from fastinfer.lowering.support import why_refused

Built = TypeVar("Built")


def first_that_runs(readings: Iterable[Reading], build: Callable[[ModelFile], Built]) -> Built:
    errors: dict[str, FastInferError] = {}
    for read in readings:
        try:
            with read() as saved:
                return build(saved)
        except StaleMetadataError:
            raise
        except (ModelFileError, UnsupportedError) as error:
            errors.setdefault(str(error), error)
    first, *others = errors.values()
    if others:
        raise type(first)(f"{first}\nRead in another way: {others[0]}") from first
    raise first


def readings_of_folder(
    folder: SavedFolder,
    signature: str | None,
    outputs: Sequence[str] | None,
    custom_objects: Mapping[str, Any],
    edits: Sequence[Edit],
) -> list[Reading]:
    model, root = read_keras_model(folder) if signature is None else None, next(iter(folder.objects), None)
    if model and model.config:
        return _of_layers(KerasFolder(folder, model, _writes), outputs, custom_objects, edits)
    if model and folder.has_call(model.root):
        if outputs:
            raise UnsupportedError(
                f"{folder.label} holds the model as one function, in which outputs= cannot find layers. "
                "Load it in Keras, and use fastinfer.from_keras."
            )
        return [KerasFolder(folder, model, _writes).by_function]
    if signature is None and not folder.signatures and root and folder.has_call(root):  # as on TensorFlow Hub
        name, program = "__call__", only_call(folder.traces(root))
    else:
        name, program = signature or DEFAULT_SIGNATURE, by_keys(folder.signature(signature))
    order = root and weights_in_order(folder, root)
    return by_signature(name, only_outputs(program, outputs), _writes, order or ())


def _of_layers(
    keras: KerasFolder,
    outputs: Sequence[str] | None,
    custom_objects: Mapping[str, Any],
    edits: Sequence[Edit],
) -> list[Reading]:
    """Layer by layer, or as one function. That has no layers to return, nor any for the user to replace."""

    @cache
    def layered() -> ModelFile:
        return keras.by_config(
            edits,
            lambda layer, saved: why_refused(layer, saved, custom_objects) is not None,
            lambda layer: replacement(layer, custom_objects) is not None,
        )

    def by_config() -> ModelFile:
        if culprit := LostMasks(keras, layered()).culprit(outputs):
            raise UnsupportedError(
                f"{culprit}: the model has masks, and the folder does not say what this layer does with them"
                + ". Without outputs=, the model runs as one saved function, which does" * bool(outputs)
            )
        return layered()

    with suppress(ModelFileError, UnsupportedError):  # `by_config` raises it again
        entries = [replacement(layer, custom_objects) for layer in layered().network.walk()]
        if any(entry and not isinstance(entry, type) for entry in entries):
            return [by_config]
        if not outputs and LostMasks(keras, layered()).may_matter():
            return [keras.by_function, by_config]
    return [by_config] if outputs else [by_config, keras.by_function]


def readings_of_graph(
    contents: Contents, signature: str | None, outputs: Sequence[str] | None
) -> list[Reading]:
    assert contents.graph is not None
    if signature not in (None, DEFAULT_SIGNATURE):
        raise InputError(f"{contents.label} has no signature {signature!r}, but only {DEFAULT_SIGNATURE!r}.")
    return by_signature(DEFAULT_SIGNATURE, only_outputs(contents.graph(signature is None), outputs), _writes)


def _writes(function: Function, library: Library) -> dict[int, bool]:
    from fastinfer.layers.tensorflow import assigned, influential

    written = assigned(function, library)
    lasting = influential(function, library) if written else set()
    return {position: position in lasting for position in written}
