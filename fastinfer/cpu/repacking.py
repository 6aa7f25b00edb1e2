"""Packs a small model's weights again and again, as `set_weights` does in a search or a learning loop.

Packing mostly moves numbers about. Here those moves are worked out once, as one array of indices.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastinfer.cpu.plan import Plan
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import toposort
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.graph.tensor import Tensor
from fastinfer.runtime.state import aligned_zeros

_MOST_BYTES = (
    2 << 20
)  # of packed weights. Beyond that the moves themselves are the cost, and indices add to it


class Repacker:
    def __init__(self, plan: Plan) -> None:
        constants, offsets = plan.constants, plan.offsets("weights")
        self._dtype = np.dtype(constants[0].dtype)
        self._sources: list[Tensor] = []  # the weights, and what is computed from them
        places: dict[Tensor, Tensor] = {}  # of each tensor's elements: in a zero and then all the sources
        count = 1
        for x in toposort(constants, _only_moves):
            if _only_moves(x):
                places[x] = replace(x, inputs=tuple(places[y] for y in x.inputs), dtype="int64")
                continue
            numbers = np.arange(count, count := count + dims.fixed(dims.size(x.shape)))
            places[x] = ops.constant(numbers.reshape(dims.concrete(x.shape, {})), "int64")
            self._sources.append(x)
        self._indices = np.zeros((offsets[-1] + plan.prefetch_margin) // self._dtype.itemsize, np.intp)
        for offset, indices in zip(offsets, Oracle().values([places[x] for x in constants]), strict=False):
            self._indices[offset // self._dtype.itemsize :][: indices.size] = indices.ravel()
        self._computed = [x for x in self._sources if not isinstance(x.op, p.Weight | p.Constant)]

    @staticmethod
    def suits(plan: Plan) -> bool:
        return len({x.dtype for x in plan.constants}) == 1 and plan.offsets("weights")[-1] <= _MOST_BYTES

    def packed_weights(self, weights: Sequence[Array]) -> Array:
        computed = Oracle(weights).values(self._computed) if self._computed else iter(())
        parts = [
            weights[op.index]
            if type(op) is p.Weight
            else op.array
            if type(op) is p.Constant
            else next(computed)
            for op in (x.op for x in self._sources)
        ]
        numbers = np.concatenate([(0,), *parts], axis=None, dtype=self._dtype, casting="unsafe")
        packed = aligned_zeros(self._indices.size * self._dtype.itemsize)
        numbers.take(self._indices, out=packed.view(self._dtype), mode="clip")  # which needs no buffer
        return packed


def _only_moves(x: Tensor) -> bool:
    return isinstance(x.op, p.View | p.Reshape | p.Concat) or (isinstance(x.op, p.Pad) and x.op.value == 0)
