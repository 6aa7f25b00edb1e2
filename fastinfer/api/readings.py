"""The ways in which a SavedModel or a TensorFlow.js graph can be run, the best first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats import ModelFile
from fastinfer.formats.keras.containers import Contents, Edit
from fastinfer.formats.tensorflow.graph import Function, Library
from fastinfer.formats.tensorflow.keras_folder import KerasFolder
from fastinfer.formats.tensorflow.keras_objects import read_keras_model, weights_in_order
from fastinfer.formats.tensorflow.lost_masks import LostMasks
from fastinfer.formats.tensorflow.saved_folder import SavedFolder
from fastinfer.formats.tensorflow.signatures import by_keys, by_signature
from fastinfer.lowering.replacements import replacement
from fastinfer.lowering.support import _reason

Reading = Callable[[], ModelFile]  # it may be refused, and then the next is tried
_DEFAULT = "serving_default"


def readings_of_folder(
    path: Path,
    signature: str | None,
    outputs: Sequence[str] | None,
    custom_objects: Mapping[str, Any],
    edits: Sequence[Edit],
    closer: ExitStack,
) -> Iterator[Reading]:
    folder = SavedFolder(path, closer)
    model = read_keras_model(folder) if signature is None else None
    if model is None or not (model.config or folder.has_call(model.root)):
        program = by_keys(folder.signature(signature), outputs)
        order = weights_in_order(folder, folder.objects[0]) if folder.objects else None
        yield from _ready(by_signature(signature or _DEFAULT, program, _writes, order or ()))
        return
    keras, deferred = KerasFolder(folder, model, _writes), list[ModelFile]()

    def by_config() -> ModelFile:
        saved = deferred[0] if deferred else keras.by_config(edits, is_refused, is_replaced)
        masks = LostMasks(keras, saved)
        if not deferred and not outputs and masks.may_matter():
            deferred.append(saved)
            return keras.by_function()
        if culprit := masks.culprit(outputs):
            raise UnsupportedError(
                f"{culprit}: the model has masks, and the folder does not say what this layer does with them"
                + ". Without outputs=, the model runs as one saved function, which does" * bool(outputs)
            )
        return saved

    def is_refused(layer: Any, saved: ModelFile) -> bool:
        return _reason(layer, saved, custom_objects) is not None

    def is_replaced(layer: Any) -> bool:
        return replacement(layer, custom_objects) is not None

    if model.config is not None:
        yield by_config
    elif outputs:
        raise UnsupportedError(
            f"{folder.label} holds the model as one function, in which outputs= cannot find layers. "
            "Load it in Keras, and use fastinfer.from_keras."
        )
    if deferred:
        yield by_config
    elif not outputs:
        yield keras.by_function


def readings_of_graph(
    contents: Contents, signature: str | None, outputs: Sequence[str] | None
) -> Iterator[Reading]:
    from fastinfer.formats.tfjs.graph_model import as_predict_takes

    assert contents.graph is not None
    if signature not in (None, _DEFAULT):
        raise InputError(f"{contents.label} has no signature {signature!r}, but only {_DEFAULT!r}.")
    document, program = contents.graph()
    program = by_keys(program, outputs)
    if signature is None:
        program = as_predict_takes(document, program)
    return _ready(by_signature(_DEFAULT, program, _writes))


def _ready(models: Iterator[ModelFile]) -> Iterator[Reading]:
    return (partial(lambda saved: saved, saved) for saved in models)


def _writes(function: Function, library: Library) -> dict[int, bool]:
    from fastinfer.layers.tensorflow import assigned, influential

    written = assigned(function, library)
    lasting = influential(function, library) if written else set()
    return {position: position in lasting for position in written}
