"""Choosing the shape of a register tile."""

from __future__ import annotations

from dataclasses import replace

from fastinfer.cpu.target import Target
from fastinfer.graph import dims
from fastinfer.graph.dims import BATCH, Dim
from fastinfer.util.record import Record

IN_FLIGHT = 8  # independent sums that keep two multiply-add units with a latency of four busy
MAX_DENSITY = 0.65  # with a larger share of its input not zero, a product gains nothing by skipping the rest
_MAX_HEIGHT = 14
ROW_MULTIPLE = 12  # blocks of rows come in these, so tiles for an unknown number of rows should divide it


class Tile(Record):
    height: int  # rows
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cost(self, rows: int, columns: int) -> float:
        """Of one step of the depth for a whole result, in multiply-adds of vectors."""
        whole, rest = divmod(max(-(-columns // self.lanes), 1), self.vectors)
        each = whole * _step_cost(self.height, self.vectors) + bool(rest) * _step_cost(self.height, rest)
        return -(-rows // self.height) * each * (1.02 if rest else 1)


def choose_tile(
    target: Target,
    dtype: str,
    rows: Dim,
    columns: Dim,
    whole_panels: bool = False,
    widest: int = 6,
    in_pairs: bool = False,
) -> Tile:
    """The tile that takes the fewest cycles for one sample's rows, or for many if a sample has just one."""
    lanes = target.lanes(dtype, columns)
    vectors = max(-(-columns // lanes), 1) if isinstance(columns, int) else 4
    per_sample = dims.substitute(rows, BATCH, 1)
    count = per_sample if isinstance(per_sample, int) and rows != BATCH else ROW_MULTIPLE

    def cycles(tile: Tile) -> float:
        # Pairs are there to save memory, which a half-empty last panel would spend again.
        return tile.cost(count, vectors * lanes) * (1 + in_pairs * (-vectors % tile.vectors) / (4 * vectors))

    candidates = [
        Tile(height, width, lanes)
        for width in range(min(vectors + in_pairs, widest), 0, -1)
        if not (whole_panels and vectors % width) and not (in_pairs and width % 2)
        for height in range(min(_tallest(target, width), max(count, 2)), 1, -1)
    ]
    return min(candidates, key=cycles)


def choose_fold(target: Target, dtype: str, run: int, depth: int, columns: int) -> int:
    """How many neighbouring k to put side by side in a vector. `run` of the `depth` lie together."""
    lanes = target.lanes(dtype)

    def cost(fold: int) -> float:
        """Of one row, in multiply-adds of vectors. Each takes a load, and a load that is wide a bit more."""
        vectors = -(-columns * fold // lanes)
        step = max(vectors, 1.25) + 0.25 * (fold > 1)
        return depth / fold * step + (3 * vectors + 2 * fold.bit_length()) * (fold > 1)

    best = min((fold for fold in (1, 2, 4, 8, 16) if fold <= lanes and run % fold == 0), key=cost)
    return best if cost(best) < 0.88 * cost(1) else 1


def _step_cost(height: int, vectors: int) -> float:
    """The cost of a tile's step, in multiply-adds. A CPU does as many loads, and the two mostly overlap."""
    return max(height * vectors, height + vectors, IN_FLIGHT) + (height + 2 * vectors) / 4


def with_height_for(target: Target, tile: Tile, rows: int) -> Tile:
    """The tallest tile for the same panels that divides `rows`."""
    heights = range(2, _tallest(target, tile.vectors) + 1)
    return replace(tile, height=max(height for height in heights if rows % height == 0))


def _tallest(target: Target, vectors: int) -> int:
    """The most rows whose sums fit in registers, beside a panel's row and an element of the left operand."""
    return min((target.registers - vectors - 1) // vectors, _MAX_HEIGHT)
