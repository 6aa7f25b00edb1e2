"""The first rows of a file, as samples of a model's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastinfer.api.load import load
from fastinfer.api.model import Model
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.scoring.parts import Request
from fastinfer.scoring.sources import read_parts

CALIBRATION_ROWS = 1000


def first_rows(path: Path, ports: Sequence[Port], count: int) -> list[Array]:
    with read_parts(path, None, Request(ports, count)) as parts:
        return [x[:count].copy() for x in next(parts).inputs]


def load_calibrated(model: Path, samples: Path | None, **options: Any) -> Model:
    if samples is not None:  # the model's inputs say how to read the file
        ports = load(model, weights=options.get("weights")).inputs
        options["calibration"] = first_rows(samples, ports, CALIBRATION_ROWS)
    return load(model, **options)
