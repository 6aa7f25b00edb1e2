"""Runs a graph as native code."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastinfer.cpu.compiler import Build
from fastinfer.cpu.native import Library
from fastinfer.cpu.plan import Precision
from fastinfer.cpu.target import host_target
from fastinfer.errors import InputError
from fastinfer.graph import dims
from fastinfer.graph.graph import Graph
from fastinfer.graph.oracle import Array
from fastinfer.graph.rewrites import Guards
from fastinfer.options import Options
from fastinfer.runtime.cores import usable_cores
from fastinfer.runtime.engine import Engine, converted
from fastinfer.runtime.native import Executable
from fastinfer.runtime.progress import Advance, unwatched

_PART_BYTES = 8 << 20  # of an input that NumPy has to convert, so that its copy stays small


class CpuEngine(Engine):
    executable: Executable

    def __init__(
        self, graph: Graph, weights: Sequence[Array], options: Options, like: Any = None, samples: Any = None
    ) -> None:
        self._threads: int = like._threads if like else min(options.threads or usable_cores(), 1024)
        if like is not None and like._guards.hold_for(weights):
            self._guards: Guards = replace(like._guards, weights=weights)
            self.build: Build = like.build
            self.library: Library = like.library
        else:
            self._guards = Guards(weights)
            precision = Precision(options.precision, samples)
            self.build = Build.of(graph, self._guards, host_target(), options.backend == "auto", precision)
            self.library = self.build.load()
        super().__init__(self.build.plan.graph, options, self.build.plan.block_rows is not None, like)
        self.packed_weights = self.build.packed_weights(weights)
        self.executable = self._link(self.library)

    def kernels(self) -> list[tuple[str, tuple[str, ...]]]:
        return [(x.kernel.name, x.layers) for x in self.build.plan.general.program.launches()]

    def _link(self, library: Library, ticks: Array | None = None) -> Executable:
        symbols = self.build.plan.symbols
        inputs = [
            (x.dtype, [dim if isinstance(dim, int) else -1 - symbols.index(str(dim)) for dim in x.shape])
            for x in self.graph.inputs
        ]
        outputs = [(x.dtype, [0] * x.rank) for x in self.graph.outputs]
        threads = self._threads if ticks is None else 1
        state = self._state if ticks is None else self._state.copy()
        return Executable(
            library,
            inputs,
            outputs,
            len(symbols),
            self.packed_weights,
            state,
            threads,
            self.options.seed,
            ticks,
        )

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

    def _run_batch(self, arrays: Sequence[Array], advance: Advance) -> list[Array]:
        return self._run_once(self.executable, arrays, advance)

    def _run_once(
        self, executable: Executable, arrays: Sequence[Array], advance: Advance = unwatched
    ) -> list[Array]:
        inputs = [converted(x, declared.dtype) for x, declared in zip(arrays, self.graph.inputs, strict=True)]
        results = self._checked(executable.run(inputs, advance))
        if results is None:
            self._sizes_for(arrays)
            raise InputError(f"arrays of the shapes {[x.shape for x in arrays]} do not fit the model")
        return results

    def _checked(self, outcome: Array | list[Array] | int | None) -> list[Array] | None:
        if isinstance(outcome, int):
            raise InputError(self.build.plan.tests()[outcome - 1].message)
        return [outcome] if isinstance(outcome, np.ndarray) else outcome

    def profile(self, arrays: Sequence[Array], seconds: float) -> list[tuple[str, tuple[str, ...], float]]:
        """On one thread."""
        ticks = np.zeros(len(self.build.plan.launches()) + 1, np.int64)
        executable = self._link(self.build.load(timed=True), ticks)
        self._run_once(executable, arrays)
        started, first_reading = time.perf_counter(), int(ticks[-1])
        ticks[:] = calls = 0
        while not calls or time.perf_counter() - started < seconds:
            self._run_once(executable, arrays)
            calls += 1
        tick = (time.perf_counter() - started) / max(int(ticks[-1]) - first_reading, 1)
        counts = zip(self.build.plan.launches(), ticks, strict=False)
        return [(x.kernel.name, x.layers, float(count) * tick / calls) for x, count in counts if count]
