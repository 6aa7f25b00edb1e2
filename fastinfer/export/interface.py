"""The names and arguments of an exported model's functions, on which the header and the code agree."""

from __future__ import annotations

import re

from fastinfer.cpu.plan import Plan
from fastinfer.graph import dims
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.lower import Lowered
from fastinfer.runtime.state import ALIGNMENT
from fastinfer.schedule.memory import starts
from fastinfer.util.nest import flatten
from fastinfer.util.record import Record


class Interface(Record):
    name: str
    plans: list[Plan]  # for each instruction set, the best first
    inputs: dict[str, Tensor]  # by the name of the parameter
    outputs: dict[str, Tensor]
    sizes: dict[str, str]  # the parameter for each symbol: first the rows, and then the open sizes

    @staticmethod
    def of(name: str, plans: list[Plan], lowered: Lowered) -> Interface:
        def named(prefix: str, ports: object, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
            # The prefix keeps a name from being a keyword or a macro, and the number from being another's.
            words = (re.sub("[^A-Za-z0-9]+", "_", port.name)[:40].strip("_") for port in flatten(ports))
            return {f"{prefix}{i}_{word}": x for i, (word, x) in enumerate(zip(words, tensors, strict=True))}

        inputs, outputs = (
            named("in", lowered.inputs, plans[0].graph.inputs),
            named("out", lowered.outputs, plans[0].graph.outputs),
        )
        sizes = {str(dims.BATCH): "rows"}
        for i, x in enumerate(inputs.values()):
            sizes |= {
                str(n): f"size{i}_{axis}" for axis, n in enumerate(x.shape) if axis and not isinstance(n, int)
            }
        return Interface(name, plans, inputs, outputs, sizes)

    @property
    def plan(self) -> Plan:
        """Any one, for what they all have in common."""
        return self.plans[0]

    @property
    def state_bytes(self) -> int:
        return self.plan.offsets("state")[-1]

    @property
    def max_scratch_bytes(self) -> int | None:
        """The scratch memory that is enough for any number of rows, if there is such a bound."""
        if len(self.sizes) > 1 or any(plan.block_rows is None for plan in self.plans):
            return None
        needs = (
            dims.substitute(starts(x.memory.slot_bytes)[-1], dims.BATCH, x.max_rows)
            for plan in self.plans
            for x in plan.variants
        )
        return max(map(dims.fixed, needs)) + ALIGNMENT
