"""Rough costs, for deciding how to cut work up. The unit is one multiply-add in a tuned matmul."""

from __future__ import annotations

from fastinfer.cpu.tiling import ROW_MULTIPLE
from fastinfer.graph import dims
from fastinfer.graph.dims import BATCH, Dim
from fastinfer.schedule.memory import MemoryPlan
from fastinfer.schedule.program import ForLoop, Kernel, Launch, Program

PARALLEL_THRESHOLD = 1 << 20  # about ten microseconds: less is done before a second thread has its data
_PER_ELEMENT = 8  # reading or writing an element that is in cache
_BLOCK_BYTES = 512 << 10  # of scratch, so that a block stays in a level-2 cache through all layers
_MAX_ROWS = 192


def of_kernel(kernel: Kernel) -> Dim:
    results = dims.size(kernel.result.shape)
    traffic = _PER_ELEMENT * (results + sum(dims.size(x.shape) for x in kernel.operands[: kernel.op.arity]))
    return traffic + results * kernel.depth


def of_program(program: Program) -> Dim:
    total: Dim = 0
    for step in program.steps:
        count, leaves = (step.loop.count, step.steps) if isinstance(step, ForLoop) else (1, (step,))
        total += count * sum(of_kernel(leaf.kernel) for leaf in leaves if isinstance(leaf, Launch))
    return total


def may_run_in_parallel(kernel: Kernel) -> bool:
    """Whether one launch can be worth several threads. Many blocks of rows are shared out regardless."""
    amount = of_kernel(kernel)
    if dims.symbols_in(amount) - {str(BATCH)}:
        return True
    return bool(dims.evaluate(amount, {str(BATCH): 4 * ROW_MULTIPLE}) >= PARALLEL_THRESHOLD)


def block_rows(memory: MemoryPlan, weight_bytes: int) -> Dim:
    """How many rows go through all layers together."""
    row_bytes = dims.maximum(dims.substitute(memory.total, BATCH, 1), 1)
    # Even rows that overflow the cache go a tile at a time, unless one of them fills it many times.
    # Each block reads all weights, so large weights call for large blocks.
    budget = max(_BLOCK_BYTES, weight_bytes // 10)
    fitting = dims.maximum(budget // row_bytes // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    return dims.minimum(dims.minimum(fitting, _MAX_ROWS), dims.maximum(8 * _BLOCK_BYTES // row_bytes, 1))
