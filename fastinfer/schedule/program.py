"""The program that a back end runs: kernel launches, in order, on places in memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import field
from functools import cached_property

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.schedule.places import Layout, Place
from fastinfer.util.record import Record


class Kernel(Record):
    """The description that decides a kernel's code. Launches with equal kernels share it."""

    op: p.Fused
    operands: tuple[Layout, ...]  # those of the formula are broadcast to the result's shape
    result: Layout  # its last axis is dense

    @cached_property
    def symbols(self) -> list[str]:
        sizes = [dim for each in (*self.operands, self.result) for dim in (*each.shape, *each.strides)]
        return sorted(dims.symbols_in(*sizes, *self.op.sizes()))

    @property
    def depth(self) -> dims.Dim:
        """The multiply-adds for each element of the result."""
        return self.op.depth(self.result.shape, [x.shape for x in self.operands])

    @cached_property
    def name(self) -> str:
        """A name for profiles and assembly listings, such as "matmul_maximum_nx64"."""
        core = [type(self.op.core).__name__.lower()] if self.op.core else []
        steps = list(dict.fromkeys(term.function for term in self.op.formula.terms if term.arguments))
        shape = "x".join(str(dim) if re.fullmatch(r"\w+", str(dim)) else "var" for dim in self.result.shape)
        return "_".join([*(core + steps[:4] or ["copy" if self.operands else "fill"]), shape])


class Launch(Record):
    kernel: Kernel
    places: tuple[Place, ...]  # of the operands, and last of the result
    layers: tuple[str, ...] = field(repr=False)  # `repr` keys the compile cache, and names change no code

    def __str__(self) -> str:
        *operands, result = self.places
        return f"{result} = {self.kernel.name}({', '.join(map(str, operands))})  # {', '.join(self.layers)}"


class Assert(Record):
    """A step that stops the run if any of the flags is true."""

    places: tuple[Place]
    message: str = field(repr=False)


class ForLoop(Record):
    loop: p.Loop
    steps: tuple[Launch | Assert, ...]

    def __str__(self) -> str:
        return "\n    ".join([f"for {self.loop.step} in range({self.loop.count}):", *map(str, self.steps)])


Step = Launch | Assert | ForLoop


class Program(Record):
    graph: Graph
    steps: tuple[Step, ...]
    constants: tuple[Tensor, ...]  # static tensors: the content of each buffer of the "weights" space

    def leaves(self) -> Iterator[Launch | Assert]:
        for step in self.steps:
            yield from step.steps if isinstance(step, ForLoop) else [step]

    def launches(self) -> list[Launch]:
        return [step for step in self.leaves() if isinstance(step, Launch)]

    def __str__(self) -> str:
        return "\n".join(map(str, self.steps))
