"""A vector times a matrix. Each weight is used once, so the time goes into latency and into loading them.

for a few panels of columns:
    for k, or only those where a[k] is not zero:
        sums[k % sets, vector] += a[k] * panel[k, vector]
    result = formula(sums added up)
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd

from fastinfer.cpu.tiling import IN_FLIGHT, MAX_DENSITY
from fastinfer.cpu.tuned.context import strip_mine
from fastinfer.cpu.tuned.matmul.product import CACHE_LINE, Panel, Product, unrolled
from fastinfer.cpu.vector import Index, Pointer, Value
from fastinfer.graph import dims

_WIDEST, _MAX_SUMS = 96, 12  # columns and vectors of the panels that go together
_AHEAD = 8  # steps between asking for weights and using them
_LEVEL_1_BYTES = 32 << 10


def one_row(product: Product) -> None:
    for skips in (
        product.code.if_else(_has_enough_zeros(product)) if product.op.one_row_skips_zeros else [False]
    ):
        _multiply(product, _find_nonzero(product) if skips else None)


def _multiply(product: Product, nonzero: tuple[Pointer, Value] | None) -> None:
    code, joined = product.code, _panels_at_once(product)
    panel_count = dims.ceil_div(product.panel_count, joined)
    for task in code.loop(*product.ctx.thread_range(product.batches.count * panel_count)):
        batch, number = (0, task) if product.batches.count == 1 else code.value(task).divmod(panel_count)
        for panel in product.panel(batch, number, joined):
            # One row has too few sums to hide their latency, so the depth is dealt out to several sets.
            count = min(
                -(-IN_FLIGHT // len(panel.counts)), 8 if dims.surely_at_least(product.depth.count, 32) else 4
            )
            sets = [product.start_sums(panel, 0, with_bias=i == 0) for i in range(count)]
            steps = _each_nonzero(product, panel, *nonzero, count) if nonzero else product.each_step(count)
            for unrolled_step, in_a, in_panel in steps:
                product.accumulate(sets[unrolled_step], panel.a + in_a, product.weights_at(panel, in_panel))
            sums = [_pairwise_sum([total.value for total in column]) for column in zip(*sets, strict=True)]
            product.finish_row(sums, panel, product.rows.offsets(0))


def _panels_at_once(product: Product) -> int:
    """How many panels to join. They are as narrow as a tall tile needs, but one row has registers for more.

    They then share the work of each step, and their weights arrive from memory side by side.
    """
    tile = product.op.tile
    if not isinstance(product.columns, int):
        return 1
    return max(min(_WIDEST // tile.width, _MAX_SUMS // tile.vectors), 1)


def _has_enough_zeros(product: Product) -> Value:
    """Whether skipping pays for this row. Counting its zeros is much quicker than listing the rest."""
    code, lanes, depth = product.code, product.ctx.lanes, dims.fixed(product.depth.count)
    found = code.variable(code.constant(0))
    for first, count in strip_mine(code, depth, lanes):
        found.value += product.a.row(0).load(first, lanes, count).differs(0).bits().intrinsic("ctpop")
    return found.value < int(MAX_DENSITY * depth)


def _find_nonzero(product: Product) -> tuple[Pointer, Value]:
    """The positions in `a` that are not zero, NaN included, and their number. It has no branch to miss."""
    code, lanes = product.code, product.ctx.lanes
    depth, row = dims.fixed(product.depth.count), product.a.row(0)
    positions = code.local_array("int32", depth + max(lanes, _AHEAD))
    found = code.variable(code.constant(0))
    for first, count in strip_mine(code, depth, lanes):
        number = code.value(first).cast("int32")
        ks = code.lane_numbers(lanes, "int32") + number
        if code.target.isa == "avx512" and product.op.streams_weights:
            ks = _scattered(ks, depth)
            values = row.start.gather(ks if row.stride == 1 else ks.cast("int64") * row.stride, count)
        else:
            values = row.load(first, lanes, count)
        is_kept = values.differs(0) & code.first_lanes(count, lanes)
        bits = is_kept.bits()
        if code.target.isa == "avx512":
            (positions + found.value).store(ks.compress(is_kept))
            found.value += bits.intrinsic("ctpop")
            continue
        for lane in range(lanes):
            (positions + found.value).store(number + lane)
            found.value += bits >> lane & 1
    (positions + found.value).store(code.constant(0, "int32", _AHEAD))
    return positions, found.value


def _scattered(ks: Value, depth: int) -> Value:
    """A permutation of `range(depth)`. In rising order, the CPU would also fetch the weights in between."""
    leap = next(n for n in range(depth * 3 // 8, depth) if gcd(n, depth) == 1)
    return (ks * leap).divmod(depth)[1]


def _each_nonzero(
    product: Product, panel: Panel, positions: Pointer, count: Value, unroll: int
) -> Iterator[tuple[int, Index, Index]]:
    """The CPU cannot foresee which weights are next, so it is told: unless that would double the loads."""
    panels = product.panels
    is_large = dims.fixed(dims.size(panels.shape)) * panels.layout.itemsize > _LEVEL_1_BYTES
    prefetches = is_large and product.code.target.vector_bytes < CACHE_LINE
    for unrolled_step, i in unrolled(product, count, unroll):
        if prefetches:
            later = (positions + i + _AHEAD).load().cast("int64") * product.row_stride
            for start in product.joined_starts(panel, product.first_step + later):
                for line in range(0, product.row_bytes, CACHE_LINE):
                    (start + line).prefetch()
        k = (positions + i).load().cast("int64")
        yield unrolled_step, k * product.a.strides[-1], k * product.row_stride


def _pairwise_sum(values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return _pairwise_sum(values[:half]) + _pairwise_sum(values[half:]) if half else values[0]
