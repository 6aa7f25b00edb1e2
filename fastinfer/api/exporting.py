"""`Model.export`: hands a pipeline to the writer of the format."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fastinfer.api.pipeline import Pipeline
from fastinfer.api.standalone import Standalone
from fastinfer.errors import InputError
from fastinfer.export.front import Description
from fastinfer.export.library import write_library
from fastinfer.export.request import Export
from fastinfer.export.wheel import write_wheel
from fastinfer.runtime.compiled import Compiled
from fastinfer.util.nest import flatten

_FACTS = ("input_names", "input_shape", "output_names", "output_shape")


def export(model: Any, pipeline: Pipeline, request: Export, format: str, version: str | None) -> list[Path]:
    lowered, weights = pipeline.lowered, pipeline.weights_for(pipeline.lowered)
    if format not in ("c", "wheel"):
        raise InputError(f"format must be 'c' or 'wheel', not {format!r}")
    if format == "c":
        if version is not None:
            raise InputError("only a wheel has a version")
        return write_library(request, lowered, pipeline.build, weights)

    def describe(compiled: Compiled) -> Description:
        keys = pipeline.shortcut()[1:] if compiled.signature.rows_are_independent else (None, None)
        facts = {name: _plain(getattr(model, name)) for name in _FACTS}
        returned = pipeline.structured(flatten(lowered.outputs))
        return Description(Standalone(pipeline, compiled), returned, facts, *keys)

    return [write_wheel(request, version, pipeline.build, weights, describe)]


def _plain(value: Any) -> Any:
    """A like value of Python's own types, whose `repr` is a literal."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value if value is None else str(value) if isinstance(value, str) else int(value)
