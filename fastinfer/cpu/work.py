"""Rough costs, for deciding how to cut work up. The unit is one multiply-add in a tuned matmul."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from fastinfer.cpu.tiling import ROW_MULTIPLE
from fastinfer.graph import dims
from fastinfer.graph.dims import BATCH, Dim
from fastinfer.schedule.memory import MemoryPlan
from fastinfer.schedule.program import ForLoop, Kernel, Launch, Program

PARALLEL_THRESHOLD = 1 << 20  # about ten microseconds: less is done before a second thread has its data
_PER_ELEMENT = 8  # reading or writing an element that is in cache
_BLOCK_BYTES = 512 << 10  # of scratch, so that a block stays in a level-2 cache through all layers
_MAX_ROWS = 192
_USUAL_LENGTH = 128  # for an open size. Rows that are much shorter fit the cache in any case


def of_kernel(kernel: Kernel) -> Dim:
    results = dims.size(kernel.result.shape)
    traffic = _PER_ELEMENT * (results + sum(dims.size(x.shape) for x in kernel.operands[: kernel.op.arity]))
    return traffic + results * kernel.depth


def of_program(program: Program) -> Dim:
    return sum(count * of_kernel(kernel) for count, kernel in _kernels(program))


def _kernels(program: Program) -> Iterator[tuple[Dim, Kernel]]:
    """The kernel of each launch, and how often it runs."""
    for step in program.steps:
        count, leaves = (step.loop.count, step.steps) if isinstance(step, ForLoop) else (1, (step,))
        yield from ((count, leaf.kernel) for leaf in leaves if isinstance(leaf, Launch))


def may_run_in_parallel(kernel: Kernel) -> bool:
    """Whether one launch can be worth several threads. Many blocks of rows are shared out regardless."""
    amount = of_kernel(kernel)
    if dims.symbols_in(amount) - {str(BATCH)}:
        return True
    return bool(dims.evaluate(amount, {str(BATCH): 4 * ROW_MULTIPLE}) >= PARALLEL_THRESHOLD)


def block_rows(program: Program, memory: MemoryPlan, weight_bytes: int) -> Dim:
    """How many rows go through all layers together."""
    row_bytes = dims.maximum(dims.substitute(memory.total, BATCH, 1), 1)
    budget = max(_BLOCK_BYTES, weight_bytes // 10)  # each block reads all weights
    fitting = dims.maximum(budget // row_bytes // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    # Where tiles need several rows, those may overflow the cache, unless one of them fills it many times.
    most = 8 * _BLOCK_BYTES if _tiles_span_rows(program) else min(budget * 3 // 2, 8 * _BLOCK_BYTES)
    return dims.minimum(dims.minimum(fitting, _MAX_ROWS), dims.maximum(most // row_bytes, 1))


def _tiles_span_rows(program: Program) -> bool:
    """Whether much work is in products to which one row gives too few pixels or steps to fill tiles."""
    sizes, low, total = defaultdict(lambda: _USUAL_LENGTH, {str(BATCH): 1}), 0, 0
    for count, kernel in _kernels(program):
        amount = dims.evaluate(count * of_kernel(kernel), sizes)
        positions = dims.evaluate(dims.size(kernel.result.shape[:-1]), sizes)
        low, total = low + amount * (kernel.depth != 0 and positions < 4 * ROW_MULTIPLE), total + amount
    return low > total // 50
