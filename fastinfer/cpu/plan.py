"""The plan for a CPU: all that decides a model's machine code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastinfer.cpu import work
from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.passes.across_rows import ROWS, across_rows
from fastinfer.cpu.passes.sparse import tile_height
from fastinfer.cpu.passes.stepwise import MIN_ROWS, stepwise
from fastinfer.cpu.primitives import Sparse, Tiled
from fastinfer.cpu.target import Target
from fastinfer.graph import dims
from fastinfer.graph.dims import Dim
from fastinfer.graph.graph import Graph
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.graph.rows import rows_are_independent
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.fuse import one_kernel_each
from fastinfer.passes.manager import Optimized
from fastinfer.runtime.state import aligned_zeros
from fastinfer.schedule import memory
from fastinfer.schedule.memory import MemoryPlan, plan_memory
from fastinfer.schedule.program import Assert, Launch, Program
from fastinfer.schedule.scheduler import schedule
from fastinfer.util.record import Record


class Variant(Record):
    """One version of the model's code, for blocks of `min_rows` to `max_rows` rows."""

    program: Program
    memory: MemoryPlan
    min_rows: int = 1
    max_rows: Dim = dims.BATCH

    @staticmethod
    def of(graph: Graph) -> Variant:
        program = schedule(graph)
        return Variant(program, plan_memory(program))


class Plan(Record):
    target: Target
    tuned: bool  # or else only plain Numba kernels
    variants: list[Variant]  # each takes as many of a batch's rows as it can, and the last takes any number
    symbols: list[str]  # in the order in which the caller passes them
    block_rows: Dim | None  # what a thread takes at a time; None if the rows of a batch cannot be run apart

    @staticmethod
    def of(graphs: Optimized, cpu: CpuOptions, weight_bytes: int) -> Plan:
        open_sizes = dims.symbols_in(*(dim for x in graphs.general.inputs for dim in x.shape[1:]))
        symbols = [str(dims.BATCH), str(dims.DRAW), *sorted(open_sizes)]
        variants, block_rows = _variants(graphs, cpu.target, weight_bytes)
        return Plan(cpu.target, cpu.tuned, variants, symbols, block_rows)

    @property
    def general(self) -> Variant:
        return self.variants[-1]

    @property
    def graph(self) -> Graph:
        return self.general.program.graph

    @property
    def constants(self) -> list[Tensor]:
        """The buffers of the weights. Variants share those that they have in common."""
        return list(dict.fromkeys(x for variant in self.variants for x in variant.program.constants))

    @property
    def draws_noise(self) -> bool:
        return any(str(dims.DRAW) in launch.kernel.symbols for launch in self.launches())

    @property
    def prefetch_margin(self) -> int:
        """How many bytes past the last weight a kernel may prefetch: one more panel."""
        kernels = [launch.kernel for launch in self.launches()]
        streamed = [
            x.operands[1] for x in kernels if isinstance(x.op.core, Tiled) and x.op.core.streams_weights
        ]
        return max((dims.fixed(dims.size(x.shape[-2:])) * x.itemsize for x in streamed), default=0)

    def launches(self) -> list[Launch]:
        return [launch for variant in self.variants for launch in variant.program.launches()]

    def asserts(self) -> list[Assert]:
        return [
            step for variant in self.variants for step in variant.program.leaves() if isinstance(step, Assert)
        ]

    def constant_offsets(self) -> list[list[int]]:
        """The byte offsets of each variant's constants among the weights."""
        offsets = dict(zip(self.constants, self.offsets("weights"), strict=False))
        return [[offsets[x] for x in variant.program.constants] for variant in self.variants]

    def offsets(self, space: str) -> list[int]:
        """The byte offsets of the buffers of the weights or the state, and last their total size."""
        return memory.offsets(self.constants if space == "weights" else self.graph.updates)

    def packed_weights(self, weights: Sequence[Array]) -> Array:
        """The bytes of the "weights" space, computed from these weights of the file."""
        constants, offsets = self.constants, self.offsets("weights")
        packed = aligned_zeros(offsets[-1] + self.prefetch_margin)
        packed[offsets[-1] :] = 0  # prefetching from a page that was never touched is very slow
        # The largest first: their temporary copies then come while most of `packed` is not yet resident.
        order = sorted(range(len(constants)), key=lambda i: offsets[i] - offsets[i + 1])
        for i, value in zip(order, Oracle(weights).values([constants[i] for i in order]), strict=True):
            np.ndarray(value.shape, value.dtype, packed, offsets[i])[...] = value
        return packed

    def describe(self) -> str:
        """A text that is equal for two plans only if their code is. It holds no name and no weight."""
        needs = [
            (x.requirement.left, x.requirement.relation, x.requirement.right) for x in self.graph.conditions
        ]
        interface = (
            self.target,
            self.tuned,
            self.symbols,
            self.block_rows,
            needs,
            [x.shape for x in self.graph.outputs],
        )
        variants = [(variant.min_rows, variant.max_rows, variant.program.steps) for variant in self.variants]
        return repr((interface, self.constant_offsets(), self.offsets("state"), variants))


def _variants(graphs: Optimized, target: Target, weight_bytes: int) -> tuple[list[Variant], Dim | None]:
    """The ways to run a block of rows, and the size of a block."""
    general = Variant.of(graphs.general)
    if not rows_are_independent(graphs.after[one_kernel_each]):  # packing hides where the rows are
        return [general], None
    block = work.block_rows(general.program, general.memory, weight_bytes)
    if any(isinstance(x.kernel.op.core, Sparse) for x in general.program.launches()):
        block = _in_whole_tiles(block, tile_height(target))
    elif transposed := graphs.after.get(across_rows):
        bulk = replace(Variant.of(transposed), min_rows=ROWS, max_rows=ROWS)
        return [bulk, replace(general, max_rows=ROWS - 1)], 4 * ROWS
    if looped := graphs.after.get(stepwise):
        general, bulk = replace(general, max_rows=dims.minimum(block, MIN_ROWS - 1)), Variant.of(looped)
        block = dims.maximum(work.block_rows(bulk.program, bulk.memory, weight_bytes), MIN_ROWS)
        return [replace(bulk, min_rows=MIN_ROWS, max_rows=block), general], block
    return [replace(general, max_rows=block)], block


def _in_whole_tiles(block: Dim, height: int) -> Dim:
    """A block of only a few rows has large ones, which fill tiles by themselves."""
    return dims.round_up(block, height) if dims.surely_at_least(block, height // 2) else block
