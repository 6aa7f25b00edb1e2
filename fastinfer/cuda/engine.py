"""Runs a graph on a GPU."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from fastinfer.cuda import arrays as on_gpu
from fastinfer.cuda.arrays import DeviceArray
from fastinfer.cuda.device import Memory, OutOfMemoryError
from fastinfer.cuda.inputs import adopted
from fastinfer.cuda.loaded import Key, LoadedPlan
from fastinfer.cuda.source import DRAWN
from fastinfer.cuda.steps import MULTIPROCESSORS, Sizes, Stage
from fastinfer.cuda.stream_context import Part, StreamContext
from fastinfer.errors import DeviceError, InputError
from fastinfer.graph import dims
from fastinfer.graph.dims import BATCH
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.runtime.engine import Engine
from fastinfer.runtime.progress import Advance
from fastinfer.runtime.state import State

__all__ = ["CudaEngine", "LoadedPlan"]

_MAX_MEMORY = 2 << 30  # bytes for each stream, where rows can be run apart
_NO_STATE = nullcontext()
_ON_THE_HOST = (np.ndarray, list, tuple)


class CudaEngine(Engine):
    """Calls take turns, since one fills the GPU. Each has ended on the GPU by the time that it returns."""

    def __init__(
        self, loaded: LoadedPlan, weights: Sequence[Array], seed: int | None, state: State | None
    ) -> None:
        self.plan, self._device, self._lock = loaded.plan, loaded.device, threading.Lock()
        super().__init__(self.plan.program.graph.signature(self.plan.rows_are_independent), state)
        self._random = np.random.default_rng(seed) if (DRAWN.space, DRAWN.index) in loaded.buffers else None
        with self._device.current():
            self._weights, addresses = self._uploaded(weights)
            self._contexts = [StreamContext(loaded, addresses) for _ in range(2)]
            self._allowance = max(min(self._device.free_bytes() // 4, _MAX_MEMORY), 1)

    def _uploaded(self, weights: Sequence[Array]) -> tuple[Memory, dict[Key, int]]:
        constants = self.plan.program.constants
        lengths = [dims.fixed(dims.size(x.shape)) * np.dtype(x.dtype).itemsize for x in constants]
        *starts, end = on_gpu.aligned_starts(lengths)
        memory, stream = on_gpu.allocate(self._device, end), on_gpu.shared_stream(self._device)
        for start, value in zip(starts, Oracle(weights).values(constants), strict=True):
            dense = np.ascontiguousarray(value)
            stream.copy(memory.address + start, dense.ctypes.data, dense.nbytes)
            stream.wait()
        return memory, {("weights", i): memory.address + start for i, start in enumerate(starts)}

    def adopt(self, name: str, dtype: str, item: Any) -> DeviceArray | None:
        if isinstance(item, _ON_THE_HOST):
            return None
        with self._device.current():
            return adopted(self._device, name, item)

    def run_again(self, items: Sequence[Any], batch_size: Any = None) -> list[Any] | None:
        context, is_staged, arrays = self._contexts[0], True, list(items)
        with self._device.current():
            for i, x in enumerate(arrays):
                if type(x) is not np.ndarray:
                    try:
                        arrays[i], is_staged = adopted(self._device, "", x), False
                    except (InputError, DeviceError):  # `run` is told the input's name
                        return None
                if arrays[i] is None or arrays[i].dtype.kind not in "fiub":
                    return None
            with self.state.held() if self.state.specs else _NO_STATE, self._lock:
                if (part := context.known_part(tuple([x.shape for x in arrays]), is_staged)) is None:
                    return None
                if not (self.plan.rows_are_independent or _is_one_batch(len(arrays[0]), batch_size)):
                    return None
                results = [] if is_staged else on_gpu.empty(self._device, part.specs["outputs"])
                try:
                    self._start(context, part, arrays, results)
                finally:
                    context.stream.wait()
                self._finish(part)
                return results or [y.copy() for y in part.outputs]

    def profile(self, arrays: Sequence[Array], seconds: float) -> list[tuple[str, tuple[str, ...], float]]:
        """Runs the kernels for `seconds`, and gives each one's mean time in a call. Copies do not count."""
        context, totals, runs = self._contexts[0], Counter[Stage](), 0
        with self._device.current(), self._lock:
            part = context.part(tuple(x.shape for x in arrays), True, self._sizes_for(arrays))
            try:
                self._start(context, part, arrays, [])
            finally:
                context.stream.wait()
            self._finish(part)
            launches = list(context.calls(part))
            graph, times = self._device.timed_graph(call for _, call in launches)
            started = time.perf_counter()
            while not runs or time.perf_counter() - started < seconds:
                context.stream.replay(graph)
                context.stream.wait()
                for (stage, _), taken in zip(launches, times(), strict=True):
                    totals[stage] += taken  # type: ignore[assignment]
                runs += 1
        return [(stage.name, stage.layers, total / runs) for stage, total in totals.items()]

    def _sizes_for(self, arrays: Sequence[Array]) -> dict[str, int]:
        return super()._sizes_for(arrays) | {str(MULTIPROCESSORS): self._device.multiprocessors}

    def _concatenated(self, parts: Sequence[Any]) -> Any:
        if _are_on_host(parts):
            return super()._concatenated(parts)
        with self._device.current():
            return on_gpu.concatenated(parts)

    def _empty_results(self, arrays: Sequence[Array]) -> list[Any]:
        results = super()._empty_results(arrays)  # whose pages stay untouched if they only lend their shapes
        if _are_on_host(arrays):
            return results
        with self._device.current():
            return on_gpu.empty(self._device, [(y.shape, y.dtype) for y in results])

    def _run_independent(self, arrays: Sequence[Array], advance: Advance) -> list[Array]:
        return self._run_batch(arrays, advance)

    def _run_batch(self, arrays: Sequence[Array], advance: Advance) -> list[Array]:
        sizes, results, is_staged = self._sizes_for(arrays), self._empty_results(arrays), _are_on_host(arrays)
        rows, under_way = sizes[str(BATCH)], list[tuple[StreamContext, Part, list[Any]]]()

        def part_of(context: StreamContext, count: int) -> Part:
            shapes = tuple((count, *x.shape[1:]) for x in arrays)
            return context.part(shapes, is_staged, {**sizes, str(BATCH): count})

        def finish_oldest() -> None:
            context, part, outputs = under_way[0]
            context.stream.wait()
            del under_way[0]
            self._finish(part)
            for y, pinned in zip(outputs, part.outputs, strict=False):  # none unless it is staged
                y[...] = pinned
            advance(part.sizes[str(BATCH)])

        with self._device.current(), self._lock:
            step = self._rows_in_a_part(sizes, sum(x.nbytes for x in (*arrays, *results)), is_staged)
            while not self._has_room(part_of, step, rows):
                step = -(-step // 2)
            try:  # on the two streams in turn: one copies while the other computes
                for number, first in enumerate(range(0, rows, step)):
                    if len(under_way) == len(self._contexts):
                        finish_oldest()
                    context = self._contexts[number % len(self._contexts)]
                    inputs, outputs = (
                        [x[first : first + step] if step < rows else x for x in each]
                        for each in (arrays, results)
                    )
                    under_way.append((context, part := part_of(context, min(step, rows - first)), outputs))
                    self._start(context, part, inputs, [] if is_staged else outputs)
                while under_way:
                    finish_oldest()
            finally:  # after an error, nothing may go on using memory that is freed or filled anew
                for context, _, _ in under_way:
                    with suppress(DeviceError):
                        context.stream.wait()
        return results

    def _rows_in_a_part(self, sizes: Sizes, copied_bytes: int, is_staged: bool) -> int:
        rows = sizes[str(BATCH)]
        if not self.signature.rows_are_independent:
            return rows
        parts = (dims.evaluate(self.plan.memory.total, sizes) + copied_bytes) / self._allowance
        if is_staged:
            parts = max(parts, copied_bytes / self.plan.tuning.staged_bytes)
        return -(-rows // max(math.ceil(parts), 1))

    def _has_room(self, part_of: Any, step: int, rows: int) -> bool:
        """Allocates for parts of `step` rows. If that fails and smaller parts are no way out, it raises."""
        try:
            for context in self._contexts[: 1 if step == rows else None]:
                part_of(context, step)
        except OutOfMemoryError:
            for context in self._contexts:
                context.release()
            if step == 1 or not self.signature.rows_are_independent:
                raise
            return False
        return True

    def _start(self, context: StreamContext, part: Part, inputs: Sequence[Any], results: list[Any]) -> None:
        """Queues one part. `results` are given if they are on the GPU."""
        part.status[0] = 0
        if self._random is not None:
            part.draw[0] = self._random.integers(2**62)
        if part.states:
            for pinned, state in zip(part.states, self.state.views, strict=True):
                pinned[...] = state
        context.upload(part, inputs)
        context.compute(part)
        context.download(part, results)

    def _finish(self, part: Part) -> None:
        if self.plan.asserts and (status := int(part.status[0])):
            raise InputError(self.plan.asserts[-status].message)
        if part.states:
            for state, pinned in zip(self.state.views, part.states, strict=True):
                state[...] = pinned


def _is_one_batch(rows: int, batch_size: Any) -> bool:
    return batch_size is None or (type(batch_size) is int and rows <= batch_size)


def _are_on_host(arrays: Sequence[Any]) -> bool:
    return not any(isinstance(x, DeviceArray) for x in arrays)
