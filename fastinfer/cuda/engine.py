"""Runs a graph on a GPU."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastinfer.cuda import arrays as on_gpu
from fastinfer.cuda import driver
from fastinfer.cuda.driver import cuda
from fastinfer.cuda.plan import Plan
from fastinfer.cuda.stream_context import Key, MemoryViews, Sizes, StreamContext
from fastinfer.errors import InputError
from fastinfer.graph import dims
from fastinfer.graph.dims import BATCH, DRAW
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.runtime.engine import Engine, converted
from fastinfer.runtime.progress import Advance
from fastinfer.runtime.state import State

_MAX_SCRATCH = 2 << 30  # bytes for each stream, where rows can be run apart


class LoadedPlan:
    """A plan's kernels on one GPU, with the streams that launch them. Calls take turns: one fills the GPU."""

    def __init__(self, plan: Plan, device: int) -> None:
        self.plan, self.device, self.lock = plan, device, threading.Lock()
        with driver.on_device(device):
            self.contexts = [StreamContext(plan, device) for _ in range(2)]
            for stage in plan.stages:
                driver.compiled(stage.kernel, stage.signature, device)


class CudaEngine(Engine):
    def __init__(
        self, loaded: LoadedPlan, weights: Sequence[Array], seed: int | None, state: State | None
    ) -> None:
        self.plan, self._device, self._contexts, self._lock = (
            loaded.plan,
            loaded.device,
            loaded.contexts,
            loaded.lock,
        )
        super().__init__(self.plan.program.graph.signature(self.plan.rows_are_independent), state)
        with driver.on_device(self._device):
            constants = enumerate(Oracle(weights).values(self.plan.program.constants))
            self._weights: dict[Key, Any] = {
                ("weights", i): cuda.to_device(x.flatten()) for i, x in constants
            }
            self._scratch_allowance = min(driver.free_bytes() / 4, _MAX_SCRATCH)
        self._random = np.random.default_rng(seed)

    def adopt(self, name: str, dtype: str, item: Any) -> Any:
        item = item.detach() if hasattr(type(item), "detach") else item
        if not driver.is_on_device(item):
            return None
        with driver.on_device(self._device):
            return on_gpu.adopted(name, item, dtype, self.plan.tuning)

    def _concatenated(self, parts: Sequence[Array]) -> Any:
        if not driver.is_on_device(parts[0]):
            return super()._concatenated(parts)
        with driver.on_device(self._device):
            return on_gpu.concatenated(parts)

    def _empty_results(self, arrays: Sequence[Array]) -> list[Array]:
        results = super()._empty_results(arrays)  # whose pages stay untouched if they only lend their shapes
        if not any(map(driver.is_on_device, arrays)):
            return results
        with driver.on_device(self._device):
            return [on_gpu.empty(y.shape, y.dtype.name) for y in results]

    def _run_independent(self, arrays: Sequence[Array], advance: Advance) -> list[Array]:
        return self._run_batch(arrays, advance)

    def _run_batch(self, arrays: Sequence[Array], advance: Advance) -> list[Array]:
        """Runs a batch in parts, on the two streams in turn: one copies while the other computes."""
        sizes, results = self._sizes_for(arrays), self._empty_results(arrays)
        rows, is_staged = sizes[str(BATCH)], not any(map(driver.is_on_device, arrays))
        step = self._rows_in_a_part(sizes, [*arrays, *results] if is_staged else [])
        under_way: list[tuple[StreamContext, MemoryViews, slice]] = []

        def finish_oldest() -> None:
            context, views, part = under_way.pop(0)
            context.stream.synchronize()
            self._collect(views, [y[part] if step < rows else y for y in results] if is_staged else [])
            advance(len(range(rows)[part]))

        with self._lock, driver.on_device(self._device):
            if not is_staged:
                pairs = zip(arrays, self.signature.inputs, strict=True)
                arrays = [
                    x if driver.is_on_device(x) else cuda.to_device(converted(x, y.dtype)) for x, y in pairs
                ]
            try:
                for number, first in enumerate(range(0, rows, step)):
                    if len(under_way) == len(self._contexts):
                        finish_oldest()
                    context, part = (
                        self._contexts[number % len(self._contexts)],
                        slice(first, min(first + step, rows)),
                    )
                    own = {**sizes, str(BATCH): part.stop - first}
                    views = context.views_for(own, is_staged)
                    under_way.append((context, views, part))
                    inputs, outputs = (
                        [x[part] if step < rows else x for x in each] for each in (arrays, results)
                    )
                    self._start(context, views, own, inputs, None if is_staged else outputs)
                while under_way:
                    finish_oldest()
            finally:  # after an error, nothing may go on writing to memory that the next call fills
                for context, _, _ in under_way:
                    context.stream.synchronize()
        return results

    def _rows_in_a_part(self, sizes: Sizes, staged: Sequence[Array]) -> int:
        rows = sizes[str(BATCH)]
        if rows == 1 or not self.signature.rows_are_independent:
            return rows
        scratch = dims.evaluate(self.plan.memory.total, sizes) / self._scratch_allowance
        copied = sum(x.nbytes for x in staged) / self.plan.tuning.staged_bytes
        return math.ceil(rows / max(math.ceil(max(scratch, copied)), 1))

    def _start(
        self,
        context: StreamContext,
        views: MemoryViews,
        sizes: Sizes,
        inputs: list[Any],
        outputs: list[Any] | None,
    ) -> None:
        """Starts one part. `outputs` are given if they and the inputs are on the GPU."""
        outside = self._weights
        if outputs is None:
            for pinned, x in zip(views.inputs, inputs, strict=True):
                pinned[...] = converted(x, pinned.dtype.name)
        else:
            outside = outside | {("inputs", i): on_gpu.flat(x) for i, x in enumerate(inputs)}
            outside |= {("outputs", i): on_gpu.flat(y) for i, y in enumerate(outputs)}
        for pinned, state in zip(views.states, self.state.views, strict=True):
            pinned[...] = state
        copies = outputs is None or bool(self.plan.asserts or self.state.specs)
        context.enqueue(views, outside, {**sizes, str(DRAW): int(self._random.integers(2**62))}, copies)

    def _collect(self, views: MemoryViews, results: list[Array]) -> None:
        if self.plan.asserts and (status := int(views.status[0])):
            raise InputError(self.plan.asserts[-status].message)
        targets, sources = [*self.state.views, *results], [*views.states, *views.outputs]
        for target, pinned in zip(targets, sources, strict=True):
            target[...] = pinned
