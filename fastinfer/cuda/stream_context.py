"""A stream with its own memory, which runs one part of a batch at a time.

The GPU's memory is laid out as below. For arrays on the host, pinned memory mirrors all but the scratch, so
that one copy takes a part there and one brings it back. Arrays on the GPU are copied in and out too. So a
graph holds no address but ours and those of the weights, and serves every call of its sizes.

    inputs | draw | status | state | outputs | scratch
    ─────────── upload ───────────
                  ─────── download ──────────
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastinfer.cuda import arrays
from fastinfer.cuda.arrays import DeviceArray, Shape
from fastinfer.cuda.device import KernelCall, Memory, OutOfMemoryError
from fastinfer.cuda.inputs import conversion
from fastinfer.cuda.loaded import Addresses, Key, LoadedPlan
from fastinfer.cuda.source import DRAWN, STATUS
from fastinfer.cuda.steps import Sizes, Stage
from fastinfer.graph import dims
from fastinfer.runtime.compiled import Array
from fastinfer.runtime.engine import converted
from fastinfer.util.record import Record

Shapes = tuple[Shape, ...]
Spec = tuple[Shape, np.dtype[Any]]
Copy = tuple[int, int, int]  # target, source and bytes

_DRAW_KEY, _STATUS_KEY = (DRAWN.space, DRAWN.index), (STATUS.space, STATUS.index)
_DOUBLED_UP_TO = 64 << 20  # bytes. Growing drops all graphs, so memory grows in few steps while that is cheap


class Part(Record, eq=False, frozen=False):
    """A stream's memory, cut up for inputs of certain shapes."""

    sizes: Sizes
    addresses: Addresses  # on the GPU
    specs: dict[str, list[Spec]]  # of the inputs and of the outputs
    inputs: list[Array]  # these five are on the host
    draw: Array
    status: Array
    states: list[Array]
    outputs: list[Array]
    upload: Copy
    download: Copy
    launches: int | None = None  # known once it has run
    graph: Any = None


class StreamContext:
    def __init__(self, loaded: LoadedPlan, weights: Addresses) -> None:
        self._loaded, self._device, self._tuning = loaded, loaded.device, loaded.plan.tuning
        self._weights, self.stream = weights, loaded.device.stream()
        self._parts: OrderedDict[tuple[Shapes, bool], Part] = OrderedDict()  # the least recently used first
        self._memory: Memory | None = None
        self._pinned: Array | None = None
        self._sources: list[Array] = []  # of copies that may be under way

    def known_part(self, shapes: Shapes, is_staged: bool) -> Part | None:
        """Unless `is_staged`, the inputs and outputs do not pass through the pinned memory."""
        if (part := self._parts.get(key := (shapes, is_staged))) is not None:
            self._parts.move_to_end(key)
        return part

    def part(self, shapes: Shapes, is_staged: bool, sizes: Sizes) -> Part:
        """The stream must be idle, since this may move its memory."""
        if (part := self.known_part(shapes, is_staged)) is None:
            part = self._lay_out(sizes, is_staged)
            self._parts[shapes, is_staged] = part
            if len(self._parts) > self._tuning.kept_shapes:
                self._parts.popitem(last=False)
        return part

    def release(self) -> None:
        self._parts.clear()
        self._memory = self._pinned = None

    def _lay_out(self, sizes: Sizes, is_staged: bool) -> Part:
        plan = self._loaded.plan
        graph = plan.program.graph
        spaces = {"inputs": graph.inputs, "state": graph.updates, "outputs": graph.outputs}
        specs = {
            space: [(tuple(dims.concrete(x.shape, sizes)), np.dtype(x.dtype)) for x in tensors]
            for space, tensors in spaces.items()
        }

        def lengths_in(space: str) -> dict[Key, int]:
            return {(space, i): math.prod(x) * dtype.itemsize for i, (x, dtype) in enumerate(specs[space])}

        lengths = (
            lengths_in("inputs")
            | {_DRAW_KEY: 8, _STATUS_KEY: 4}
            | lengths_in("state")
            | lengths_in("outputs")
        )
        lengths |= {
            ("slot", i): max(dims.evaluate(n, sizes), 0) for i, n in enumerate(plan.memory.slot_bytes)
        }
        starts = arrays.aligned_starts(list(lengths.values()))
        offsets, first_draw = dict(zip(lengths, starts, strict=False)), len(graph.inputs)
        first_output = first_draw + 2 + len(graph.updates)
        # The span that the pinned memory mirrors.
        first, stop = (0, first_output + len(graph.outputs)) if is_staged else (first_draw, first_output)
        memory, pinned = self._reserve(starts[-1], starts[stop] - starts[first])

        def on_host(key: Key, spec: Spec) -> Array:
            return np.ndarray(*spec, pinned, offsets[key] - starts[first])

        def all_on_host(space: str) -> list[Array]:
            is_mirrored = is_staged or space == "state"
            return [on_host((space, i), spec) for i, spec in enumerate(specs[space]) if is_mirrored]

        addresses = {key: memory.address + offset for key, offset in offsets.items()}
        addresses |= {("scratch", x.index): addresses["slot", slot] for x, slot in plan.memory.slots.items()}
        here, status = pinned.ctypes.data - starts[first], offsets[_STATUS_KEY]
        has_header = bool(graph.updates) or not self._loaded.buffers.isdisjoint([_DRAW_KEY, _STATUS_KEY])
        is_copied = is_staged or has_header
        return Part(
            sizes,
            {**self._weights, **addresses},
            specs,
            all_on_host("inputs"),
            on_host(_DRAW_KEY, ((1,), np.dtype("int64"))),
            on_host(_STATUS_KEY, ((1,), np.dtype("int32"))),
            all_on_host("state"),
            all_on_host("outputs"),
            (
                memory.address + starts[first],
                here + starts[first],
                is_copied * (starts[first_output] - starts[first]),
            ),
            (here + status, memory.address + status, is_copied * (starts[stop] - status)),
        )

    def _reserve(self, on_device: int, on_host: int) -> tuple[Memory, Array]:
        """Grows the memory if it is too small, so that calls of a steady size allocate nothing."""
        if self._memory is None or self._memory.nbytes < on_device:
            self._parts.clear()
            self._memory = None  # the old one goes first
            with suppress(OutOfMemoryError):
                self._memory = self._device.allocate(_with_room(on_device))
            self._memory = self._memory or arrays.allocate(self._device, on_device)
        if self._pinned is None or self._pinned.size < on_host:
            self._parts.clear()
            self._pinned = None
            self._pinned = self._device.pinned(_with_room(on_host))
        return self._memory, self._pinned

    # Each of these queues its work and returns at once

    def upload(self, part: Part, inputs: Sequence[Any]) -> None:
        """The caller has filled in the draw, the status and the states."""
        if part.inputs:
            for pinned, x in zip(part.inputs, inputs, strict=True):
                pinned[...] = x if x.dtype == pinned.dtype else converted(x, pinned.dtype.name)
        else:
            self._sources.clear()
            for i, (x, (_, dtype)) in enumerate(zip(inputs, part.specs["inputs"], strict=True)):
                self._copy_in(x, part.addresses["inputs", i], dtype)
        self.stream.copy(*part.upload)

    def _copy_in(self, x: Array | DeviceArray, target: int, dtype: np.dtype[Any]) -> None:
        if not isinstance(x, DeviceArray):
            self._sources.append(dense := converted(x, dtype.name))
            self.stream.copy(target, dense.ctypes.data, dense.nbytes)
        elif x.steps is None and x.dtype == dtype:
            self.stream.copy(target, x.address, x.nbytes)
        elif x.size:
            self.stream.launch(call := conversion(x, target, dtype.name, self._tuning))
            self._sources.append(call.function)

    def compute(self, part: Part) -> None:
        """A graph pays only if it is used again, so shapes that come for the first time get none."""
        if part.graph is None and 0 < (part.launches or 0) <= self._tuning.kept_launches:
            self._make_graph(part)
        if part.graph is not None:
            self.stream.replay(part.graph)
            return
        count = 0
        for _, call in self.calls(part):
            self.stream.launch(call)
            count += 1
        part.launches = count

    def download(self, part: Part, results: Sequence[DeviceArray] = ()) -> None:
        self.stream.copy(*part.download)
        for i, y in enumerate(results):
            self.stream.copy(y.address, part.addresses["outputs", i], y.nbytes)

    def calls(self, part: Part) -> Iterator[tuple[Stage, KernelCall]]:
        return self._loaded.calls(part.addresses, part.sizes)

    def _make_graph(self, part: Part) -> None:
        room = self._tuning.kept_launches - (part.launches or 0)
        for other in reversed(self._parts.values()):
            if other.graph is not None and (room := room - (other.launches or 0)) < 0:
                other.graph = other.launches = None
        with suppress(OutOfMemoryError):  # the launches work without it
            part.graph = self._device.graph(call for _, call in self.calls(part))


def _with_room(nbytes: int) -> int:
    return 1 << (nbytes - 1).bit_length() if nbytes <= _DOUBLED_UP_TO else nbytes
