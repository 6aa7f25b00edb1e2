"""Holds a graph to the limits while it is being built, so that a hostile config is refused early."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from fastinfer.formats import limits
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import ShapeError, Tensor

_MOST_AXES = 32
_VIEW_ALLOWANCE = 1 << 10  # a view of windows or a broadcast takes no memory, but its kernel walks all of it
_WITHOUT_KERNEL = (p.View, p.Reshape, p.Require, p.Elementwise)  # as a rule
_ONES: dict[str, int] = defaultdict(lambda: 1)


class Budget:
    def __init__(self) -> None:
        self._operations = 0
        self._admitted: set[Hashable] = set()
        self._kernels: set[Hashable] = set()

    def admit(self, x: Tensor) -> None:
        self._operations += 1
        limits.enforce("MAX_OPERATIONS", self._operations, "The number of operations")
        if (kind := (x.shape, *map(type, x.shape), x.dtype, x.is_static, type(x.op))) not in self._admitted:
            _require_size(x)
            self._admitted.add(kind)
        if not (x.is_static or isinstance(x.op, _WITHOUT_KERNEL)):
            self._kernels.add((kind, *(y.shape for y in x.inputs)))
            limits.enforce("MAX_KERNELS", len(self._kernels), "The number of different kernels to compile")


def _require_size(x: Tensor) -> None:
    if x.rank > _MOST_AXES or not all(
        isinstance(n, dims.Symbolic) or (type(n) is int and n >= 0) for n in x.shape
    ):
        raise ShapeError(f"{list(x.shape)[: _MOST_AXES + 1]} is not a shape")
    nbytes = math.prod(max(dims.evaluate(n, _ONES), 1) for n in x.shape) * np.dtype(x.dtype).itemsize
    if isinstance(x.op, p.View):
        nbytes //= _VIEW_ALLOWANCE
    if x.is_static:
        limits.enforce("MAX_WEIGHT_BYTES", nbytes, "The size of a weight or constant")
    else:
        limits.enforce("MAX_ACTIVATION_BYTES", nbytes, "The size of one row of a layer's result")


def require_table(elements: dims.Dim) -> None:
    """For a table that will be computed in NumPy, from settings alone. One of an open size is not."""
    if isinstance(elements, int):
        limits.enforce("MAX_TABLE_ELEMENTS", elements, "The size of a table that a layer's settings ask for")


def require_parts(count: int) -> None:
    """For a list that a lowering is about to make, with an operation for each item."""
    limits.enforce("MAX_OPERATIONS", count, "The number of parts that a layer's settings ask for")
