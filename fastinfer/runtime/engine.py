"""A graph with its weights, compiled and ready to run on arrays."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from fastinfer.cpu.compiler import Build
from fastinfer.cpu.native import Library
from fastinfer.cpu.target import host_target
from fastinfer.errors import InputError
from fastinfer.graph import dims
from fastinfer.graph.graph import Graph
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.graph.rewrites import Guards
from fastinfer.options import Options
from fastinfer.runtime.batches import batches, joined
from fastinfer.runtime.cores import usable_cores
from fastinfer.runtime.native import Executable
from fastinfer.runtime.progress import Advance, unwatched

_PART_BYTES = 8 << 20  # of an input that NumPy has to convert, so that its copy stays small


class Engine:
    def __init__(
        self, graph: Graph, weights: Sequence[Array], options: Options, like: Engine | None = None
    ) -> None:
        """`like` is an engine of the same graph, whose state this takes over, and its code if that fits."""
        self.options = options
        self._threads: int = like._threads if like else min(options.threads or usable_cores(), 1024)
        if like is not None and like._guards.hold_for(weights):
            self._guards: Guards = replace(like._guards, weights=weights)
            self.build: Build = like.build
            self._library: Library = like._library
        else:
            self._guards = Guards(weights)
            self.build = Build.of(graph, self._guards, host_target(), options.backend == "auto")
            self._library = self.build.load()
        self.graph = self.build.plan.graph
        self._weights = self.build.packed_weights(weights)
        self._state: Array = self.build.fresh_state() if like is None else like._state
        self._state_lock: threading.Lock = threading.Lock() if like is None else like._state_lock
        self.executable = self._link(self._library)

    @property
    def rows_are_independent(self) -> bool:
        return self.build.plan.block_rows is not None

    def _link(self, library: Library, ticks: Array | None = None) -> Executable:
        symbols = self.build.plan.symbols
        inputs = [
            (x.dtype, [dim if isinstance(dim, int) else -1 - symbols.index(str(dim)) for dim in x.shape])
            for x in self.graph.inputs
        ]
        outputs = [(x.dtype, [0] * x.rank) for x in self.graph.outputs]
        threads = self._threads if ticks is None else 1
        state = self._state if ticks is None else self._state.copy()
        seed = int.from_bytes(os.urandom(8)) if self.options.seed is None else self.options.seed
        return Executable(library, inputs, outputs, len(symbols), self._weights, state, threads, seed, ticks)

    def run(
        self, arrays: Sequence[Array], batch_size: int | None = None, advance: Advance = unwatched
    ) -> list[Array]:
        """The outputs for arrays of the right shapes. `batch_size` counts only for dependent rows."""
        if len(arrays[0]) == 0:
            return self._empty_results(arrays)
        if self.rows_are_independent:
            return self._run_independent(arrays, advance)
        parts = batches(arrays, batch_size)
        self._sizes_for(parts[-1])  # refuse a short last batch before any has changed the state
        with self._state_lock if self.graph.updates else nullcontext():
            return joined([self._run_once(self.executable, batch, advance) for batch in parts])

    def _run_independent(self, arrays: Sequence[Array], advance: Advance) -> list[Array]:
        if (results := self._checked(self.executable.run(list(arrays), advance))) is not None:
            return results
        rows, sizes = len(arrays[0]), self._sizes_for(arrays)
        block = dims.evaluate(self.build.plan.block_rows or 1, sizes) * self._threads
        step = block * (_PART_BYTES * rows // (block * max(sum(x.nbytes for x in arrays), 1)) + 1)
        if step >= rows:
            return self._run_once(self.executable, arrays, advance)
        results = self._empty_results(arrays)
        for first in range(0, rows, step):
            part = self._run_once(self.executable, [x[first : first + step] for x in arrays], advance)
            for whole, y in zip(results, part, strict=True):
                whole[first : first + step] = y
        return results

    def _run_once(
        self, executable: Executable, arrays: Sequence[Array], advance: Advance = unwatched
    ) -> list[Array]:
        with np.errstate(all="ignore"):
            converted = [
                np.require(
                    x.astype("float32", copy=False) if x.dtype.kind in "fV" else x,
                    declared.dtype,
                    ["C", "A", "E"],
                )
                for x, declared in zip(arrays, self.graph.inputs, strict=True)
            ]
        results = self._checked(executable.run(converted, advance))
        if results is None:
            self._sizes_for(arrays)
            raise InputError(f"arrays of the shapes {[x.shape for x in arrays]} do not fit the model")
        return results

    def _checked(self, outcome: Array | list[Array] | int | None) -> list[Array] | None:
        if isinstance(outcome, int):
            raise InputError(self.build.plan.tests()[outcome - 1].message)
        return [outcome] if isinstance(outcome, np.ndarray) else outcome

    def _sizes_for(self, arrays: Sequence[Array]) -> dict[str, int]:
        """The value of each symbol. Raises the error of the first condition that they break."""
        declared = (dim for x in self.graph.inputs for dim in x.shape)
        given = (size for x in arrays for size in x.shape)
        oracle = Oracle(symbols={str(dim): size for dim, size in zip(declared, given, strict=True)})
        try:
            for condition in self.graph.conditions if len(arrays[0]) else ():
                oracle.require(condition.requirement, condition.layers)
        except InputError as error:
            raise InputError(f"inputs of the shapes {[x.shape for x in arrays]} do not fit {error}") from None
        return oracle.symbols

    def _empty_results(self, arrays: Sequence[Array]) -> list[Array]:
        sizes = self._sizes_for(arrays)
        shapes = [[max(dims.evaluate(dim, sizes), 0) for dim in y.shape] for y in self.graph.outputs]
        if not len(arrays[0]):
            shapes = [[0, *shape[1:]] for shape in shapes]
        return [np.empty(shape, y.dtype) for shape, y in zip(shapes, self.graph.outputs, strict=True)]

    def reset_states(self) -> None:
        with self._state_lock:
            self._state[:] = 0

    def states(self) -> list[Array]:
        with self._state_lock:
            return [view.copy() for view in self._state_views()]

    def set_states(self, states: Sequence[Array]) -> None:
        with self._state_lock:
            for view, state in zip(self._state_views(), states, strict=True):
                view[...] = state

    def _state_views(self) -> list[Array]:
        placed = zip(self.graph.updates, self.build.plan.offsets("state"), strict=False)
        return [np.ndarray([*map(dims.fixed, x.shape)], x.dtype, self._state, start) for x, start in placed]

    def profile(self, arrays: Sequence[Array], seconds: float) -> list[float]:
        """The time of each launch in one call on one thread, averaged over `seconds` of calls."""
        ticks = np.zeros(len(self.build.plan.launches()) + 1, np.int64)
        executable = self._link(self.build.load(timed=True), ticks)
        self._run_once(executable, arrays)
        started, first_reading = time.perf_counter(), int(ticks[-1])
        ticks[:] = calls = 0
        while not calls or time.perf_counter() - started < seconds:
            self._run_once(executable, arrays)
            calls += 1
        tick = (time.perf_counter() - started) / max(int(ticks[-1]) - first_reading, 1)
        return [float(count) * tick / calls for count in ticks[:-1]]
