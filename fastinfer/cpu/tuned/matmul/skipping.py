"""A matrix with many zeros, as a ReLU leaves, times a matrix.

A tile shares each weight among its rows, so it cannot skip the zeros of any. Here rows go one by one, and
each multiply-add loads its weight: from a block of them that stays in the level-1 cache for all rows.

for chunk of rows:
    for a few panels of columns:            # in tiles instead, if a sample of the rows has too few zeros
        for block of the depth:
            for row:
                for k, where a[row, k] is not zero: sums[row, vector] += a[row, k] * panel[k, vector]
        result = formula(sums)

Both ways add in the same order, so the zeros of one row do not change the results of another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastinfer.cpu.tiling import MAX_DENSITY
from fastinfer.cpu.tuned.matmul.many_rows import tiles
from fastinfer.cpu.tuned.matmul.product import CACHE_LINE, Panel, Product
from fastinfer.cpu.vector import Index, Pointer, Value, Variable, join
from fastinfer.graph import dims

_LONGEST_BLOCK = 64  # steps of the depth: the bits of a word
_BLOCK_BYTES = 24 << 10  # of weights, in a level-1 cache of 32 KB
_MAX_SUMS = 12  # vectors
_MAX_ROWS = 96  # in a chunk, whose sums are on the stack
_MIN_ROWS = 24  # in a thread's strip, to repay loading the weights
_SAMPLED_ROWS = 4


def skipping_zeros(product: Product) -> None:
    code, tile, panel_count = product.code, product.op.tile, dims.fixed(product.panel_count)
    groups = -(-panel_count // (_MAX_SUMS // tile.vectors))
    joined = -(-panel_count // groups)
    blocks = _Blocks(product, _BLOCK_BYTES // (joined * product.row_bytes))
    spilled = code.local_array(product.dtype, _MAX_ROWS * joined * tile.width)
    fewest = 3 if code.target.isa == "avx512" else 0  # there, a tile of two rows is as quick
    for group, begin, end in _tasks(product, groups):
        for is_sparse in code.if_else((end - begin >= fewest) & blocks.have_enough_zeros(begin, end)):
            if is_sparse:
                for panel in product.panel(0, group, joined):
                    _row_by_row(product, panel, blocks, spilled, begin, end)
            else:
                for number in code.loop(group * joined, code.minimum(group * joined + joined, panel_count)):
                    tiles(product, 0, number, begin, end)


def _tasks(product: Product, groups: int) -> Iterator[tuple[Value, Value, Value]]:
    """Loops over this call's groups of panels and their rows.

    Threads may split a chunk into strips, since a small product has too few chunks to keep many busy.
    """
    code, rows = product.code, product.rows.count
    strip = dims.fixed(dims.round_up(_MIN_ROWS, product.op.tile.height))
    strips = dims.maximum(dims.ceil_div(rows, strip), 1)
    chunks = dims.ceil_div(strips, _MAX_ROWS // strip)
    in_chunk = code.value(strips + chunks - 1).divmod(chunks)[0]
    first, last = product.ctx.thread_range(in_chunk * chunks * groups)
    done = code.variable(code.value(first))
    with code.while_below(done, last) as position:
        task, within = position.divmod(in_chunk)
        taken = (in_chunk - within).at_most(last - position)
        done.value = position + taken
        which, group = task.divmod(groups)
        begin = (which * in_chunk + within) * strip
        with code.if_then(begin < rows):
            yield group, begin, (begin + taken * strip).at_most(rows)


class _Blocks:
    """Cuts the depth's innermost axis into blocks of one length. The last moves back to fit."""

    def __init__(self, product: Product, longest: int) -> None:
        self._product, self._code = product, product.code
        self._run, self.stride = dims.fixed(product.depth.sizes[-1]), product.depth.strides[0][-1]
        self._in_run = -(-self._run // min(longest - longest % product.lanes, _LONGEST_BLOCK))
        self.length = min(dims.fixed(dims.round_up(-(-self._run // self._in_run), product.lanes)), self._run)
        self.count = dims.fixed(product.depth.count) // self._run * self._in_run

    def locate(self, number: Index) -> tuple[Index, Index, Value]:
        """A block's offsets in `a` and a panel, and a bit for each step that no earlier block has taken."""
        run, within = self._code.value(number).divmod(self._in_run)
        first = within * self.length
        moved = first.at_most(self._run - self.length) if self._run % self.length else first
        in_a, in_panel = self._product.depth.offsets(run * self._run + moved)
        return in_a, in_panel, self._code.constant(-1) << first - moved

    def nonzero(self, start: Pointer) -> Value:
        """A bit for each element of a row's block that is not zero, NaN included."""
        lanes, word = self._product.lanes, self._code.constant(0)

        def load(i: int) -> Value:
            if i >= self.length:
                return self._code.constant(0, start.dtype, lanes)
            return (start + i * self.stride).load(lanes, min(self.length - i, lanes), self.stride)

        for first in range(0, self.length, 32):
            word |= join([load(i) for i in range(first, first + 32, lanes)]).differs(0).bits() << first
        return word

    def have_enough_zeros(self, begin: Value, end: Value) -> Value:
        code, found = self._code, self._code.variable(self._code.constant(0))
        for middle in code.loop(1, 2 * _SAMPLED_ROWS, 2):
            row = begin + ((end - begin) * middle).divmod(2 * _SAMPLED_ROWS)[0]
            start = self._product.a.pointer + self._product.a_rows.offsets(row)[0]
            for number in code.loop(0, self.count):
                found.value += self.nonzero(start + self.locate(number)[0]).intrinsic("ctpop")
        return found.value < int(MAX_DENSITY * _SAMPLED_ROWS * self.count * self.length)


def _row_by_row(
    product: Product, panel: Panel, blocks: _Blocks, spilled: Pointer, begin: Value, end: Value
) -> None:
    """Multiplies the rows by one block of the depth after another. In between, their sums are `spilled`."""
    code, lanes = product.code, product.lanes
    pace = code.value(blocks.length * product.row_bytes).divmod(end - begin)[0].at_most(2 * CACHE_LINE)
    words = code.local_array("int64", _MAX_ROWS)
    for block in map(code.value, code.loop(0, blocks.count)):
        in_a, in_panel, is_new = blocks.locate(block)
        is_last = block.equals(blocks.count - 1)
        # Found ahead, since the CPU would otherwise wait for each after the last step of the row before.
        for row, (offset,) in product.a_rows.numbered(begin, end):
            (words + row).store(blocks.nonzero(panel.a + offset + in_a) & is_new)
        in_block = replace(panel, weights=(panel.weights + in_panel).in_register())
        next_panels = len(product.joined_starts(panel, 0)) * product.panels.strides[-3]
        next_block = is_last.select(next_panels, in_panel + blocks.length * product.row_stride)
        for row, (offset,) in product.a_rows.numbered(begin, end):
            sums = product.start_sums(panel, 0)
            places = [spilled + (row * len(sums) + i) * lanes for i in range(len(sums))]
            with code.if_then(block > 0):
                for total, place in zip(sums, places, strict=True):
                    total.value = place.load(lanes)
            for start in product.joined_starts(panel, next_block) if product.op.streams_weights else ():
                for line in (0, CACHE_LINE):  # each row fetches its share of the next block from memory
                    (start + row * pace + line).prefetch(level=2)
            _add_steps(product, in_block, sums, panel.a + offset + in_a, blocks.stride, (words + row).load())
            for is_done in code.if_else(is_last):
                if is_done:
                    product.finish_row([x.value for x in sums], panel, product.rows.offsets(begin + row))
                else:
                    for total, place in zip(sums, places, strict=True):
                        place.store(total.value)


def _add_steps(
    product: Product, panel: Panel, sums: Sequence[Variable], a: Pointer, stride: Index, steps: Value
) -> None:
    """Adds up the steps of the depth that have a bit in `steps`."""
    left = product.code.variable(steps)
    for _ in product.code.loop(0, steps.intrinsic("ctpop")):
        k = left.value.lowest_bit()
        left.value &= left.value - 1
        at_k = replace(panel, weights=(panel.weights + k * product.row_stride).in_register())
        product.accumulate(sums, a + k * stride, product.weights_at(at_k, 0))
