"""Turns a fused graph into a program, giving each tensor a place so that layouts cost no copy.

A view or reshape reads its operand where it lies. A concatenation, a padding, a loop's history and an
output work the other way round: they ask their operands' kernels to write straight into them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.formula import Formula, Term
from fastinfer.graph.graph import Graph, failure
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.appending import Append
from fastinfer.passes.simplify import permutation, scalar_value
from fastinfer.schedule.places import Layout, Place, Space
from fastinfer.schedule.program import Assert, ForLoop, Kernel, Launch, Program, Step
from fastinfer.util import debug


def schedule(graph: Graph) -> Program:
    scheduler = _Scheduler()
    tensors = [x for x in graph.tensors() if not x.is_static]
    outputs, updates = _whole("outputs", graph.outputs), _whole("state", graph.updates)
    for x, place in outputs:
        scheduler.request(x, place)
    for x in reversed(tensors):
        scheduler.propagate_request(x)
    for x in tensors:
        scheduler.emit(x)
    for x, place in outputs + updates:  # the state last, when nothing reads it and no test can fail
        scheduler.copy_to(x, place, x.layers, None)
    program = Program(graph, tuple(scheduler.steps), tuple(scheduler.constants))
    debug.dump("schedule", "launches", program)
    return program


def _whole(space: Space, tensors: tuple[Tensor, ...]) -> list[tuple[Tensor, Place]]:
    return [(x, Place.whole(space, i, x.dtype, x.shape)) for i, x in enumerate(tensors)]


class _Scheduler:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: list[Tensor] = []
        self._bodies: dict[p.Loop, list[Launch | Assert]] = defaultdict(list)
        self._requested: dict[Tensor, Place] = {}
        self._placed: dict[Tensor, Place] = {}
        self._histories: dict[p.Primitive, Place] = {}  # by `Carry`
        self._recorded: set[p.Primitive] = set()  # the carries whose every value is read afterwards
        self._buffers = itertools.count()

    # Backwards: who would like a tensor where

    def request(self, x: Tensor, place: Place | None, loop: p.Loop | None = None) -> None:
        if place is not None and place.layout.has_dense_rows and x.loop is loop:
            self._requested.setdefault(x, place)

    def propagate_request(self, x: Tensor) -> None:
        match x.op:
            case p.Concat() | p.Pad():
                for part, place in self._parts(x):
                    self.request(part, place, x.loop)
            case Append():
                self.request(x.inputs[1], _in_cache(x)[1])
            case p.History(index):
                self._recorded.add(x.inputs[0].inputs[index].op)
            case p.Scan(loop):
                for carry, following in x.carries():
                    kept = loop.count + 1 if carry.op in self._recorded else 2
                    shape = (carry.shape[0], kept, *carry.shape[1:])
                    self._histories[carry.op] = self._scratch(carry.dtype, shape)
                    if carry.op in self._recorded:  # or the loop would write over what others may still read
                        self.request(carry.inputs[0], self._after(0, carry))
                    self.request(following, self._after(loop.step + 1, carry), loop)
            case p.Reshape() if x in self._requested or _is_merging_transposition(x):
                self.request(x.inputs[0], self._destination(x).reshaped(x.inputs[0].shape), x.loop)
            case p.View() if x in self._requested and (order := permutation(x)) is not None:
                undone = self._requested[x].layout.transposed([order.index(axis) for axis in range(x.rank)])
                self.request(x.inputs[0], replace(self._requested[x], layout=undone), x.loop)
            case p.Check() if x in self._requested:
                self.request(x.inputs[0], self._requested[x], x.loop)

    def _destination(self, x: Tensor) -> Place:
        """The place where `x` goes if it has to be written."""
        if x not in self._requested:
            self._requested[x] = self._scratch(x.dtype, x.shape)
        return self._requested[x]

    def _after(self, steps: Dim, carry: Tensor) -> Place:
        """The place of `carry` after so many steps. One that is not recorded has two, used in turn."""
        return self._histories[carry.op].at_step(steps if carry.op in self._recorded else steps % 2)

    def _scratch(self, dtype: str, shape: Shape) -> Place:
        return Place.whole("scratch", next(self._buffers), dtype, shape)

    def _parts(self, x: Tensor) -> Iterator[tuple[Tensor, Place]]:
        start: list[Dim] = list(x.op.before) if isinstance(x.op, p.Pad) else [0] * x.rank
        for part in x.inputs:
            yield part, self._destination(x).part(start, part.shape)
            if isinstance(x.op, p.Concat):
                start[x.op.axis] += part.shape[x.op.axis]

    # Forwards: where each tensor really is, and the launches that put it there

    def emit(self, x: Tensor) -> None:
        if isinstance(x.op, p.Scan):
            loop = x.op.loop
            for carry, following in x.carries():
                self.copy_to(carry.inputs[0], self._after(0, carry), x.layers, None)
                self.copy_to(following, self._after(loop.step + 1, carry), x.layers, loop)
            self.steps.append(ForLoop(loop, tuple(self._bodies.pop(loop, ()))))
        else:
            self._placed[x] = self._produce(x)

    def _produce(self, x: Tensor) -> Place:
        match x.op:
            case p.Input(index):
                return Place.whole("inputs", index, x.dtype, x.shape)
            case p.State(index):
                return Place.whole("state", index, x.dtype, x.shape)
            case p.View():
                return self._place(x.inputs[0]).view(x.op, x.shape)
            case p.Current(loop):
                return self._place(x.inputs[0]).at_step(loop.step)
            case p.Carry(loop, _):
                return self._after(loop.step, x)
            case p.History(index):
                return self._histories[x.inputs[0].inputs[index].op]
            case p.Final(index):
                scan = x.inputs[0]
                assert isinstance(scan.op, p.Scan)
                return self._after(scan.op.loop.count, scan.inputs[index])
            case p.Check(message):
                self._add(Assert((self._place(x.inputs[1]),), failure(x.layers, message)), x.loop)
                return self._place(x.inputs[0])
            case p.Reshape():
                return self._place(x.inputs[0]).reshaped(x.shape) or self._reshape_by_copy(x)
            case p.Concat() | p.Pad():
                for part, place in self._parts(x):
                    self.copy_to(part, place, x.layers, x.loop)
                if isinstance(x.op, p.Pad):
                    self._fill_border(x, x.op)
                return self._destination(x)
            case Append():
                whole, new = _in_cache(x)
                self.copy_to(x.inputs[1], new, x.layers, None)
                return whole
            case p.Fused():
                self._launch(x.op, [self._place(y) for y in x.inputs], self._destination(x), x.layers, x.loop)
                return self._destination(x)
        raise NotImplementedError(x.op)

    def _place(self, x: Tensor) -> Place:
        if x.is_static and x not in self._placed:
            self._placed[x] = Place.whole("weights", len(self.constants), x.dtype, x.shape)
            self.constants.append(x)
        return self._placed[x]

    def copy_to(self, x: Tensor, place: Place, layers: tuple[str, ...], loop: p.Loop | None) -> None:
        """Copies `x` to `place`, unless it is there already."""
        if (value := scalar_value(x)) is not None:
            self._fill(place, value, layers, loop)
        elif self._place(x) != place:
            self._launch(p.Fused(None, 0, Formula.identity(x.dtype)), [self._place(x)], place, layers, loop)

    def _reshape_by_copy(self, x: Tensor) -> Place:
        source = x.inputs[0]
        destination = self._destination(x)
        if destination.layout != Layout.dense(x.dtype, x.shape):
            destination = self._scratch(x.dtype, x.shape)
        self.copy_to(
            source, replace(destination, layout=Layout.dense(x.dtype, source.shape)), x.layers, x.loop
        )
        return destination

    def _fill_border(self, x: Tensor, op: p.Pad) -> None:
        inner = x.inputs[0].shape
        for axis, (before, own, whole) in enumerate(zip(op.before, inner, x.shape, strict=True)):
            for first, count in ((0, before), (before + own, whole - before - own)):
                start = (*op.before[:axis], first, *[0] * (x.rank - axis - 1))
                slab = self._destination(x).part(start, (*inner[:axis], count, *x.shape[axis + 1 :]))
                self._fill(slab, op.value, x.layers, x.loop)

    def _fill(self, place: Place, value: float, layers: tuple[str, ...], loop: p.Loop | None) -> None:
        formula = Formula((Term("constant", place.layout.dtype, value=value),))
        self._launch(p.Fused(None, 0, formula), [], place, layers, loop)

    def _launch(
        self, op: p.Fused, operands: list[Place], result: Place, layers: tuple[str, ...], loop: p.Loop | None
    ) -> None:
        shape = result.layout.shape
        if 0 not in shape:
            layouts = [
                x.layout if i < op.arity else x.layout.broadcast_to(shape) for i, x in enumerate(operands)
            ]
            self._add(Launch(Kernel(op, tuple(layouts), result.layout), (*operands, result), layers), loop)

    def _add(self, step: Launch | Assert, loop: p.Loop | None) -> None:
        if loop is None:
            self.steps.append(step)
        else:
            self._bodies[loop].append(step)


def _in_cache(x: Tensor) -> tuple[Place, Place]:
    """The places of all of an `Append`, and of its new part."""
    cache, new = x.inputs
    assert isinstance(cache.op, p.Input)
    whole = Place.whole("inputs", cache.op.index, cache.dtype, cache.shape).part([0] * x.rank, x.shape)
    return whole, whole.part([a - b for a, b in zip(x.shape, new.shape, strict=True)], new.shape)


def _is_merging_transposition(reshape: Tensor) -> bool:
    """Whether it merges transposed axes, as of attention's heads. Written in that order, it needs no copy."""
    order = permutation(reshape.inputs[0])
    return order is not None and order[-1:] == [len(order) - 1]
