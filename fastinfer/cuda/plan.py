"""The plan for a GPU: its launches and its memory."""

from __future__ import annotations

from fastinfer.cuda.stages import HostLoop, Stage, StageBuilder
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
    steps: list[Stage | HostLoop]
    asserts: list[Assert]  # a status of 1 stands for the last, 2 for the one before, ...
    rows_are_independent: bool
    tuning: Tuning

    @staticmethod
    def of(graph: Graph, tuning: Tuning, tuned: bool = True) -> Plan:
        """Plans a graph that has been through the passes."""
        program = schedule(graph)
        builder, is_independent = StageBuilder(program, tuning, tuned), rows_are_independent(program.graph)
        steps = builder.stages(is_independent)
        used = {buffer for stage in _stages(steps) for buffer in stage.buffers}
        is_on_chip = all(buffer.space != "scratch" for buffer in used)
        memory = MemoryPlan({}, []) if is_on_chip else plan_memory(program)
        return Plan(program, memory, steps, builder.asserts, is_independent, tuning)

    @property
    def stages(self) -> list[Stage]:
        return _stages(self.steps)


def _stages(steps: list[Stage | HostLoop]) -> list[Stage]:
    return [stage for step in steps for stage in (step.stages if isinstance(step, HostLoop) else [step])]
