"""Forward and reverse mode: the rules, applied along a graph in one order or the other.

The derivative of a loop is a second loop. What that needs of the first one's body is computed again from the
histories, ahead of it and for all steps at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import label, substituted, toposort
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.derivatives.layouts import total, unbroadcast, zeros_like
from fastinfer.passes.derivatives.mapping import mapped
from fastinfer.passes.derivatives.paths import between
from fastinfer.passes.derivatives.rules import RULES, operands_that_count

Tangents = dict[Tensor, Tensor]
Shares = dict[Tensor, list[Tensor]]  # of each tensor's cotangent, one from each reader


def push_forward(source: Tensor, tangent: Tensor, results: Sequence[Tensor]) -> list[Tensor]:
    """The tangent of each result."""
    live, tangents = between([source], results), {source: tangent}
    histories: Tangents = {}  # by carry
    for y in toposort(results):
        if isinstance(y.op, p.Scan) and not live.isdisjoint(y.inputs):
            histories |= _push_loop(y, live, tangents)
        elif y in live and isinstance(y.op, p.History | p.Final):
            history = histories[y.inputs[0].inputs[y.op.index]]
            tangents[y] = history if isinstance(y.op, p.History) else ops.final(history)
        elif y in live and y is not source and not y.loop:
            _push(y, tangents)
    return [tangents[y] if y in tangents else zeros_like(y) for y in results]


def pull_back(seeds: Sequence[tuple[Tensor, Tensor]], sources: Sequence[Tensor]) -> list[Tensor]:
    """The cotangent of each source, from those of some results."""
    results = [y for y, _ in seeds]
    live = between(sources, results)
    shares: Shares = defaultdict(list)
    for y, seed in seeds:
        shares[y].append(seed)
    ends: dict[Tensor, list[Tensor]] = defaultdict(
        list
    )  # the live `History` and `Final` tensors of each scan
    for y in reversed(toposort(results)):
        if y in ends:
            _pull_loop(y, ends[y], live, shares)
        elif y in live and isinstance(y.op, p.History | p.Final):
            ends[y.inputs[0]].append(y)
        elif y in live and not y.loop:
            _pull(y, live, shares)
    return [_cotangent(x, shares) for x in sources]


def recording_products(scan: Tensor) -> Tensor:
    """The loop with a carry for each product of its body, whose history then spares computing it again."""
    assert isinstance(scan.op, p.Scan)
    body, carries = _body(scan), scan.carries()
    for x in [x for x in body if isinstance(x.op, p.MatMul | p.Conv)]:
        # The sums that follow it are part of its kernel.
        while len(readers := [y for y in body if x in y.inputs]) == 1 and readers[0].op == p.Elementwise(
            "add"
        ):
            [x] = readers
        if x not in (value for _, value in carries):
            carries.append(
                (Tensor(p.Carry(scan.op.loop, len(carries)), (zeros_like(x),), x.shape, x.dtype), x)
            )
    return scan.with_inputs(x for side in zip(*carries, strict=True) for x in side)


def _body(scan: Tensor) -> list[Tensor]:
    return [x for x in toposort(scan.inputs, lambda x: x.loop is not None) if x.loop]


def _push(y: Tensor, tangents: Tangents) -> None:
    given = [i for i in operands_that_count(y) if y.inputs[i] in tangents]
    parts = [RULES[type(y.op)].push(y.op, y, i, tangents[y.inputs[i]]) for i in given]
    tangents[y] = ops.broadcast_to(ops.cast(total(parts), y.dtype), y.shape)
    label([tangents[y]], y.layers)


def _pull(y: Tensor, live: set[Tensor], shares: Shares) -> None:
    g = _cotangent(y, shares)
    for i in operands_that_count(y):
        if (x := y.inputs[i]) in live:
            shares[x].append(ops.cast(unbroadcast(RULES[type(y.op)].pull(y.op, y, i, g), x.shape), x.dtype))
            label(shares[x], y.layers)


def _cotangent(x: Tensor, shares: Shares) -> Tensor:
    """Call it once all readers of `x` have given their shares."""
    shares[x] = [total(shares[x]) if shares[x] else zeros_like(x)]
    return shares[x][0]


def _push_loop(scan: Tensor, live: set[Tensor], tangents: Tangents) -> Tangents:
    """The history of the tangent of each live carry."""
    loop = _SecondLoop(scan, is_reversed=False)
    carries = {carry: value for carry, value in scan.carries() if carry in live}
    inside = dict(tangents)

    def tangent_of(x: Tensor) -> Tensor:
        return inside[x] if x in inside else zeros_like(x)

    inside |= {carry: loop.carry(tangent_of(carry.inputs[0])) for carry in carries}
    for y in loop.body:
        if y in live and isinstance(y.op, p.Current):
            inside[y] = loop.current(tangents[y.inputs[0]])
        elif y in live and y not in carries:
            _push(y, inside)
    return dict(zip(carries, loop.close([tangent_of(value) for value in carries.values()]), strict=True))


def _pull_loop(scan: Tensor, ends: list[Tensor], live: set[Tensor], shares: Shares) -> None:
    loop = _SecondLoop(scan, is_reversed=True)
    carries = {carry: value for carry, value in scan.carries() if carry in live}
    inside: Shares = defaultdict(list)
    for carry, value in carries.items():
        own = [
            y
            for y in ends
            if y.op in (p.History(scan.inputs.index(carry)), p.Final(scan.inputs.index(carry)))
        ]
        last = [_cotangent(y, shares) for y in own if isinstance(y.op, p.Final)]
        inside[value].append(loop.carry(total(last) if last else zeros_like(carry)))
        for g in (_cotangent(y, shares) for y in own if isinstance(y.op, p.History)):
            inside[value].append(loop.current(ops.slice_axis(g, 1, 1, None)))
            shares[carry.inputs[0]].append(ops.index(g, [slice(None), 0]))
    for y in reversed(loop.body):
        if y in live and not isinstance(y.op, p.Current | p.Carry):
            _pull(y, live, inside)

    # A carry's history collects the cotangents of a sequence, and its sum those of a tensor from outside.
    currents = [x for x in loop.body if x in live and isinstance(x.op, p.Current)]
    outside = [x for x in inside if x in live and not x.loop]
    following = [_cotangent(x, inside) for x in (*carries, *currents)]
    for x in currents:
        loop.carry(zeros_like(x))
    for g in (_with_axis(_cotangent(x, inside)) for x in outside):
        following.append(loop.carry(zeros_like(g)) + g)
    histories = iter(loop.close(following))
    for carry in carries:
        shares[carry.inputs[0]].append(ops.final(next(histories)))
    for x in currents:
        shares[x.inputs[0]].append(ops.reshape(_reversed_steps(next(histories)), x.inputs[0].shape))
    for x in outside:
        shares[x].append(ops.reshape(ops.final(next(histories)), x.shape))


def _reversed_steps(history: Tensor) -> Tensor:
    return ops.flip(ops.slice_axis(history, 1, 1, None), 1)


def _with_axis(x: Tensor) -> Tensor:
    """A loop carries no scalar."""
    return x if x.rank else ops.expand_dims(x, 0)


class _SecondLoop:
    """A loop under construction, whose steps may read the body of `scan` at the same point in time."""

    def __init__(self, scan: Tensor, is_reversed: bool) -> None:
        assert isinstance(scan.op, p.Scan)
        self._scan, self._is_reversed, self._loop = scan, is_reversed, replace(scan.op.loop)
        self._carries: list[Tensor] = []
        self.body = _body(scan)

    def carry(self, initial: Tensor) -> Tensor:
        op = p.Carry(self._loop, len(self._carries))
        self._carries.append(Tensor(op, (initial,), initial.shape, initial.dtype))
        return self._carries[-1]

    def current(self, sequence: Tensor) -> Tensor:
        batch, _, *rest = sequence.shape
        sequence = ops.flip(sequence, 1) if self._is_reversed else sequence
        return Tensor(p.Current(self._loop), (sequence,), (batch, *rest), sequence.dtype)

    def close(self, following: list[Tensor]) -> list[Tensor]:
        """The history of each carry, given the next value of each."""
        body = set(self.body)
        step = toposort(following, lambda x: x.loop is not None and x not in body)
        read = [x for x in step if x in body]
        new = {x: x for x in step if not x.loop} | {
            x: ops.reshape(self.current(sequence if x.rank else ops.expand_dims(sequence, 0)), x.shape)
            for x, sequence in zip(read, self._at_all_steps(read), strict=True)
        }
        whole = Tensor(
            p.Scan(self._loop), (*self._carries, *(substituted(x, new) for x in following)), (), "bool"
        )
        histories = [self._history(whole, i) for i in range(len(following))]
        label(histories, self._scan.layers)
        return histories

    def _at_all_steps(self, tensors: list[Tensor]) -> list[Tensor]:
        known = {x: x.inputs[0] for x in self.body if isinstance(x.op, p.Current)}
        for i, (carry, value) in enumerate(self._scan.carries()):
            history = self._history(self._scan, i)
            known[carry] = ops.slice_axis(history, 1, 0, self._loop.count)
            if value.loop:
                known.setdefault(value, ops.slice_axis(history, 1, 1, None))
        return mapped(tensors, known, self._loop.count)

    def _history(self, scan: Tensor, index: int) -> Tensor:
        carry = scan.inputs[index]
        shape = (carry.shape[0], self._loop.count + 1, *carry.shape[1:])
        return Tensor(p.History(index), (scan,), shape, carry.dtype)
