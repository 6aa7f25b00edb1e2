"""The graph for one piece of a sequence: what it needs of earlier pieces comes in and goes out as state."""

from __future__ import annotations

from dataclasses import replace

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph, label
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.causality import Kind, kinds_of, refusal
from fastinfer.passes.simplify import lift_requirements
from fastinfer.util.record import Record


class Streamed(Record):
    graph: Graph  # its inputs and its outputs are the model's, and then the states
    initial: tuple[Tensor, ...]  # of each state. They depend on nothing but weights and the batch size
    has_steps: tuple[bool, ...]  # for each of the model's outputs: whether it has a time axis


def streamed(graph: Graph) -> Streamed:
    graph = lift_requirements(graph)
    kinds = kinds_of(graph)
    states: dict[Tensor, Tensor] = {}  # an input for each carry and each causal padding
    initial: list[Tensor] = []
    following: dict[Tensor, Tensor] = {}

    def new_state(original: Tensor, first: Tensor) -> Tensor:
        if first.shape[0] != dims.BATCH or dims.symbols_in(*first.shape[1:]):
            raise refusal(original.layers)
        initial.append(first)
        op = p.Input(len(graph.inputs) + len(states))
        states[original] = Tensor(op, (), first.shape, first.dtype, original.layers)
        return states[original]

    def rule(x: Tensor, original: Tensor) -> Tensor | None:
        if isinstance(x.op, p.Carry):
            return replace(x, inputs=(new_state(original, x.inputs[0]),))
        if isinstance(x.op, p.Scan):
            for index, (carry, _) in enumerate(original.carries()):
                following[carry] = Tensor(p.Final(index), (x,), carry.shape, carry.dtype, x.layers)
        if isinstance(x.op, p.Pad) and kinds.get(original) is Kind.EXTENDED:
            (source,), (_, kept, *before) = x.inputs, x.op.before
            if source.shape[2:] != x.shape[2:]:
                source = replace(
                    x, op=p.Pad((0, 0, *before), x.op.value), shape=source.shape[:2] + x.shape[2:]
                )
            past = new_state(original, ops.full((dims.BATCH, kept, *x.shape[2:]), x.op.value, x.dtype))
            joined = ops.concat([past, source], 1)
            following[original] = view(
                joined,
                [0, source.shape[1], *[0] * len(before)],
                [(i, 1, n) for i, n in enumerate(past.shape)],
            )
            label([following[original]], x.layers)
            return joined
        return None

    outputs = graph.rebuild(rule).outputs
    piece = replace(
        graph,
        inputs=(*graph.inputs, *states.values()),
        outputs=(*outputs, *map(following.__getitem__, states)),
    )
    return Streamed(piece, tuple(initial), tuple(kinds[y] is Kind.STEPS for y in graph.outputs))
