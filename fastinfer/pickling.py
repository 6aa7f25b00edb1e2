"""What a pickled model holds.

Stored pickles name `fastinfer.pickling.restore`, so it keeps its place, and it reads every version.
They hold no compiled code and nothing of the graph: the receiving machine compiles for its own CPU.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fastinfer.errors import ModelFileError
from fastinfer.formats import saved_from_snapshot
from fastinfer.options import Options

if TYPE_CHECKING:
    from fastinfer.model import Model

VERSION = 2  # it added `calibration`, `custom_objects` and `custom_weights`


def contents_of(model: Model) -> dict[str, Any]:
    """Only built-in types, NumPy arrays, and the user's own functions."""
    pipeline = model._built
    return {
        "description": model._description,
        "weights": pipeline.weights,
        "states": pipeline.engine.states(),
        "input_shape": model._found_input_shape,
        "outputs": model._chosen_outputs,
        "options": dict(vars(pipeline.engine.options)),
    }


def restore(version: int, contents: dict[str, Any]) -> Model:
    from fastinfer.model import Model

    if version > VERSION:
        raise ModelFileError(
            f"The model was pickled in format {version}, newer than {VERSION}: upgrade fastinfer."
        )
    saved = saved_from_snapshot(contents["description"], contents["weights"])
    model = Model(saved, contents["outputs"], Options(**contents["options"]), contents["input_shape"])
    model._built.engine.set_states(contents["states"])
    return model
