"""Stores weights once for all instruction sets, and packs them when the exported model starts.

Each instruction set wants panels of its own width, and Winograd's filters are up to four times as large as
the file's. So an export stores the arrays from before those steps. The steps themselves are a graph like any
other, which is compiled, and runs once.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cache

import numpy as np

from fastinfer.compiler import plan_for_cpu
from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.passes.words import bfloat16_bits, bfloat16_words
from fastinfer.cpu.plan import Plan
from fastinfer.cpu.target import Target
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.graph.tensor import Tensor, precompute
from fastinfer.passes import Guards
from fastinfer.runtime.state import ALIGNMENT
from fastinfer.schedule.memory import starts
from fastinfer.util.record import Record


class Store:
    """Arrays in one run of bytes, which has equal ones only once."""

    def __init__(self) -> None:
        self.content, self._offsets = bytearray(), dict[bytes, int]()

    def offset_of(self, array: Array) -> int:
        data = array.tobytes()
        if (key := hashlib.sha256(data).digest()) not in self._offsets:
            self.content += bytes(-len(self.content) % ALIGNMENT)
            self._offsets[key] = len(self.content)
            self.content += data
        return self._offsets[key]


class Packing(Record):
    """A program from the store to the weights of one plan."""

    plan: Plan
    weights: int  # where its own are in the store
    inputs: list[int]  # likewise
    outputs: list[int]  # where they go among the packed weights

    @staticmethod
    def of(model: Plan, weights: Sequence[Array], store: Store, target: Target) -> Packing | None:
        """None if the model has no weights."""
        placed = zip(model.constants, model.offsets("weights"), strict=False)
        if not (offsets := {x: offset for x, offset in placed if _count(x)}):
            return None
        graph, stored = _packing_graph([*offsets])
        plan = plan_for_cpu(graph, Guards([]), CpuOptions(target))
        inputs = [store.offset_of(value) for value in Oracle(weights).values(stored)]
        return Packing(plan, store.offset_of(plan.packed_weights([])), inputs, [*offsets.values()])

    @property
    def scratch_bytes(self) -> int:
        return dims.fixed(starts(self.plan.general.memory.slot_bytes)[-1])


def _packing_graph(constants: list[Tensor]) -> tuple[Graph, list[Tensor]]:
    """A graph whose outputs have the bytes of the constants, and the static tensor for each of its inputs."""
    inputs: dict[Tensor, Tensor] = {}

    def stored(x: Tensor) -> Tensor:
        return inputs.setdefault(x, Tensor(p.Input(len(inputs)), (), x.shape, x.dtype))

    @cache
    def computed(x: Tensor, as_bfloat16: bool = False) -> Tensor:
        match x.op:
            case p.View() | p.Reshape() | p.Concat() | p.Pad(value=0):
                operands = tuple(computed(y, as_bfloat16) for y in x.inputs)
                return Tensor(x.op, operands, x.shape, operands[0].dtype)
            case _ if as_bfloat16:
                return stored(precompute(_rounded, [x], x.shape, "uint16"))
            case p.MatMul() if _count(x) > sum(map(_count, x.inputs)):  # as in Winograd's method
                return x.with_inputs(map(computed, x.inputs))
            case p.Precompute(function, (int(biased), int(lanes))) if function is bfloat16_words:
                return in_words(x, int(biased), lanes)
        return stored(x)

    def in_words(words: Tensor, biased: int, lanes: int) -> Tensor:
        """`bfloat16_words` as moves of half-words. The rows of the bias are stored as they are."""
        (panels,) = words.inputs
        count, _, width = panels.shape
        halves = ops.slice_axis(computed(panels, True), 1, biased, None)
        vectors = ops.reshape(halves, (count, -1, width // lanes // 2, 2, lanes))
        rows = ops.reshape(ops.transpose(vectors, (0, 1, 2, 4, 3)), (count, -1, width))
        if not biased:
            return rows
        bias = precompute(_halves, [ops.slice_axis(words, 1, 0, 2)], (count, 2, width), "uint16")
        return ops.concat([stored(bias), rows], 1)

    outputs = tuple(map(computed, constants))
    return Graph(tuple(inputs.values()), outputs), [*inputs]


def _count(x: Tensor) -> int:
    return dims.fixed(dims.size(x.shape))


def _rounded(x: Array) -> Array:
    return bfloat16_bits(np.asarray(x, "float32", "C").view("uint32"))


def _halves(words: Array) -> Array:
    return np.ascontiguousarray(words).view("uint16")
