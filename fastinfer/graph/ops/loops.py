"""Recurrence over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.ops.layout import broadcast_to
from fastinfer.graph.tensor import ShapeError, Tensor, require

_STEP = dims.symbol("step")  # loops do not nest, so one symbol serves all


def scan(
    step: Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]],
    sequences: Sequence[Tensor],
    initial: Sequence[Tensor],
) -> list[Tensor]:
    """Runs `carries = step([sequence[:, t], ...], carries)` for every t, starting from `initial`.

    Returns the history of each carry, [batch, steps + 1, ...]. So `[:, 1:]` is its value after each step,
    and `final` gives its last. `step` may use any tensor from outside, but may not scan again.
    """
    if any(x.loop for x in (*sequences, *initial)):
        raise ShapeError("loops over time do not nest")
    loop = p.Loop(_STEP, sequences[0].shape[1])
    sequences = [
        require(x, x.shape[1], "==", loop.count, "the sequences differ in length") for x in sequences
    ]
    current = [Tensor(p.Current(loop), (x,), (x.shape[0], *x.shape[2:]), x.dtype) for x in sequences]
    carries = [Tensor(p.Carry(loop, i), (x,), x.shape, x.dtype) for i, x in enumerate(initial)]
    following = list(step(current, carries))
    if [x.dtype for x in following] != [x.dtype for x in carries]:
        raise ShapeError(f"a step turns {carries} into {following}")
    following = [broadcast_to(x, carry.shape) for x, carry in zip(following, carries, strict=True)]
    whole = Tensor(p.Scan(loop), (*carries, *following), (), "bool")
    return [
        Tensor(p.History(i), (whole,), (x.shape[0], loop.count + 1, *x.shape[1:]), x.dtype)
        for i, x in enumerate(carries)
    ]


def final(history: Tensor) -> Tensor:
    """`history[:, -1]`, for a result of `scan`."""
    assert isinstance(history.op, p.History)
    batch, _, *rest = history.shape
    return Tensor(p.Final(history.op.index), history.inputs, (batch, *rest), history.dtype)
