"""The plan for a GPU: its kernels, its launches and its memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from fastinfer.cuda.formulas import constants_as_operands, cut_wide_formulas
from fastinfer.cuda.products import partial_sums
from fastinfer.cuda.source import KernelSource, Template
from fastinfer.cuda.stages import StageBuilder
from fastinfer.cuda.steps import HostLoop, Launches, Sizes, Stage, Step
from fastinfer.cuda.tuning import Tuning
from fastinfer.graph.graph import Graph
from fastinfer.graph.rows import rows_are_independent
from fastinfer.schedule.memory import MemoryPlan, plan_memory
from fastinfer.schedule.program import Assert, Program
from fastinfer.schedule.scheduler import schedule
from fastinfer.util.record import Record


class Plan(Record):
    program: Program
    memory: MemoryPlan
    steps: list[Step]
    kernels: dict[KernelSource, list[Stage]]  # each with the stages that it serves
    asserts: list[Assert]  # a status of 1 stands for the last, 2 for the one before, ...
    rows_are_independent: bool
    tuning: Tuning

    @staticmethod
    def of(graph: Graph, tuning: Tuning, tuned: bool = True) -> Plan:
        """Plans a graph that has been through the passes."""
        is_independent = rows_are_independent(graph)
        program = schedule(constants_as_operands(cut_wide_formulas(graph, tuning.formula_operands)))
        builder = StageBuilder(program, tuning, tuned)
        steps = builder.steps(is_independent)
        stages = [stage for step in steps for stage in step.choices()]
        scratch = {buffer for stage in stages for buffer in stage.buffers if buffer.space == "scratch"}
        memory = plan_memory(program) if scratch else MemoryPlan({}, [])
        if (sums := partial_sums(tuning)) in scratch:
            memory = MemoryPlan(
                memory.slots | {sums: len(memory.slot_bytes)}, [*memory.slot_bytes, sums.nbytes]
            )
        return Plan(program, memory, steps, kernels_for(stages), builder.asserts, is_independent, tuning)

    @property
    def stages(self) -> list[Stage]:
        """The launches for a large batch. Those of a loop are listed once."""
        steps = (x for step in self.steps for x in (step.body if isinstance(step, HostLoop) else [step]))
        return [step.choices()[0] for step in steps]

    def launches(self, sizes: Sizes) -> Launches:
        for step in self.steps:
            yield from step.launches(sizes)


def kernels_for(stages: Iterable[Stage]) -> dict[KernelSource, list[Stage]]:
    groups: dict[Template, list[Stage]] = defaultdict(list)
    for stage in stages:
        groups[stage.template].append(stage)
    return {KernelSource.serving(key, [x.gaps for x in group]): group for key, group in groups.items()}
