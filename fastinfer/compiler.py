"""The one way from a graph to something that can be called: `predict`, a stream and an export all take it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fastinfer.cpu import codegen
from fastinfer.cpu.plan import Plan, Precision
from fastinfer.cpu.target import Target, host_target
from fastinfer.errors import DeviceError
from fastinfer.graph.graph import Graph
from fastinfer.graph.primitives import UserKernel
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.guards import Guards, all_hold
from fastinfer.runtime.compiled import Array, Code, Compiled
from fastinfer.runtime.cores import usable_cores
from fastinfer.runtime.cpu_engine import CpuEngine
from fastinfer.runtime.engine import Engine
from fastinfer.runtime.options import Options
from fastinfer.runtime.state import State

if TYPE_CHECKING:
    from fastinfer.cuda.engine import LoadedPlan
    from fastinfer.cuda.plan import Plan as GpuPlan

_MAX_THREADS = 1024


@dataclass(frozen=True)
class Build:
    """A graph, planned for one device. The plan serves all weights for which its guards hold."""

    graph: Graph  # as it was before any pass
    options: Options
    samples: Sequence[Array] | None  # of the graph's inputs, to calibrate int8 on
    guards: list[Tensor]  # the facts about the weights that the plan relies on
    plan: Plan | GpuPlan

    @staticmethod
    def of(
        graph: Graph,
        weights: Sequence[Array],
        options: Options,
        samples: Sequence[Array] | None = None,
        target: Target | None = None,
    ) -> Build:
        """For the device of `options`, unless `target` names a CPU."""
        guards, tuned = Guards(weights), options.backend == "auto"
        if target or options.device == "cpu":
            plan = Plan.of(
                graph, guards, target or host_target(), tuned, Precision(options.precision, samples)
            )
            return Build(graph, options, samples, guards.facts, plan)
        if any(isinstance(x.op, UserKernel) for x in graph.tensors()):
            raise DeviceError("the Numba kernels of custom_objects run only on the CPU")
        from fastinfer.cuda import tuning
        from fastinfer.cuda.plan import Plan as GpuPlan

        return Build(graph, options, samples, guards.facts, GpuPlan.of(graph, guards, tuning.DEFAULT, tuned))

    def for_weights(self, weights: Sequence[Array]) -> Build:
        return (
            self
            if all_hold(self.guards, weights)
            else Build.of(self.graph, weights, self.options, self.samples)
        )

    def engine(self, weights: Sequence[Array], state: State | None = None) -> Engine:
        if isinstance(self.plan, Plan):
            return CpuEngine(self.compiled(weights, self._code), self._threads, self.options.seed, state)
        from fastinfer.cuda.engine import CudaEngine

        return CudaEngine(self._gpu, weights, self.options.seed, state)

    def compiled(self, weights: Sequence[Array], code: Code) -> Compiled:
        plan = self.plan
        assert isinstance(plan, Plan)
        signature = plan.graph.signature(plan.block_rows is not None)
        failures = [test.message for test in plan.asserts()]
        return Compiled(
            signature, code, plan.packed_weights(weights), plan.symbols, plan.block_rows or 1, failures
        )

    @property
    def draws_noise(self) -> bool:
        return isinstance(self.plan, Plan) and self.plan.draws_noise

    def kernels(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each launch's kernel, and the layers whose work it does."""
        if isinstance(self.plan, Plan):
            return [(x.kernel.name, x.layers) for x in self.plan.general.program.launches()]
        return [(stage.name, stage.layers) for stage in self.plan.stages]

    def profile(
        self, weights: Sequence[Array], arrays: Sequence[Array], seconds: float
    ) -> list[tuple[str, tuple[str, ...], float]]:
        """Runs the model on one thread for `seconds`, and gives each kernel's mean time in a call."""
        if not isinstance(plan := self.plan, Plan):
            raise DeviceError("kernels are profiled on the CPU only. On a GPU, use NVIDIA's Nsight Systems")
        ticks = np.zeros(len(plan.launches()) + 1, np.int64)
        engine = CpuEngine(
            self.compiled(weights, codegen.load(plan, timed=True)), 1, self.options.seed, None, ticks
        )
        engine.run(arrays)
        started, first_reading = time.perf_counter(), int(ticks[-1])
        ticks[:] = calls = 0
        while not calls or time.perf_counter() - started < seconds:
            engine.run(arrays)
            calls += 1
        tick = (time.perf_counter() - started) / max(int(ticks[-1]) - first_reading, 1)
        counts = zip(plan.launches(), ticks, strict=False)
        return [(x.kernel.name, x.layers, float(count) * tick / calls) for x, count in counts if count]

    @cached_property
    def _code(self) -> Code:
        assert isinstance(self.plan, Plan)
        return codegen.load(self.plan)

    @cached_property
    def _threads(self) -> int:
        return min(self.options.threads or usable_cores(), _MAX_THREADS)

    @cached_property
    def _gpu(self) -> LoadedPlan:
        from fastinfer.cuda.engine import LoadedPlan

        assert not isinstance(self.plan, Plan)
        return LoadedPlan(self.plan, self.options.gpu_number)
