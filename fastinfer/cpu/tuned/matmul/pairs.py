"""A product of bfloat16 that takes two steps of the depth at once, with the CPU's dot product of pairs.

It reads the same panels as one row does. That one takes single steps, so that it can skip each zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy

from fastinfer.cpu.primitives import Tiled
from fastinfer.cpu.tuned.context import Array, KernelContext
from fastinfer.cpu.tuned.matmul.product import Panel, Product
from fastinfer.cpu.vector import Index, Pointer, Value, Variable, bfloat16
from fastinfer.schedule.places import Layout


class ProductOfPairs(Product):
    def __init__(self, ctx: KernelContext, op: Tiled) -> None:
        (a, panels), ctx = ctx.operands, copy(ctx)
        (count, rows, words), (panel_stride, row_stride, _) = panels.shape, panels.strides
        every_second = Layout.of("uint16", (*a.shape[:-1], a.shape[-1] // 2), (*a.strides[:-1], 2))
        two_rows_as_one = Layout.of("int32", (count, rows // 2, 2 * words), (panel_stride, 2 * row_stride, 1))
        ctx.operands = [Array(a.pointer, every_second), Array(panels.pointer, two_rows_as_one)]
        super().__init__(ctx, op)

    def weights_at(self, panel: Panel, offset: Index) -> list[Value]:
        start = panel.weights + self.row_stride * self.op.biased + offset
        first, second = (self.vectors(panel, row, 2) for row in (start, start + self.row_stride // 2))
        return [bfloat16.paired(*words, i % 2) for i, words in enumerate(zip(first, second, strict=True))]

    def accumulate(self, sums: Sequence[Variable], element: Pointer, weights: Sequence[Value]) -> None:
        pair = element.to("int32").load(self.lanes, stride=0)
        for total, weight in zip(sums, weights, strict=True):
            total.value = bfloat16.add_pair_products(total.value, pair, weight)
