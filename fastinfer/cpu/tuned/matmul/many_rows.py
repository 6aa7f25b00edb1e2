"""A matrix times a matrix.

for chunk of rows:                  # small enough to stay in cache while all panels pass over it
    for panel of columns:           # the weights are packed panel by panel
        for tile of rows:
            sums[row, vector] = bias
            for k: sums[row, vector] += a[row, k] * panel[k, vector]
            result = formula(sums)
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from fastinfer.cpu.tiling import IN_FLIGHT
from fastinfer.cpu.tuned.context import LoopNest
from fastinfer.cpu.tuned.matmul.product import CACHE_LINE, Panel, Product
from fastinfer.cpu.vector import Index, Value, math
from fastinfer.graph import dims

_SHORT = 2  # rows in the tile for leftovers
_CACHED_BYTES = 512 << 10  # what can be counted on to stay in a level-2 cache
_CHUNK_BYTES = {True: 16 << 10, False: 256 << 10}  # of the left operand, by whether the weights stay cached


def many_rows(product: Product) -> None:
    code, rows, chunk = product.code, product.rows.count, _chunk_rows(product)
    chunks = dims.ceil_div(rows, chunk)
    for task in code.loop(*product.ctx.thread_range(product.batches.count * chunks * product.panel_count)):
        rest, number = code.value(task).divmod(product.panel_count)
        batch, which = (0, rest) if product.batches.count == 1 else rest.divmod(chunks)
        tiles(product, batch, number, which * chunk, code.value(code.minimum(which * chunk + chunk, rows)))


def tiles(product: Product, batch: Index, number: Index, begin: Value, end: Value) -> None:
    """Computes one panel for the rows from `begin`, which is a multiple of the tile's height."""
    code, rows = product.code, product.rows.count
    for panel in product.panel(batch, number):
        row = code.variable(begin)
        prefetcher = _Prefetcher(product, panel, end - begin) if product.op.streams_weights else None
        for height, stop in _stops(product, len(panel.counts), end).items():
            with code.while_below(row, stop) as first:
                _tile(product, panel, first.at_most(rows - height), height, prefetcher)
                row.value = first + height


def _stops(product: Product, vectors: int, end: Value) -> dict[int, Index]:
    """The heights of the tiles, and up to which row each is used.

    A tile that would pass the last row moves back instead, and computes some rows again. Where that would
    be much of the work, lower tiles take the last rows.
    """
    rows, tall = product.rows.count, product.op.tile.height
    if tall > _SHORT and not dims.surely_at_least(rows, tall):
        spared = _SHORT * (1 if vectors < 4 else 2)
        return {tall: (product.code.value(rows) < tall).select(0, end - spared), _SHORT: end}
    is_one_axis = len(product.rows.sizes) == len(product.a_rows.sizes) == 1  # so a tile may start anywhere
    if isinstance(rows, int) and is_one_axis and rows < 4 * tall and (tall - 1) * vectors >= IN_FLIGHT:
        lower = -rows % tall  # so many tiles with a row less fit exactly
        if lower and lower * (tall - 1) < rows:
            return {tall: rows - lower * (tall - 1), tall - 1: end}
    return {tall: end}


class _Prefetcher:
    """Fetches the next panel's weights from memory, bit by bit while this panel's tiles are computed."""

    def __init__(self, product: Product, panel: Panel, rows: Value) -> None:
        code, tile = product.code, product.op.tile
        self._next = panel.weights.to("uint8") + product.panels.shape[-2] * product.row_bytes
        self._pace = code.value(product.row_bytes * tile.height).divmod(rows)[0].at_most(2 * CACHE_LINE)
        self._done = code.variable(code.constant(0))
        few_tiles = dims.surely_at_least(
            tile.vectors * tile.height - 1, dims.substitute(product.rows.count, dims.BATCH, 1)
        )
        self._lines = 2 if few_tiles else 1

    def step(self) -> None:
        for line in range(self._lines):
            (self._next + self._done.value + line * CACHE_LINE).prefetch(level=2)
        self._done.value += self._pace


def _tile(product: Product, panel: Panel, first: Index, height: int, prefetcher: _Prefetcher | None) -> None:
    starts = [panel.a + offset for (offset,) in _row_offsets(product.a_rows, first, height)]
    _prefetch_epilogue(product, panel, first, height)
    sums = [product.start_sums(panel, first + i) for i in range(height)]
    for _, in_a, in_panel in product.each_step(_unroll(product, height * len(panel.counts))):
        weights = product.weights_at(panel, in_panel)
        for start, row_sums in zip(starts, sums, strict=True):
            product.accumulate(row_sums, start + in_a, weights)
        if prefetcher is not None:
            prefetcher.step()
    _finish(product, panel, first, [[total.value for total in row] for row in sums])


def _unroll(product: Product, sums: int) -> int:
    # Across unrolled steps, LLVM keeps what neighbouring windows share, and moves sums from register to
    # register. With only sixteen of those, either pushes sums out to the stack.
    if product.code.target.registers <= 16:
        return 1
    inner = product.depth.sizes[-1] if product.depth.sizes else 1
    return max(inner, 1) if isinstance(inner, int) and inner <= 3 else 2 if sums < 16 else 1


def _prefetch_epilogue(product: Product, panel: Panel, first: Index, height: int) -> None:
    """Prefetches a tile's short pieces of a large result and residual, which the CPU would not foresee."""
    result = product.ctx.epilogue[-1].layout
    size = dims.substitute(dims.size(result.shape), dims.BATCH, 1) * result.itemsize
    if product.panel_count == 1 or dims.surely_at_least(_CACHED_BYTES // 2, size):
        return
    panel = product.unfolded(panel)
    for offsets in _row_offsets(product.rows, first, height):
        for row, array in zip(product.epilogue_rows(panel, offsets), product.ctx.epilogue, strict=True):
            if any(array.strides[:-1]) and row.stride == 1:
                for column in range(
                    0, len(panel.counts) * product.lanes, CACHE_LINE // array.layout.itemsize
                ):
                    row.at(panel.column + column).prefetch()


def _finish(product: Product, panel: Panel, first: Index, sums: Sequence[Sequence[Value]]) -> None:
    if math.is_cheap(product.ctx.formula) and product.op.fold <= 2:
        for values, offsets in zip(sums, _row_offsets(product.rows, first, len(sums)), strict=True):
            product.finish_row(values, panel, offsets)
        return
    # A long formula would push the sums out of their registers anyway, and its copies compile slowly.
    width = product.op.tile.width
    spilled = product.code.local_array(product.dtype, len(sums) * width)
    for row, values in enumerate(sums):
        for i, value in enumerate(values):
            (spilled + row * width + i * product.lanes).store(value)
    for index in product.code.loop(0, len(sums)):
        values = product.vectors(panel, spilled + index * width)
        product.finish_row(values, panel, product.rows.offsets(first + index))


def _chunk_rows(product: Product) -> int:
    depth, columns, height = product.depth.count, product.columns, product.op.tile.height
    if not (isinstance(depth, int) and isinstance(columns, int)):
        return 8 * height
    itemsize = product.panels.layout.itemsize
    budget = _CHUNK_BYTES[depth * columns * itemsize <= _CACHED_BYTES]
    return min(max(budget // (max(depth, 1) * itemsize * height), 12), 40) * height


def _row_offsets(nest: LoopNest, first: Index, count: int) -> list[list[Index]]:
    """The offsets of rows `first` to `first + count`, with few divisions.

    Tiles start at multiples of `group`, so the rows of a group lie at fixed distances from its first.
    """
    group = 1
    for size in nest.sizes[:0:-1]:
        factor = gcd(size, count // group) if isinstance(size, int) else 1
        group *= factor
        if factor != size:
            break
    else:
        group = count
    bases = [nest.offsets(first + start) for start in range(0, count, group)]
    return [
        [a + b for a, b in zip(base, nest.offsets(i), strict=True)] for base in bases for i in range(group)
    ]
