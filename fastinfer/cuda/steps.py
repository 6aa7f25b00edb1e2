"""The steps of a GPU's plan. Each gives the launches that it needs for the sizes of a call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from fastinfer.cuda.source import Source, Template
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.schedule.places import Buffer
from fastinfer.schedule.program import Assert, Launch
from fastinfer.util.record import Record

Sizes: TypeAlias = Mapping[str, int]
Launches: TypeAlias = Iterator[tuple["Stage", Sizes]]

MULTIPROCESSORS = dims.symbol("the multiprocessors")  # of the GPU, so that a plan serves any
PARTS, PART_DEPTH = dims.symbol("the parts"), dims.symbol("a part's depth")  # of a product that is split


class Stage(Record, eq=False):
    """One launch of a kernel, which may do several steps of the program."""

    name: str
    layers: tuple[str, ...]
    template: Template
    buffers: tuple[Buffer, ...]
    gaps: tuple[Dim, ...]
    blocks: Dim

    @staticmethod
    def of(kind: str, steps: Sequence[Launch | Assert], source: Source, blocks: Dim) -> Stage:
        launches = [step for step in steps if isinstance(step, Launch)]
        name = f"{kind}_{launches[-1].kernel.name if launches else 'test'}"
        layers = tuple(dict.fromkeys(layer for launch in launches for layer in launch.layers))
        return Stage(name, layers, source.template, tuple(source.buffers), tuple(source.gaps), blocks)

    def choices(self) -> list[Stage]:
        return [self]

    def launches(self, sizes: Sizes) -> Launches:
        yield self, sizes


class Product(Record):
    """A matmul or a convolution. It takes the largest tiles that give each multiprocessor a block.

    If none do, it splits the depth: one launch sums each part in small tiles, and a second adds them up.
    """

    tiled: tuple[Stage, ...]  # from the largest tiles to the smallest
    split: tuple[Stage, ...]  # those two launches, unless the depth is too small for them
    small_tiles: Dim  # how many there are in one part
    depth: Dim
    tile_depth: int

    def choices(self) -> list[Stage]:
        return [*self.tiled, *self.split]

    def launches(self, sizes: Sizes) -> Launches:
        wanted = sizes[str(MULTIPROCESSORS)]
        filling = next((x for x in self.tiled if dims.evaluate(x.blocks, sizes) >= wanted), None)
        tiles, depth = dims.evaluate(self.small_tiles, sizes), dims.evaluate(self.depth, sizes)
        if filling or not self.split or tiles <= 0 or depth <= 2 * self.tile_depth:
            yield filling or self.tiled[-1], sizes
            return
        # Rounding takes less than a third off a part. So there are at most four blocks a multiprocessor.
        parts = -(-wanted // tiles)
        part = max(depth // parts // self.tile_depth, 2) * self.tile_depth if parts > 1 else depth
        sizes = {**sizes, str(PARTS): -(-depth // part), str(PART_DEPTH): part}
        yield from ((stage, sizes) for stage in self.split)


class HostLoop(Record):
    """A loop whose steps are so large that each of their kernels is a launch."""

    loop: p.Loop
    body: list[Stage | Product]

    def choices(self) -> list[Stage]:
        return [stage for step in self.body for stage in step.choices()]

    def launches(self, sizes: Sizes) -> Launches:
        for time in range(dims.evaluate(self.loop.count, sizes)):
            now = {**sizes, str(self.loop.step): time}
            for step in self.body:
                yield from step.launches(now)


Step: TypeAlias = Stage | Product | HostLoop
