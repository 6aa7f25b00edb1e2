"""The geometry of a product, and the steps that all its loop nests share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastinfer.cpu.primitives import Tiled
from fastinfer.cpu.tuned.context import KernelContext, LoopNest, Row, strip_mine
from fastinfer.cpu.vector import Index, Pointer, Value, Variable, bfloat16, join, lane_sums, math
from fastinfer.cpu.vector.bytes import add_products
from fastinfer.graph import dims
from fastinfer.schedule.places import Layout
from fastinfer.util.record import Record

CACHE_LINE = 64  # bytes of a cache line


class Panel(Record):
    """One task's operands: a panel of columns, within one entry of the batch."""

    a: Pointer
    weights: Pointer
    epilogue: Sequence[Index]  # offsets in the context's `epilogue` arrays
    column: Index  # the first
    counts: Sequence[Index]  # of the columns that exist, in each vector


class Product:
    def __init__(self, ctx: KernelContext, op: Tiled) -> None:
        self.ctx, self.code, self.op, self.lanes = ctx, ctx.code, op, op.tile.lanes
        a, panels, *self._row_bias = ctx.operands
        self.a, self.panels = a, panels
        self.dtype = {"bytes": "int32", "bfloat16": "float32", None: a.layout.dtype}[op.words]  # of the sums
        self.row_bytes = dims.fixed(panels.shape[-1]) * panels.layout.itemsize  # of a panel
        if op.groups > 1:
            ctx.epilogue = [replace(x, layout=_groups_first(x.layout, op.groups)) for x in ctx.epilogue]
        shape, self.columns = ctx.epilogue[-1].shape[:-1], ctx.epilogue[-1].shape[-1] * op.fold
        batch, summed = op.batch_axes, len(shape)
        self.batches = LoopNest(
            self.code, shape[:batch], [x.strides[:batch] for x in (a, panels, *ctx.epilogue)]
        )
        self.a_rows = LoopNest(self.code, shape[batch:], [a.strides[batch:summed]])
        self.rows = LoopNest(self.code, shape[batch:], [x.strides[batch:-1] for x in ctx.epilogue])
        self.panel_count, self.row_stride = panels.shape[-3], panels.strides[-2]
        self.per_word = 2 if op.words == "bfloat16" else 1  # weights
        self.first_step = self.row_stride * op.biased * self.per_word  # its offset in a panel
        steps = slice(summed, summed + op.depth_axes)
        in_panel = tuple(self.row_stride * stride for stride in Layout.dense("", a.shape[steps]).strides)
        self.depth = LoopNest(self.code, a.shape[steps], [a.strides[steps], in_panel])

    def panel(self, batch: Index, number: Index, joined: int = 1) -> Iterator[Panel]:
        """Yields a task's operands: once, or in two branches if the last panel is narrower than the others.

        Each `joined` neighbours count as one panel.
        """
        if self.op.loop_step != 0:
            last_number = dims.ceil_div(self.panel_count, joined) - 1
            number = (self.code.value(self.op.loop_step) & 1).equals(0).select(number, last_number - number)
        in_a, in_panels, *outer = self.batches.offsets(batch)
        width = self.op.tile.width * joined
        weights = self.panels.pointer + in_panels + number * joined * self.panels.strides[-3]
        panel = Panel(
            self.a.pointer + in_a, weights, outer, number * width, [self.lanes] * (width // self.lanes)
        )
        if not isinstance(self.columns, int):
            rest = self.code.value(self.columns) - panel.column
            yield replace(panel, counts=[rest - first for first in range(0, width, self.lanes)])
            return
        whole, last = divmod(self.columns, width)
        narrow = replace(
            panel, counts=[min(last - first, self.lanes) for first in range(0, last, self.lanes)]
        )
        for is_last in (
            self.code.if_else(self.code.value(number) >= whole) if whole and last else [bool(last)]
        ):
            yield narrow if is_last else panel

    def vectors(self, panel: Panel, start: Pointer, per_word: int = 1) -> list[Value]:
        """One row of the panel. With several vectors `per_word`, they repeat."""
        places = (divmod(i, self.op.tile.vectors) for i in range(len(panel.counts)))
        offsets = (n * self.panels.strides[-3] + i // per_word * self.lanes for n, i in places)
        return [(start + offset).load(self.lanes) for offset in offsets]

    def joined_starts(self, panel: Panel, offset: Index) -> list[Pointer]:
        """The bytes at this offset, in each of the neighbours that were joined."""
        count, between = -(-len(panel.counts) // self.op.tile.vectors), self.panels.strides[-3]
        return [(panel.weights + offset + i * between).to("uint8") for i in range(count)]

    def weights_at(self, panel: Panel, offset: Index) -> list[Value]:
        found = self.vectors(panel, panel.weights + self.first_step + offset, self.per_word)
        if self.op.words == "bfloat16":
            return [bfloat16.widened(words, i % 2) for i, words in enumerate(found)]
        return found

    def start_sums(self, panel: Panel, row: Index, with_bias: bool = True) -> list[Variable]:
        if with_bias and self.op.biased:
            initial = self.vectors(panel, panel.weights.to(self.dtype))
        elif with_bias and self._row_bias:
            initial = [(self._row_bias[0].pointer + row).load(self.lanes, stride=0)] * len(panel.counts)
        else:
            initial = [self.code.constant(0, self.dtype, self.lanes)] * len(panel.counts)
        return [self.code.variable(value) for value in initial]

    def accumulate(self, sums: Sequence[Variable], element: Pointer, weights: Sequence[Value]) -> None:
        if element.dtype == "uint16":
            factor = bfloat16.widened(element.load().cast("int32")).splat(self.lanes)
        elif (fold := self.op.fold) > 1:
            factor = element.load(fold, stride=self.a.strides[-1]).shuffle(
                [*range(fold)] * (self.lanes // fold)
            )
        else:
            factor = element.to(self.dtype).load(self.lanes, stride=0)
        for total, weight in zip(sums, weights, strict=True):
            if self.op.words == "bytes":
                is_signed = element.dtype == "int8"
                total.value = add_products(total.value, factor, weight, is_signed, self.op.can_negate)
            else:
                total.value = factor.fma(weight, total.value)

    def each_step(self, unroll: int) -> Iterator[tuple[int, Index, Index]]:
        """Loops over the depth: each step's number when unrolled, and its offsets in `a` and the panel."""
        sizes = self.depth.sizes or (1,)
        a_stride, panel_stride = (each[-1] if each else 0 for each in self.depth.strides)
        for in_a, in_panel in self.depth.nested(len(sizes) - 1):
            for number, k in unrolled(self, sizes[-1], unroll):
                yield number, in_a + k * a_stride, in_panel + k * panel_stride

    def epilogue_rows(self, panel: Panel, offsets: Sequence[Index]) -> list[Row]:
        return self.ctx.epilogue_rows(
            [base + offset for base, offset in zip(panel.epilogue, offsets, strict=True)]
        )

    def unfolded(self, panel: Panel) -> Panel:
        """The panel with its columns as the result has them."""
        if self.op.fold == 1:
            return panel
        count = sum(panel.counts) // self.op.fold
        assert isinstance(count, int)
        counts = [min(count - first, self.lanes) for first in range(0, count, self.lanes)]
        return replace(panel, column=panel.column // self.op.fold, counts=counts)

    def finish_row(self, sums: Sequence[Value], panel: Panel, offsets: Sequence[Index]) -> None:
        rows = self.epilogue_rows(panel, offsets)
        if self.op.fold > 1:
            sums, panel = lane_sums(sums, self.op.fold), self.unfolded(panel)
        together = math.interleave_factor(self.code, self.ctx.formula)
        done = sum(count == self.lanes for count in panel.counts) // together * together
        for i in range(0, done, together):
            value = join(sums[i : i + together])
            self.ctx.store(value, rows, panel.column + i * self.lanes, value.lanes)
        for i in range(done, len(sums)):
            self.ctx.store(sums[i], rows, panel.column + i * self.lanes, panel.counts[i])


def unrolled(product: Product, length: Index, unroll: int) -> Iterator[tuple[int, Index]]:
    """Loops over `range(length)`, `unroll` steps to an iteration, with each step's number within that."""
    for first, count in strip_mine(product.code, length, unroll):
        if isinstance(count, int):
            yield from ((i, first + i) for i in range(count))
        else:
            yield from ((0, first + i) for i in product.code.loop(0, count))


def _groups_first(layout: Layout, groups: int) -> Layout:
    each = layout.shape[-1] // groups
    strides = (each * layout.strides[-1], *layout.strides)
    return Layout.of(layout.dtype, (groups, *layout.shape[:-1], each), strides)
