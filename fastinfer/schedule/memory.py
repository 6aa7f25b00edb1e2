"""The memory plan: buffers whose lives do not overlap share one slot of the scratch memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from itertools import accumulate

import numpy as np

from fastinfer.graph import dims
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.runtime.state import ALIGNMENT
from fastinfer.schedule.places import Buffer
from fastinfer.schedule.program import ForLoop, Program
from fastinfer.util.record import Record

_TYPICAL_SIZE = 64  # stands in for run-time sizes when slots are compared


class MemoryPlan(Record):
    slots: dict[Buffer, int]
    slot_bytes: list[Dim]  # each the largest of its buffers

    @property
    def total(self) -> Dim:
        return sum(self.slot_bytes)


def starts(sizes: Iterable[Dim]) -> list[Dim]:
    """The aligned offsets of blocks that follow one another, and last where they end."""
    return list(accumulate((dims.round_up(size, ALIGNMENT) for size in sizes), initial=0))


def offsets(tensors: Iterable[Tensor]) -> list[int]:
    """`starts` for tensors of fixed shapes."""
    return [dims.fixed(x) for x in starts(dims.size(x.shape) * np.dtype(x.dtype).itemsize for x in tensors)]


def plan_memory(program: Program) -> MemoryPlan:
    born: dict[int, list[Buffer]] = defaultdict(list)
    last_use: dict[Buffer, int] = {}
    for time, step in enumerate(program.steps):  # a loop is one moment: all that it touches lives through it
        for leaf in step.steps if isinstance(step, ForLoop) else [step]:
            for buffer in (place.buffer for place in leaf.places if place.buffer.space == "scratch"):
                if buffer not in last_use:
                    born[time].append(buffer)
                last_use[buffer] = time
    dying: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, time in last_use.items():
        dying[time].append(buffer)

    slots: dict[Buffer, int] = {}
    sizes: list[dict[Dim, None]] = []  # an ordered set for each slot
    capacity: list[int] = []
    free: list[int] = []
    for time in range(len(program.steps)):
        for buffer in born[time]:
            need = dims.evaluate(buffer.nbytes, defaultdict(lambda: _TYPICAL_SIZE))
            if not free:
                free.append(len(sizes))
                sizes.append({})
                capacity.append(0)
            # The slot that has to grow least, and of those the one freed last, which is still in cache.
            slot = min(reversed(free), key=lambda slot: max(need - capacity[slot], 0))
            free.remove(slot)
            slots[buffer], sizes[slot][buffer.nbytes] = slot, None
            capacity[slot] = max(capacity[slot], need)
        free += [slots[buffer] for buffer in dying[time]]
    return MemoryPlan(slots, [reduce(dims.maximum, each) for each in sizes])
