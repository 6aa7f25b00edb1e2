"""All that decides a model's machine code."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fastinfer import debug
from fastinfer.cpu import work
from fastinfer.cpu.across_rows import ROWS, across_rows
from fastinfer.cpu.packing import pack
from fastinfer.cpu.target import Target
from fastinfer.graph import dims
from fastinfer.graph.dims import Dim
from fastinfer.graph.graph import Graph
from fastinfer.graph.memory import MemoryPlan, plan_memory, starts
from fastinfer.graph.program import Launch, Program
from fastinfer.graph.rewrites import Guards, optimize
from fastinfer.graph.rows import rows_are_independent
from fastinfer.graph.schedule import schedule
from fastinfer.graph.tensor import Tensor


@dataclass(frozen=True)
class Form:
    """One way to run a block of rows."""

    program: Program
    memory: MemoryPlan
    first_constant: int  # in the plan's `constants`


@dataclass(frozen=True)
class Plan:
    general: Form
    across: Form | None  # for exactly `across_rows.ROWS` rows
    symbols: list[str]  # in the order in which the caller passes them
    block_rows: Dim | None  # None if the rows of a batch cannot be run apart

    @staticmethod
    def of(graph: Graph, guards: Guards, target: Target, tuned: bool) -> Plan:
        graph = optimize(graph, guards)
        general = _form(pack(graph, guards, target) if tuned else graph, 0)
        open_sizes = dims.symbols_in(*(dim for x in graph.inputs for dim in x.shape[1:]))
        symbols = [str(dims.BATCH), str(dims.DRAW), *sorted(open_sizes)]
        if not rows_are_independent(graph):
            return Plan(general, None, symbols, None)
        if tuned and (transposed := across_rows(graph, guards, target)):
            return Plan(general, _form(transposed, len(general.program.constants)), symbols, 4 * ROWS)
        weight_bytes = sum(weight.nbytes for weight in guards.weights)
        return Plan(general, None, symbols, work.block_rows(general.memory, weight_bytes))

    @property
    def graph(self) -> Graph:
        return self.general.program.graph

    @property
    def forms(self) -> list[Form]:
        return [self.general] if self.across is None else [self.general, self.across]

    @property
    def constants(self) -> list[Tensor]:
        return [x for form in self.forms for x in form.program.constants]

    def launches(self) -> list[Launch]:
        return [launch for form in self.forms for launch in form.program.launches()]

    def offsets(self, space: str) -> list[int]:
        """Of the buffers of the weights or the state, in bytes; the last is the total."""
        tensors = self.constants if space == "weights" else self.graph.updates
        sizes = (dims.size(x.shape) * np.dtype(x.dtype).itemsize for x in tensors)
        return [dims.fixed(start) for start in starts(sizes)]

    def describe(self) -> str:
        """Equal for two plans only if their code is. It holds no name and no weight."""
        needs = [
            (x.requirement.left, x.requirement.relation, x.requirement.right) for x in self.graph.conditions
        ]
        interface = (self.symbols, self.block_rows, needs, [x.shape for x in self.graph.outputs])
        spaces = (self.offsets("weights"), self.offsets("state"))
        return repr((interface, spaces, [form.program.steps for form in self.forms]))


def _form(graph: Graph, first_constant: int) -> Form:
    program = schedule(graph)
    debug.dump("schedule", "launches", program)
    return Form(program, plan_memory(program), first_constant)
