"""What a pickled model holds.

Stored pickles name `fastinfer.pickling.restore`, so it keeps its place, and it reads every version.
They hold no compiled code and nothing of the graph: the receiving machine compiles for its own CPU.
"""

from __future__ import annotations

import warnings
from typing import Any

from fastinfer.api.model import Model
from fastinfer.errors import InputError, ModelFileError, UnsupportedError
from fastinfer.formats import describe, saved_from_snapshot
from fastinfer.lowering.replacements import traced_earlier
from fastinfer.runtime.options import Options

VERSION = 3  # 2 added `calibration`, `custom_objects` and `custom_weights`, and 3 traces and derivatives


def contents_of(model: Model) -> dict[str, Any]:
    """Only built-in types, NumPy arrays, and those functions of the user's that use `fastinfer.ops`."""
    try:
        pipeline = model._built
    except InputError:
        raise InputError("the model records no input shape: call predict once before pickling it") from None
    options, traced = pipeline.build.options, pipeline.saved.code.functions
    functions = {name: None if name in traced else each for name, each in options.custom_objects.items()}
    return {
        "description": describe(pipeline.saved),
        "weights": pipeline.weights,
        "states": pipeline.engine.state.get(),
        "input_shape": model._found_input_shape,
        "outputs": model._chosen_outputs,
        "derivatives": [(*each,) for each in model._derivatives],
        "options": vars(options) | {"custom_objects": functions},
    }


def restore(version: int, contents: dict[str, Any]) -> Model:
    if version > VERSION:
        raise ModelFileError(
            f"The model was pickled in format {version}, newer than {VERSION}: upgrade fastinfer."
        )
    try:
        return _model(contents)
    except UnsupportedError as doubt:
        if version > 2:
            raise
        # Those formats were written from some files that are now refused as ambiguous.
        description = contents["description"]
        model = _model(contents | {"description": description | {"keras": (*description["keras"], (), True)}})
        warnings.warn(f"This model predicts as when it was pickled, but check it: {doubt}", stacklevel=2)
        return model


def _model(contents: dict[str, Any]) -> Model:
    saved = saved_from_snapshot(contents["description"], contents["weights"])
    options = Options(**contents["options"])
    saved.code.functions = {name for name, function in options.custom_objects.items() if function is None}
    options.custom_objects.update(dict.fromkeys(saved.code.functions, traced_earlier))
    model = Model(
        saved, contents["outputs"], options, contents["input_shape"], contents.get("derivatives", ())
    )
    model._built.engine.state.set(contents["states"])
    return model
