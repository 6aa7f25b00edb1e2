"""The one way from a graph to something that can be called: `predict`, a stream and an export all take it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fastinfer.cpu import codegen
from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.passes.across_rows import across_rows
from fastinfer.cpu.passes.attend import attend
from fastinfer.cpu.passes.expand_depthwise import expand_depthwise
from fastinfer.cpu.passes.pack import pack
from fastinfer.cpu.passes.quantize import quantize
from fastinfer.cpu.passes.skip_zeros import skip_zeros
from fastinfer.cpu.passes.sparse import sparse
from fastinfer.cpu.passes.stepwise import stepwise
from fastinfer.cpu.passes.strided_rows import strided_rows
from fastinfer.cpu.passes.winograd import winograd
from fastinfer.cpu.plan import Plan
from fastinfer.cpu.target import Target, host_target
from fastinfer.errors import DeviceError
from fastinfer.graph.graph import Graph
from fastinfer.graph.primitives import UserKernel
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.dead_units import drop_dead_units
from fastinfer.passes.encodings import gather_encodings
from fastinfer.passes.fold import fold_affine_after, fold_affine_before
from fastinfer.passes.fuse import fuse, one_kernel_each
from fastinfer.passes.guards import Guards, all_hold
from fastinfer.passes.heads import join_heads
from fastinfer.passes.manager import Pass, run_passes
from fastinfer.passes.picks import hoist_picks
from fastinfer.passes.recognize import recognize
from fastinfer.passes.simplify import lift_requirements, share_equal, simplify
from fastinfer.runtime.compiled import Array, Code, Compiled
from fastinfer.runtime.cores import usable_cores
from fastinfer.runtime.cpu_engine import CpuEngine
from fastinfer.runtime.engine import Engine
from fastinfer.runtime.options import Options
from fastinfer.runtime.state import State
from fastinfer.util.record import Record

if TYPE_CHECKING:
    from fastinfer.cpu.repacking import Repacker
    from fastinfer.cuda.engine import LoadedPlan
    from fastinfer.cuda.plan import Plan as GpuPlan

_MAX_THREADS = 1024


def passes(guards: Guards, cpu: CpuOptions | None) -> list[Pass]:
    """All passes, in the order in which they run. `cpu` is None for a GPU."""
    int8, tuned = cpu is not None and cpu.precision == "int8", cpu is not None and cpu.tuned
    return [
        Pass(lift_requirements, is_required=True),
        Pass(recognize, (guards,)),
        Pass(gather_encodings, (guards,)),
        Pass(simplify, (guards,)),
        Pass(share_equal, (guards,)),
        Pass(fold_affine_after, (guards,)),
        Pass(hoist_picks, (guards,)),
        # Features that share one scale must be rounded after their normalisation, so before it is folded.
        Pass(drop_dead_units, (guards,), applies=int8),
        Pass(quantize, (guards, cpu), applies=int8, is_required=True),
        Pass(fold_affine_before, (guards,)),
        Pass(drop_dead_units, (guards,)),
        Pass(attend, (guards,), applies=tuned),
        Pass(strided_rows, (guards,), applies=tuned),
        Pass(fuse, (guards,)),
        Pass(join_heads, (guards,)),
        Pass(one_kernel_each, is_required=True),
        # These choose among the CPU's tuned kernels. `pack` takes the products that the others have left.
        Pass(across_rows, (guards, cpu), applies=tuned, is_variant=True),
        Pass(expand_depthwise, (guards, cpu), applies=tuned),
        Pass(sparse, (guards, cpu), applies=tuned),
        Pass(winograd, (guards, cpu), applies=tuned),
        Pass(pack, (guards, cpu), applies=tuned, is_required=True),
        Pass(skip_zeros, (guards, cpu), applies=tuned),
        Pass(stepwise, (guards, cpu), applies=tuned, is_variant=True),
    ]


def optimize(graph: Graph, guards: Guards) -> Graph:
    """The graph after the passes that serve any device."""
    return run_passes(graph, passes(guards, None)).general


def plan_for_cpu(graph: Graph, guards: Guards, cpu: CpuOptions) -> Plan:
    return Plan.of(run_passes(graph, passes(guards, cpu)), cpu, sum(x.nbytes for x in guards.weights))


class Build(Record):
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
        is_stream: bool = False,
    ) -> Build:
        """Plans `graph` for the device of `options`, or for the CPU `target` if one is named."""
        guards, tuned = Guards(weights), options.backend == "auto"
        if target or options.device == "cpu":
            cpu = CpuOptions(target or host_target(), tuned, options.precision, samples, is_stream)
            return Build(graph, options, samples, guards.facts, plan_for_cpu(graph, guards, cpu))
        if any(isinstance(x.op, UserKernel) for x in graph.tensors()):
            raise DeviceError("the Numba kernels of custom_objects run only on the CPU")
        from fastinfer.cuda import tuning
        from fastinfer.cuda.plan import Plan as GpuPlan

        plan = GpuPlan.of(optimize(graph, guards), tuning.DEFAULT, tuned)
        return Build(graph, options, samples, guards.facts, plan)

    def for_weights(self, weights: Sequence[Array]) -> Build:
        return (
            self
            if not self.guards or all_hold(self.guards, weights)
            else Build.of(self.graph, weights, self.options, self.samples)
        )

    def engine(self, weights: Sequence[Array], state: State | None = None) -> Engine:
        if isinstance(self.plan, Plan):
            return CpuEngine(self.compiled(weights, self._code), self._threads, self.options.seed, state)
        from fastinfer.cuda.engine import CudaEngine

        return CudaEngine(self._gpu, weights, self.options.seed, state)

    def refilled(self, engine: Engine, weights: Sequence[Array]) -> Engine:
        """One of this build's engines with other weights, and the same state."""
        if isinstance(engine, CpuEngine) and self._repacker:
            return engine.with_weights(self._repacker.packed_weights(weights))
        return self.engine(weights, engine.state)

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
        """Runs the model on one thread or its GPU for `seconds`. Gives each kernel's mean time in a call."""
        if not isinstance(plan := self.plan, Plan):
            from fastinfer.cuda.engine import CudaEngine

            return CudaEngine(self._gpu, weights, self.options.seed, None).profile(arrays, seconds)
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
    def _repacker(self) -> Repacker | None:
        from fastinfer.cpu.repacking import Repacker

        assert isinstance(self.plan, Plan)
        return Repacker(self.plan) if Repacker.suits(self.plan) else None

    @cached_property
    def _threads(self) -> int:
        return min(self.options.threads or usable_cores(), _MAX_THREADS)

    @cached_property
    def _gpu(self) -> LoadedPlan:
        from fastinfer.cuda.engine import LoadedPlan

        assert not isinstance(self.plan, Plan)
        return LoadedPlan(self.plan, self.options.gpu_number)
