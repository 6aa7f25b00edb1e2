"""What a back end is asked to run: kernel launches, in order, on places in memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.schedule.places import Layout, Place


@dataclass(frozen=True)
class Kernel:
    """All that decides a kernel's code. Launches with equal kernels share it."""

    op: p.Fused
    operands: tuple[Layout, ...]  # those of the formula are broadcast to the result's shape
    result: Layout  # its last axis is dense

    @cached_property
    def symbols(self) -> list[str]:
        sizes = [dim for each in (*self.operands, self.result) for dim in (*each.shape, *each.strides)]
        return sorted(dims.symbols_in(*sizes, *(self.op.core.sizes() if self.op.core else ())))

    @property
    def depth(self) -> dims.Dim:
        """Of a plain matmul or convolution: the multiply-adds for each element of the result. Otherwise 0."""
        if isinstance(self.op.core, p.Conv):
            return dims.size(self.operands[1].shape[:-1])
        return self.operands[1].shape[-2] if isinstance(self.op.core, p.MatMul) else 0

    @cached_property
    def name(self) -> str:
        """For profiles and assembly listings, such as "matmul_maximum_nx64"."""
        core = [type(self.op.core).__name__.lower()] if self.op.core else []
        steps = list(dict.fromkeys(term.function for term in self.op.formula.terms if term.arguments))
        shape = "x".join(str(dim) if re.fullmatch(r"\w+", str(dim)) else "var" for dim in self.result.shape)
        return "_".join([*(core + steps[:4] or ["copy" if self.operands else "fill"]), shape])


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    places: tuple[Place, ...]  # of the operands, and last of the result
    layers: tuple[str, ...] = field(repr=False)  # `repr` keys the compile cache, and names change no code

    def __str__(self) -> str:
        *operands, result = self.places
        return f"{result} = {self.kernel.name}({', '.join(map(str, operands))})  # {', '.join(self.layers)}"


@dataclass(frozen=True)
class Assert:
    """Stops the run if any of the flags is true."""

    places: tuple[Place]
    message: str = field(repr=False)


@dataclass(frozen=True)
class ForLoop:
    loop: p.Loop
    steps: tuple[Launch | Assert, ...]

    def __str__(self) -> str:
        return "\n    ".join([f"for {self.loop.step} in range({self.loop.count}):", *map(str, self.steps)])


Step = Launch | Assert | ForLoop


@dataclass(frozen=True)
class Program:
    graph: Graph
    steps: tuple[Step, ...]
    constants: tuple[Tensor, ...]  # static tensors: the recipe for each buffer of the "weights" space

    def leaves(self) -> Iterator[Launch | Assert]:
        for step in self.steps:
            yield from step.steps if isinstance(step, ForLoop) else [step]

    def launches(self) -> list[Launch]:
        return [step for step in self.leaves() if isinstance(step, Launch)]

    def __str__(self) -> str:
        return "\n".join(map(str, self.steps))
