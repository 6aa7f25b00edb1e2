"""The first rows of a file, as samples of a model's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.scoring.parts import Request
from fastinfer.scoring.sources import read_parts


def first_rows(path: Path, ports: Sequence[Port], count: int) -> list[Array]:
    with read_parts(path, None, Request(ports, count)) as parts:
        return [x[:count].copy() for x in next(parts).inputs]
