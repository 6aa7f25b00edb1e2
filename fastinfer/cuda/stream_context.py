"""A stream with its own memory, which runs one part of a batch at a time.

The GPU's memory is laid out as below. Pinned host memory mirrors all but the scratch, so that one copy
takes a part there and one brings it back.

    inputs | status | state | outputs | scratch
    ─────── upload ────────
           ──────── download ────────
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastinfer.cuda import driver
from fastinfer.cuda.driver import cuda
from fastinfer.cuda.plan import Plan
from fastinfer.cuda.source import STATUS
from fastinfer.cuda.stages import HostLoop, Stage
from fastinfer.graph import dims
from fastinfer.graph.oracle import Array
from fastinfer.graph.tensor import Tensor
from fastinfer.schedule.memory import starts
from fastinfer.schedule.places import Buffer
from fastinfer.util.record import Record

Sizes = Mapping[str, int]
Key = tuple[str, int]  # a buffer's space and index

_CACHED_VIEWS = 64


class MemoryViews(Record):
    """A stream's memory, cut up for one set of sizes."""

    inputs: list[Array]  # these four are on the host
    status: Array
    states: list[Array]
    outputs: list[Array]
    upload: tuple[Any, Array]  # on the GPU, and on the host
    download: tuple[Any, Array]
    buffers: dict[Buffer, Any]  # flat, on the GPU


class StreamContext:
    def __init__(self, plan: Plan, device: int) -> None:
        self._plan, self._device, self.stream = plan, device, cuda.stream()
        self._memory: Any = None
        self._pinned: Any = None
        self._views: dict[tuple[Any, ...], MemoryViews] = {}

    def views_for(self, sizes: Sizes, is_staged: bool) -> MemoryViews:
        """The memory for these sizes. Unless `is_staged`, inputs and outputs lie elsewhere on the GPU."""
        key = (is_staged, *sizes.items())
        if key not in self._views:
            if len(self._views) >= _CACHED_VIEWS:
                self._views.clear()
            views = self._make_views(sizes, is_staged)
            self._views[key] = views
        return self._views[key]

    def _make_views(self, sizes: Sizes, is_staged: bool) -> MemoryViews:
        plan, graph = self._plan, self._plan.program.graph
        inputs, outputs = (graph.inputs, graph.outputs) if is_staged else ((), ())
        spaces = {"inputs": inputs, "state": graph.updates, "outputs": outputs}
        tensors = {(space, i): x for space, each in spaces.items() for i, x in enumerate(each)}
        lengths: dict[Key, int] = {key: _nbytes(x, sizes) for key, x in tensors.items() if key[0] == "inputs"}
        lengths[STATUS.space, STATUS.index] = 4
        lengths |= {key: _nbytes(x, sizes) for key, x in tensors.items()}
        mirrored = len(lengths)
        lengths |= {("slot", i): dims.evaluate(n, sizes) for i, n in enumerate(plan.memory.slot_bytes)}
        ends = [dims.fixed(start) for start in starts(max(length, 1) for length in lengths.values())]
        spans = {key: slice(*ends[i : i + 2]) for i, key in enumerate(lengths)}
        self._reserve(ends[-1], ends[mirrored])

        def on_host(space: str) -> list[Array]:
            shapes = [dims.concrete(x.shape, sizes) for x in spaces[space]]
            pairs = enumerate(zip(shapes, spaces[space], strict=True))
            return [
                np.ndarray(shape, x.dtype, self._pinned, spans[space, i].start) for i, (shape, x) in pairs
            ]

        buffers = {}
        for buffer, dtype in {
            b: dtype for stage in plan.stages for b, dtype in stage.buffers.items()
        }.items():
            slot = plan.memory.slots.get(buffer)
            if span := spans.get((buffer.space, buffer.index) if slot is None else ("slot", slot)):
                buffers[buffer] = self._memory[span].view(dtype)
        status = spans[STATUS.space, STATUS.index].start
        up, down = slice(0, ends[mirrored - len(outputs)]), slice(status, ends[mirrored])
        return MemoryViews(
            on_host("inputs"),
            np.ndarray(1, "int32", self._pinned, status),
            on_host("state"),
            on_host("outputs"),
            (self._memory[up], self._pinned[up]),
            (self._memory[down], self._pinned[down]),
            buffers,
        )

    def _reserve(self, on_device: int, on_host: int) -> None:
        """Grows the memory if it is too small, so that calls of a steady size allocate nothing."""
        if self._memory is None or self._memory.size < on_device:
            self._views.clear()
            self._memory = None  # the old one goes first
            self._memory = cuda.device_array(on_device, "uint8")
        if self._pinned is None or self._pinned.size < on_host:
            self._views.clear()
            self._pinned = cuda.pinned_array(on_host, "uint8")

    def enqueue(self, views: MemoryViews, outside: Mapping[Key, Any], sizes: Sizes, copies: bool) -> None:
        """Queues one part, and returns at once. `outside` has other flat arrays, such as the weights."""
        if copies:
            views.status[0] = 0
            there, here = views.upload
            there.copy_to_device(here, stream=self.stream)

        def launch(stage: Stage, sizes: Sizes) -> None:
            if (blocks := dims.evaluate(stage.blocks, sizes)) > 0:
                own = views.buffers
                arrays = [own[x] if x in own else outside[x.space, x.index] for x in stage.buffers]
                kernel = driver.compiled(stage.kernel, stage.signature, self._device)
                kernel[blocks, self._plan.tuning.threads, self.stream](
                    *arrays, *(sizes[x] for x in stage.symbols)
                )

        for step in self._plan.steps:
            if isinstance(step, HostLoop):
                for time in range(dims.evaluate(step.loop.count, sizes)):
                    for stage in step.stages:
                        launch(stage, {**sizes, str(step.loop.step): time})
            else:
                launch(step, sizes)
        if copies:
            there, here = views.download
            there.copy_to_host(here, stream=self.stream)


def _nbytes(x: Tensor, sizes: Sizes) -> int:
    return int(np.prod(dims.concrete(x.shape, sizes))) * np.dtype(x.dtype).itemsize
