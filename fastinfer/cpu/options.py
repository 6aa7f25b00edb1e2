"""The choices that the CPU's passes depend on."""

from __future__ import annotations

from collections.abc import Sequence

from fastinfer.cpu.target import Target
from fastinfer.graph.oracle import Array
from fastinfer.util.record import Record


class CpuOptions(Record):
    target: Target
    tuned: bool = True  # or else only plain Numba kernels
    precision: str = "float32"
    samples: Sequence[Array] | None = None  # of the graph's inputs, to calibrate int8 on
    is_stream: bool = False  # then the open length is mostly 1
