"""Computes only the step of a sequence that is picked from it.

A classifier reads one token of its last block, as in `x[:, 0]`. Of that block, only the keys and values are
then needed for the others.
"""

from __future__ import annotations

from dataclasses import replace

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.graph.graph import Graph
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.guards import Guards
from fastinfer.passes.simplify import permutation, share_equal, simplify

Pick = tuple[int, Dim]  # an axis, and the only position on it that is read
_MASK_DEPTH = 12  # steps that are followed back


def hoist_picks(graph: Graph, guards: Guards) -> Graph | None:
    users, picks = graph.users(), dict[Tensor, Pick]()

    def wanted(user: Tensor | None, x: Tensor) -> set[Pick | None]:
        if user is None or user not in picks:
            return {None if user is None else _picked_by(user)}
        axes = zip(user.inputs, _operand_axes(user, picks[user][0]) or (), strict=True)
        return {None if axis is None else (axis, picks[user][1]) for y, axis in axes if y is x}

    for x in reversed(graph.tensors()):
        pick, *others = {each for user in users[x] for each in wanted(user, x)}
        if pick and not (others or x.is_static or x.loop) and _operand_axes(x, pick[0]):
            picks[x] = pick

    def rule(y: Tensor, original: Tensor) -> Tensor | None:
        if original in picks:
            return _narrowed(y, original, picks[original], picks)
        if not (isinstance(y.op, p.View) and (pick := picks.get(original.inputs[0]))):
            return None
        return replace(y, op=replace(y.op, start=_with(y.op.start, pick[0], 0)))

    return share_equal(simplify(graph.rebuild(rule), guards), guards) if picks else None


def _picked_by(y: Tensor) -> Pick | None:
    if not isinstance(y.op, p.View):
        return None
    shape, moving = y.inputs[0].shape, {a for a, size in zip(y.op.axes, y.shape, strict=True) if size != 1}
    still = (axis for axis in range(1, len(shape) - 1) if axis not in moving and shape[axis] != 1)
    return next(((axis, y.op.start[axis]) for axis in still), None)


def _operand_axes(y: Tensor, axis: int) -> list[int | None] | None:
    """If position i along `axis` reads only position i of its operands: along which axis of each, if any."""
    source = y.inputs[0].shape if y.inputs else ()
    match y.op:
        case p.Elementwise():
            aligned = ((x, axis - y.rank + x.rank) for x in y.inputs)
            return [own if own >= 0 and x.shape[own] != 1 else None for x, own in aligned]
        case p.MatMul() if axis == y.rank - 2 or (axis < y.rank - 2 and y.inputs[1].rank == 2):
            return [axis, *[None] * len(y.inputs[1:])]
        case p.RowWise() if axis < y.rank - 1:
            return [axis]
        case p.View() if (order := permutation(y)) is not None:
            return [order[axis]]
        case p.Reshape():
            ends = (dims.size(y.shape[:axis]), y.shape[axis])
            same = [i for i, size in enumerate(source) if (dims.size(source[:i]), size) == ends]
            return [same[0]] if same else None
    return None


def _narrowed(y: Tensor, original: Tensor, pick: Pick, picks: dict[Tensor, Pick], depth: int = 0) -> Tensor:
    """`y` at the pick, from operands of which those in `picks` are narrow already."""
    operands = []
    for x, old, axis in zip(y.inputs, original.inputs, _operand_axes(original, pick[0]) or (), strict=True):
        if axis is None or old in picks:
            operands.append(x)
        elif not x.is_float and depth < _MASK_DEPTH and _operand_axes(x, axis):
            operands.append(_narrowed(x, x, (axis, pick[1]), {}, depth + 1))  # so that no mask is made whole
        else:
            moves = [(i, 1, size) for i, size in enumerate(_with(x.shape, axis, 1))]
            operands.append(view(x, _with((0,) * x.rank, axis, pick[1]), moves))
    return replace(y, inputs=tuple(operands), shape=_with(y.shape, pick[0], 1))


def _with(shape: dims.Shape, axis: int, size: Dim) -> dims.Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
