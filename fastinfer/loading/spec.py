"""A model as the flags of a command describe it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastinfer.api.load import load
from fastinfer.api.model import Model
from fastinfer.errors import InputError, ModelFileError, UnsupportedError
from fastinfer.graph.oracle import Array
from fastinfer.loading.input_specs import ADVICE, InputSpec, Rows, as_found, as_given
from fastinfer.lowering.lower import Derivative
from fastinfer.scoring.parts import Request
from fastinfer.scoring.sources import first_rows
from fastinfer.util.nest import flatten, map_structure

CALIBRATION_ROWS = 1000

_EXACT_IN_FLOAT32 = 1 << 24  # all whole numbers below it are


@dataclass(frozen=True)
class Loaded:
    """A model whose inputs are settled."""

    model: Model
    specs: tuple[InputSpec, ...] = ()  # one for each input, if the file declares none

    @property
    def assumes_floats(self) -> bool:
        return any(spec.is_assumed for spec in self.specs)

    def require_exact(self, arrays: Sequence[Array]) -> None:
        """Refuses what may be ids that lost digits, where float32 is only assumed."""
        for spec, x in zip(self.specs, arrays, strict=False):
            if spec.is_assumed and x.dtype.kind in "fiu" and np.any(abs(x) >= _EXACT_IN_FLOAT32):
                raise InputError(
                    f"input {spec.name!r} holds a number beyond {_EXACT_IN_FLOAT32:,}, which float32 would "
                    f"round, and the model's file does not say if it takes integers. {ADVICE}"
                )


@dataclass(frozen=True)
class ModelSpec:
    """Plain data, which can go to another process."""

    path: Path
    weights: Path | None = None
    signature: str | None = None
    custom_objects: tuple[str, ...] = ()  # files and modules
    input_specs: tuple[InputSpec, ...] = ()
    calibration: Path | None = None  # a file of sample rows
    derivatives: tuple[Derivative, ...] = ()

    @property
    def saved_model(self) -> Path | None:
        """The folder, if the model is a SavedModel."""
        folder = self.path.parent if self.path.name == "saved_model.pb" else self.path
        return folder if (folder / "saved_model.pb").exists() else None

    def objects(self) -> dict[str, Any]:
        """Imports the user's modules, and gives the `custom_objects` in them."""
        from fastinfer.loading.custom_objects import gather

        return gather(self.custom_objects, self.path)

    def load(self, rows: Rows | None = None, **options: Any) -> Loaded:
        """`rows` may show the inputs of a model that declares none. `options` go to `fastinfer.load`."""
        # What the user's code prints must not mix with the results.
        with redirect_stdout(sys.stderr) if self.custom_objects else nullcontext():
            files: dict[str, Any] = {"weights": self.weights}
            files |= {"signature": self.signature} if self.signature else {}
            files |= {"custom_objects": self.objects()} if self.custom_objects else {}
            if self.calibration is not None:  # the model's inputs say how to read the file
                rows = rows or Rows(self.calibration)
                ports = self._settled(load(self.path, **files), rows).model.inputs
                options["calibration"] = first_rows(self.calibration, Request(ports, CALIBRATION_ROWS))
            loaded = self._settled(load(self.path, **files, **options), rows)
            for kind, wrt in self.derivatives:
                loaded = Loaded(loaded.model._derive(kind, wrt), loaded.specs)
            return loaded

    def _settled(self, model: Model, rows: Rows | None) -> Loaded:
        if model._unbuilt is None:
            return Loaded(model)
        specs = as_given(self.input_specs) if self.input_specs else as_found(model, rows)
        loaded = Loaded(model, tuple(flatten(specs)))
        try:
            model._pipeline_for(map_structure(InputSpec.row, specs))
        except (ModelFileError, UnsupportedError) as error:
            if not loaded.assumes_floats:
                raise
            advice = f"The file does not record the inputs' dtypes, so float32 was tried. {ADVICE}."
            raise type(error)(f"{advice}\n{error}") from error
        return loaded
