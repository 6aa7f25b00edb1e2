"""What a pickled model holds.

Stored pickles name `fastinfer.pickling.restore`, so it keeps its place, and it reads every version.
They hold no compiled code and nothing of the graph: the receiving machine compiles for its own CPU.
"""

from __future__ import annotations

from typing import Any

from fastinfer.api.model import Model
from fastinfer.errors import InputError, ModelFileError
from fastinfer.formats import describe, saved_from_snapshot
from fastinfer.runtime.options import Options

VERSION = 2  # it added `calibration`, `custom_objects` and `custom_weights`


def contents_of(model: Model) -> dict[str, Any]:
    """Only built-in types, NumPy arrays, and the user's own functions."""
    if (pipeline := model._pipeline) is None:
        raise InputError("the file records no input shape: call predict once before pickling the model")
    return {
        "description": describe(pipeline.saved),
        "weights": pipeline.weights,
        "states": pipeline.engine.state.get(),
        "input_shape": model._found_input_shape,
        "outputs": model._chosen_outputs,
        "options": dict(vars(pipeline.build.options)),
    }


def restore(version: int, contents: dict[str, Any]) -> Model:
    if version > VERSION:
        raise ModelFileError(
            f"The model was pickled in format {version}, newer than {VERSION}: upgrade fastinfer."
        )
    saved = saved_from_snapshot(contents["description"], contents["weights"])
    model = Model(saved, contents["outputs"], Options(**contents["options"]), contents["input_shape"])
    model._built.engine.state.set(contents["states"])
    return model
