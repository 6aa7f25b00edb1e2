"""The arrays of one head, in one row of the batch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastinfer.cpu.primitives import Attend
from fastinfer.cpu.tuned.context import Array, KernelContext, Row
from fastinfer.cpu.vector import Builder, Index, Value
from fastinfer.schedule.places import Layout
from fastinfer.util.record import Record


class Head(Record):
    ctx: KernelContext
    op: Attend
    queries: Array
    keys: Array
    values: Array
    terms: list[Array]  # [key, query]
    epilogue: list[Array]

    @staticmethod
    def of(ctx: KernelContext, op: Attend, offsets: Sequence[Index]) -> Head:
        queries, keys, values, *others = (
            Array(x.pointer + offset, Layout(x.layout.dtype, x.shape[-2:], x.strides[-2:]))
            for x, offset in zip((*ctx.operands, *ctx.epilogue), offsets, strict=True)
        )
        count = len(ctx.operands) - 3
        return Head(ctx, op, queries, keys, values, others[:count], others[count:])

    @property
    def code(self) -> Builder:
        return self.ctx.code

    def filled(self, number: float, lanes: int) -> Value:
        return self.code.constant(number, self.queries.layout.dtype, lanes)

    def lowest(self, lanes: int) -> Value:
        """The first of the largest logits. It is finite, so that logits of -inf can be taken from it."""
        return self.filled(float(np.finfo(self.queries.layout.dtype).min), lanes)

    def result_rows(self, query: Index) -> list[Row]:
        return [row_of(x, query) for x in self.epilogue]


def row_of(matrix: Array, index: Index) -> Row:
    return matrix.row(index * matrix.strides[0])
