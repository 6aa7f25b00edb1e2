"""Matrix products in register tiles. Dense layers, attention and convolutions all come here.

    for chunk of rows:                  # small enough to stay in cache while all panels pass over it
        for panel of columns:           # the weights are packed panel by panel
            for tile of rows:
                sums[row, vector] = bias
                for k: sums[row, vector] += a[row, k] * panel[k, vector]
                result = formula(sums)

A convolution is a product whose left operand is a view of windows: several axes count its rows, and
several are summed over. Nothing is copied to make it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd

from fastinfer.cpu.target import Target
from fastinfer.cpu.tuned.frame import Array, Frame, Walk, pieces
from fastinfer.cpu.vector import Index, Pointer, Value, Variable, math
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.graph.places import Layout

_IN_FLIGHT = 8  # independent sums that keep two multiply-add units with a latency of four busy
_TALLEST = 12
_SMALL_WEIGHTS = 512 << 10  # bytes that stay in a level-2 cache
_CHUNK_BYTES = {True: 16 << 10, False: 256 << 10}  # of the left operand, for small and for large weights


@dataclass(frozen=True)
class Tiled(p.Primitive):
    """a[*batch, *rows, *pooled, *depth] times panels[*batch, panel, 1 if biased + k, column]."""

    batch_axes: int
    depth_axes: int
    biased: bool  # row 0 of each panel is the bias
    groups: int = 1  # if more, the only batch axis, which the result has within its last axis
    pooled_axes: int = 0  # of which only the largest product is kept


def panel_vectors(target: Target, columns: Dim, lanes: int) -> int:
    """The width of a panel, in vectors: all columns if they fit, or else equal parts."""
    usual, most = (4, 6) if target.registers >= 32 else (2, 3)
    if not isinstance(columns, int):
        return usual
    vectors = max(-(-columns // lanes), 1)
    return vectors if vectors <= most else -(-vectors // -(-vectors // usual))


def tallest_tile(target: Target, vectors: int) -> int:
    """Registers hold the sums, one row of the panel, and one element of the left operand."""
    return min((target.registers - vectors - 1) // vectors, _TALLEST)


@dataclass(frozen=True)
class Panel:
    weights: Pointer
    column: Index  # the first
    counts: Sequence[Index]  # of the columns in each vector that exist


class Product:
    """The geometry of one product, and the tile that all its loops end in."""

    def __init__(self, frame: Frame, op: Tiled) -> None:
        self.frame, self.code, self.op = frame, frame.code, op
        self.a, self.panels = a, panels = frame.operands
        if op.groups > 1:
            frame.outer = [replace(x, layout=_groups_first(x.layout, op.groups)) for x in frame.outer]
        *leading, self.columns = frame.outer[-1].shape
        batch, summed = op.batch_axes, len(a.shape) - op.depth_axes
        self.width = dims.evaluate(panels.shape[-1], {})
        self.lanes = min(self.code.target.lanes(a.layout.dtype), self.width)
        self.pooled = dims.evaluate(dims.size(a.shape[len(leading) : summed]), {})
        self.batches = Walk(self.code, tuple(leading[:batch]), [x.strides[:batch] for x in self.arrays])
        row_shape = (*leading[batch:], *a.shape[len(leading) : summed])
        self.a_rows = Walk(self.code, row_shape, [a.strides[batch:summed]])
        self.rows = Walk(self.code, tuple(leading[batch:]), [x.strides[batch:-1] for x in frame.outer])
        in_panel = tuple(panels.strides[-2] * s for s in Layout.dense("", a.shape[summed:]).strides)
        self.depth = Walk(self.code, a.shape[summed:], [a.strides[summed:], in_panel])

    @property
    def arrays(self) -> list[Array]:
        return [self.a, self.panels, *self.frame.outer]

    def each_panel(self, weights: Pointer, number: Index) -> Iterator[Panel]:
        """Panel `number`: once, or in two branches if the last panel is narrower than the others."""
        start, column = weights + number * self.panels.strides[-3], number * self.width
        starts = range(0, self.width, self.lanes)
        if not isinstance(self.columns, int):
            rest = self.code.value(self.columns) - column
            yield Panel(start, column, [rest - first for first in starts])
            return
        whole, last = divmod(self.columns, self.width)
        for is_last in self.code.either(self.code.value(number) >= whole) if whole and last else [bool(last)]:
            width = last if is_last else self.width
            yield Panel(start, column, [min(width - first, self.lanes) for first in starts if first < width])

    def start_sums(self, panel: Panel, with_bias: bool = True) -> list[Variable]:
        if with_bias and self.op.biased:
            return [self.code.variable(x) for x in self.panel_row(panel, panel.weights)]
        return [
            self.code.variable(self.code.constant(0, self.a.layout.dtype, self.lanes)) for _ in panel.counts
        ]

    def first_row(self, panel: Panel) -> Pointer:
        return panel.weights + self.panels.strides[-2] * self.op.biased

    def panel_row(self, panel: Panel, start: Pointer) -> list[Value]:
        return [(start + i * self.lanes).load(self.lanes) for i in range(len(panel.counts))]

    def each_step(self, unroll: int) -> Iterator[tuple[int, Index, Index]]:
        """Loops over the depth: the step's number within its turn, and its offsets in `a` and the panel."""
        sizes, strides = self.depth.sizes or (1,), [each or (0,) for each in self.depth.strides]
        for in_a, in_panel in self.depth.nested(len(sizes) - 1):
            for first, count in pieces(self.code, sizes[-1], unroll):
                steps = (
                    enumerate(range(count))
                    if isinstance(count, int)
                    else ((0, i) for i in self.code.loop(0, count))
                )
                for number, i in steps:
                    yield number, in_a + (first + i) * strides[0][-1], in_panel + (first + i) * strides[1][-1]

    def tile(self, a: Pointer, panel: Panel, outer: Sequence[Index], first: Index, height: int) -> None:
        """`height` rows of the result."""
        starts = [
            a + offset for (offset,) in _tile_offsets(self.a_rows, first * self.pooled, height * self.pooled)
        ]
        sums = [self.start_sums(panel) for _ in starts]
        inner = self.depth.sizes[-1] if self.depth.sizes else 1
        unroll = (
            inner if isinstance(inner, int) and inner <= 3 else 2 if len(sums) * len(panel.counts) < 16 else 1
        )
        for _, in_a, in_panel in self.each_step(unroll):
            weights = self.panel_row(panel, self.first_row(panel) + in_panel)
            for start, row_sums in zip(starts, sums, strict=True):
                accumulate(row_sums, (start + in_a).load(self.lanes, stride=0), weights)
        values = [[total.value for total in row] for row in sums]
        windows = [values[row : row + self.pooled] for row in range(0, len(values), self.pooled)]
        self.finish(
            [[reduce(math.maximum, x) for x in zip(*each, strict=True)] for each in windows],
            panel,
            outer,
            first,
        )

    def finish(
        self, sums: Sequence[Sequence[Value]], panel: Panel, outer: Sequence[Index], first: Index
    ) -> None:
        def finish_row(values: Sequence[Value], offsets: Sequence[Index]) -> None:
            rows = self.frame.outer_rows([base + offset for base, offset in zip(outer, offsets, strict=True)])
            for i, (value, count) in enumerate(zip(values, panel.counts, strict=True)):
                self.frame.finish(value, rows, panel.column + i * self.lanes, count)

        if len(sums) == 1 or math.is_cheap(self.frame.formula):
            for values, offsets in zip(sums, _tile_offsets(self.rows, first, len(sums)), strict=True):
                finish_row(values, offsets)
            return
        # A long formula would push the sums out of their registers anyway, and its copies compile slowly.
        parked = self.code.local_array(self.a.layout.dtype, len(sums) * self.width)
        for row, values in enumerate(sums):
            for i, value in enumerate(values):
                (parked + row * self.width + i * self.lanes).store(value)
        for index in self.code.loop(0, len(sums)):
            finish_row(self.panel_row(panel, parked + index * self.width), self.rows.offsets(first + index))


def accumulate(sums: Sequence[Variable], element: Value, weights: Sequence[Value]) -> None:
    for total, weight in zip(sums, weights, strict=True):
        total.value = element.times_plus(weight, total.value)


def tiled(frame: Frame, op: Tiled) -> None:
    product = Product(frame, op)
    rows = product.rows.count
    if product.pooled > 1 or dims.surely_at_least(rows, 2):
        _many_rows(product)
    elif rows == 1:
        _one_row(product)
    else:
        for is_single in frame.code.either(frame.code.value(rows).equals(1)):
            (_one_row if is_single else _many_rows)(product)


def _one_row(product: Product) -> None:
    """One row has too few sums to hide their latency, so the depth is dealt out to several sets."""
    code, panels = product.code, product.panels.shape[-3]
    for task in code.loop(*product.frame.share(product.batches.count * panels)):
        batch, number = (0, task) if product.batches.count == 1 else code.value(task).divmod(panels)
        in_a, in_panels, *outer = product.batches.offsets(batch)
        for panel in product.each_panel(product.panels.pointer + in_panels, number):
            sets = [
                product.start_sums(panel, i == 0) for i in range(min(-(-_IN_FLIGHT // len(panel.counts)), 4))
            ]
            for turn, step_a, step_panel in product.each_step(len(sets)):
                weights = product.panel_row(panel, product.first_row(panel) + step_panel)
                accumulate(
                    sets[turn], (product.a.pointer + in_a + step_a).load(product.lanes, stride=0), weights
                )
            product.finish(
                [[_pairwise_sum([x.value for x in each]) for each in zip(*sets, strict=True)]],
                panel,
                outer,
                0,
            )


def _pairwise_sum(values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return _pairwise_sum(values[:half]) + _pairwise_sum(values[half:]) if half else values[0]


def _many_rows(product: Product) -> None:
    code, rows, panels = product.code, product.rows.count, product.panels.shape[-3]
    tall, short = _heights(product)
    chunk = _chunk_rows(product, tall)
    chunks = dims.ceil_div(rows, chunk)
    for task in code.loop(*product.frame.share(product.batches.count * chunks * panels)):
        rest, number = code.value(task).divmod(panels)
        batch, which = (0, rest) if product.batches.count == 1 else rest.divmod(chunks)
        in_a, in_panels, *outer = product.batches.offsets(batch)
        end = code.smaller(which * chunk + chunk, rows)
        for panel in product.each_panel(product.panels.pointer + in_panels, number):
            row = code.variable(which * chunk)
            # A tile that would pass the last row moves back instead, and computes some rows again.
            # Only what is too little for that to pay is left to short tiles.
            spared = 0 if short is None else short if len(panel.counts) < 4 else 2 * short
            stop = end if short is None else (code.value(rows) < tall).choose(0, end - spared)
            for height, limit in [(tall, stop), (short, end)]:
                if height is not None:
                    with code.until(row, limit) as first:
                        tile_start = first.at_most(rows - height)
                        product.tile(product.a.pointer + in_a, panel, outer, tile_start, height)
                        row.value = first + height


def _heights(product: Product) -> tuple[int, int | None]:
    """Rows of the result in a tile; and in a short tile, if there may be too few rows for the first."""
    most = max(tallest_tile(product.code.target, product.width // product.lanes) // product.pooled, 1)
    fewest = dims.evaluate(product.rows.count, dict.fromkeys(dims.symbols_in(product.rows.count), 1))
    is_multiple = product.rows.count in (fewest, fewest * dims.BATCH)
    if not is_multiple or fewest < most:
        if product.rows.count == fewest:
            return max(fewest, 1), None
        short = 1 if product.pooled > 1 else 2
        return most, short if short < most else None
    # One sample's rows are known: waste few of them, and remember that a lower tile loads more.
    return min(range(most, 0, -1), key=lambda height: -(-fewest // height) * (height + 0.4)), None


def _chunk_rows(product: Product, height: int) -> int:
    depth, columns = product.depth.count, product.columns
    if not (isinstance(depth, int) and isinstance(columns, int)):
        return 8 * height
    itemsize = product.a.layout.itemsize
    budget = _CHUNK_BYTES[depth * columns * itemsize <= _SMALL_WEIGHTS]
    return min(max(budget // (max(depth, 1) * itemsize * height), 8), 32) * height


def _tile_offsets(walk: Walk, first: Index, count: int) -> list[list[Index]]:
    """The offsets of rows `first` to `first + count`, with few divisions.

    Tiles start at multiples of `group`, so the rows of a group lie at fixed distances from its first.
    """
    group = 1
    for size in walk.sizes[:0:-1]:
        factor = gcd(size, count // group) if isinstance(size, int) else 1
        group *= factor
        if factor != size:
            break
    else:
        group = count
    bases = [walk.offsets(first + start) for start in range(0, count, group)]
    return [
        [a + b for a, b in zip(base, walk.offsets(i), strict=True)] for base in bases for i in range(group)
    ]


def _groups_first(layout: Layout, groups: int) -> Layout:
    each = layout.shape[-1] // groups
    return Layout.of(
        layout.dtype, (groups, *layout.shape[:-1], each), (each * layout.strides[-1], *layout.strides)
    )
