"""A variant of a narrow dense network, for batches: each lane of a vector holds another row.

Vectors along a layer of 10 units waste 6 lanes in 16, and a softmax has to add across lanes. With every
tensor transposed to [feature, row], no lane is idle at any width. It costs one transposition of each input
and output. The variant takes exactly `ROWS` rows; the ordinary one takes what is left of a batch.
"""

from __future__ import annotations

from dataclasses import replace

from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.primitives import Tiled
from fastinfer.cpu.target import Target
from fastinfer.cpu.tiling import choose_tile
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph, label
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor
from fastinfer.passes import Guards
from fastinfer.passes.fuse import copy, fuse

ROWS = 64
_WIDEST = 128  # features, so that a layer's input stays in the level-1 cache
# In multiply-adds, for one element.
_TRANSPOSITION_COST, _TERM_COST, _SOFTMAX_COST = 5, 8, 40


def across_rows(graph: Graph, guards: Guards, cpu: CpuOptions) -> Graph | None:
    """The transposed graph, packed, if it is faster than this fused one."""
    tensors, target = [x for x in graph.tensors() if not x.is_static], cpu.target
    is_of_one_dtype = len({x.dtype for x in tensors}) == 1
    if not (is_of_one_dtype and all(map(_can_transpose, tensors)) and _pays(graph, tensors, target)):
        return None
    transposed: dict[Tensor, Tensor] = {}

    inputs = {x.op: replace(x, shape=(ROWS, *x.shape[1:])) for x in graph.inputs}

    def operand(x: Tensor) -> Tensor:
        return ops.reshape(x, (-1, 1)) if x.is_static else transposed[x]

    for x in tensors:
        shape = (x.shape[1], ROWS)
        match x.op:
            case p.Input():
                y = copy(ops.transpose(inputs[x.op], (1, 0)))
            case p.View(start, _, steps):
                y = view(operand(x.inputs[0]), (start[1], 0), [(0, steps[1], shape[0]), (1, 1, ROWS)])
            case p.Fused(core, arity, formula):
                extras = tuple(map(operand, x.inputs[arity:]))
                if core == p.MatMul():
                    core, own = _product(operand(x.inputs[0]), x.inputs[1], x.inputs[2:arity], target)
                elif core == p.Softmax():
                    core, own, extras = None, (), (_softmax(operand(x.inputs[0])), *extras)
                else:
                    own = ()
                is_no_work = core is None and formula.is_identity
                y = (
                    extras[0]
                    if is_no_work
                    else Tensor(p.Fused(core, len(own), formula), own + extras, shape, x.dtype)
                )
            case _:
                y = ops.concat([transposed[part] for part in x.inputs], 0)
        label([y], x.layers)
        transposed[x] = y
    outputs = tuple(ops.transpose(transposed[y], (1, 0)) for y in graph.outputs)
    return fuse(Graph(tuple(inputs.values()), outputs), guards)


def _can_transpose(x: Tensor) -> bool:
    if x.rank != 2 or x.shape[0] != dims.BATCH or x.shape[1] not in range(1, _WIDEST + 1) or not x.is_float:
        return False
    match x.op:
        case p.Fused(p.MatMul(), arity, _):
            return all(y.is_static for y in x.inputs[1:arity])
        case p.Fused(core, _, _):
            return core in (None, p.Softmax())
        case p.View(_, axes, _):
            return axes == (0, 1) and not x.inputs[0].is_static
    return isinstance(x.op, p.Input | p.Concat)


def _pays(graph: Graph, tensors: list[Tensor], target: Target) -> bool:
    lanes = min(target.lanes(x.dtype) for x in tensors)
    along = 0
    across = _TRANSPOSITION_COST * sum(
        dims.fixed(x.shape[1]) for x in (*graph.inputs, *graph.outputs) if x in tensors
    )
    for x in tensors:
        if isinstance(x.op, p.Fused):
            width = dims.fixed(x.shape[1])
            depth = dims.fixed(x.inputs[0].shape[1]) if x.op.core == p.MatMul() else 0
            is_softmax = x.op.core == p.Softmax()
            each = depth + _TERM_COST * sum(bool(term.arguments) for term in x.op.formula.terms)
            each += _SOFTMAX_COST * is_softmax
            along += each * dims.fixed(dims.round_up(width, lanes)) + _SOFTMAX_COST * lanes * is_softmax
            across += each * width
    return across < 0.95 * along and not any(y.is_static for y in graph.outputs)


def _product(
    x: Tensor, weights: Tensor, bias: tuple[Tensor, ...], target: Target
) -> tuple[p.Core, tuple[Tensor, ...]]:
    """The product (x W)' = W' x': the weights are the left operand, and the rows make the panels."""
    tile = choose_tile(target, x.dtype, weights.shape[1], ROWS, whole_panels=True)
    panels = view(x, (0, 0), [(1, tile.width, ROWS // tile.width), (0, 1, x.shape[0]), (1, 1, tile.width)])
    return Tiled(tile, 0, 1, biased=False), (ops.transpose(weights, (1, 0)), panels, *bias)


def _softmax(x: Tensor) -> Tensor:
    powers = ops.exp(x - ops.reduce("max", x, [0]))
    return powers * (1 / ops.reduce("sum", powers, [0]))
