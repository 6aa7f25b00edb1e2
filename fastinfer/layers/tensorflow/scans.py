"""Makes a scan of a lowered loop body, in the form that the built-in recurrent layers have.

Products that read only a step's input run before the loop, equal carries are one, and zeros for masked
steps are filled in after the loop.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import toposort
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.tensorflow.steps import Steps, has_batch_axis, with_batch_axis
from fastinfer.layers.tensorflow.values import fill_value, rebuilt

_WHERE = p.Elementwise("where")


class Record(NamedTuple):
    every: Tensor  # the value in each step, along axis 0
    last: Tensor


def close(
    steps: Steps, following: Sequence[Tensor], recorded: Sequence[Tensor]
) -> tuple[list[Tensor], list[Record]]:
    """The last value of each of the carries, whose next values are `following`, and the records."""
    values = _hoisted(steps, [with_batch_axis(x) for x in (*following, *recorded)])
    carries, nexts, elements = list(steps.carries), values[: len(following)], values[len(following) :]
    numbers = _numbers(carries, nexts, elements)
    first_of = {numbers[x]: x for x in reversed(carries)}
    kept = {x: y for x, y in zip(carries, nexts, strict=True) if first_of[numbers[x]] is x}

    sources: list[tuple[Tensor, Tensor | None]] = []  # for each element: its carry, and a mask to apply
    for x in elements:
        sources.append(_source(x, kept, numbers) or (_extra_carry(steps, x, kept), None))

    body = toposort(kept.values(), steps.computes)
    read = [x for x in body if isinstance(x.op, p.Current)] or [steps.number.inputs[0]]

    def step(current: list[Tensor], states: list[Tensor]) -> list[Tensor]:
        real = dict(zip([*read, *kept], [*current, *states], strict=True))
        real |= {x: real[first_of[numbers[x]]] for x in carries}
        return rebuilt(kept.values(), steps.computes, lambda x: real.get(x, x))

    scanned = ops.scan(step, [x.inputs[0] for x in read], [x.inputs[0] for x in kept]) if kept else []
    histories = dict(zip(kept, scanned, strict=True))
    finals = [
        ops.reshape(ops.final(histories[first_of[numbers[carry]]]), x.shape)
        for carry, x in zip(carries, following, strict=True)
    ]
    return finals, [_record(histories[y], mask, x) for (y, mask), x in zip(sources, recorded, strict=True)]


def _hoisted(steps: Steps, roots: list[Tensor]) -> list[Tensor]:
    """`roots`, with each product of a step's input and a fixed matrix, and its bias, done ahead."""
    products: set[Tensor] = set()

    def rule(x: Tensor) -> Tensor:
        if not steps.computes(x) or len(x.inputs) != 2 or not isinstance(x.inputs[0].op, p.Current):
            return x
        now, other = x.inputs
        if isinstance(x.op, p.MatMul) and other.loop is None and other.rank == 2:
            y = steps.current(ops.matmul(now.inputs[0], other))
        elif x.op == p.Elementwise("add") and now in products and other.is_static and other.rank == 1:
            y = steps.current(now.inputs[0] + other)
        else:
            return x
        products.add(y)
        return y

    return rebuilt(roots, steps.computes, rule)


def _numbers(carries: list[Tensor], nexts: list[Tensor], others: list[Tensor]) -> dict[Tensor, int]:
    """A number for each tensor, which is the same for two that are equal in every step.

    Carries that start equal are taken to be equal, until their next values tell them apart.
    """
    order = toposort([*carries, *nexts, *others])
    groups: dict[Tensor, Hashable] = dict.fromkeys(carries)
    while True:
        seen: dict[Hashable, int] = {}
        numbers: dict[Tensor, int] = {}
        for x in order:
            is_number = isinstance(x.op, p.Constant) and x.op.array.size == 1
            op = groups[x] if x in groups else repr(fill_value(x)) if is_number else x.op
            key = (x in groups, op, x.shape, x.dtype, *(numbers[y] for y in x.inputs))
            numbers[x] = seen.setdefault(key, len(seen))
        groups = {x: (numbers[x], numbers[y]) for x, y in zip(carries, nexts, strict=True)}
        if len(set(groups.values())) == len({numbers[x] for x in carries}):
            return numbers


def _source(
    x: Tensor, kept: dict[Tensor, Tensor], numbers: dict[Tensor, int]
) -> tuple[Tensor, Tensor | None] | None:
    """A carry whose next value is `x`, or is `x` except in masked steps, where `x` is zero."""
    for carry, y in kept.items():
        if numbers[y] == numbers[x]:
            return carry, None
        if x.op == y.op == _WHERE and x.shape == y.shape and fill_value(x.inputs[2]) == 0:
            mask = _before_broadcast(x.inputs[0])
            is_same = all(numbers[a] == numbers[b] for a, b in zip(x.inputs[:2], y.inputs[:2], strict=True))
            if is_same and isinstance(mask.op, p.Current) and mask.rank == x.rank:
                return carry, mask.inputs[0]
    return None


def _before_broadcast(x: Tensor) -> Tensor:
    if isinstance(x.op, p.View) and x.rank == x.inputs[0].rank:
        moves = zip(x.op.axes, x.op.steps, x.shape, x.inputs[0].shape, strict=True)
        if not any(x.op.start) and all(
            (axis, step, size) == (i, 1, own) or (axis is None and own == 1)
            for i, (axis, step, size, own) in enumerate(moves)
        ):
            return x.inputs[0]
    return x


def _extra_carry(steps: Steps, x: Tensor, kept: dict[Tensor, Tensor]) -> Tensor:
    carry = Tensor(p.Carry(steps.loop, -1), (ops.full(x.shape, 0, x.dtype),), x.shape, x.dtype)
    kept[carry] = x
    return carry


def _record(history: Tensor, mask: Tensor | None, element: Tensor) -> Record:
    every, last = ops.slice_axis(history, 1, 1, None), ops.final(history)
    every = ops.reshape(every, (every.shape[0], history.shape[1] - 1, *every.shape[2:]))
    if mask is not None:
        every = ops.where(mask, every, 0)
        last = ops.index(every, [slice(None), -1])
    every = ops.move_axis(every, 1, 0) if has_batch_axis(element.shape) else ops.squeeze(every, 0)
    return Record(every, ops.reshape(last, element.shape))
