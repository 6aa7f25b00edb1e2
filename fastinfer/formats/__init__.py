"""File bytes to layers, wiring and weights, alike for every Keras generation.

    with open_model("model.keras") as saved:
        needs = ...                          # walk saved.network and say which weights each layer must have
        weights = saved.read_weights(needs)

docs/formats.md lists the quirks of the formats, and docs/security.md what makes any file safe to read.
"""

from fastinfer.formats.architecture import (
    Call,
    FunctionName,
    Layer,
    Needs,
    Network,
    OtherLayout,
    Source,
    WeightKey,
    WeightSpec,
)
from fastinfer.formats.files import FileSource
from fastinfer.formats.keras.containers import open_model
from fastinfer.formats.model_file import ModelFile
from fastinfer.formats.snapshot import describe, saved_from_snapshot, without_weights
from fastinfer.formats.writer import Writer

__all__ = [
    "Call",
    "FileSource",
    "FunctionName",
    "Layer",
    "ModelFile",
    "Needs",
    "Network",
    "OtherLayout",
    "Source",
    "WeightKey",
    "WeightSpec",
    "Writer",
    "describe",
    "open_model",
    "saved_from_snapshot",
    "without_weights",
]
