"""Puts products and convolutions into the forms that the tuned kernels take.

Packing is written as graph operations. On weights they are static, and so part of the load-time recipe.
On an operand that is computed, such as attention's keys, the same operations become a copy.
"""

from __future__ import annotations

from dataclasses import replace

from fastinfer.cpu.target import Target
from fastinfer.cpu.tuned.depthwise import Depthwise
from fastinfer.cpu.tuned.matmul import Tiled, panel_vectors
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.ops.layout import view
from fastinfer.graph.rewrites.fuse import copy
from fastinfer.graph.tensor import Tensor


def pack(graph: Graph, target: Target) -> Graph:
    def rule(y: Tensor, _: Tensor) -> Tensor | None:
        if not (isinstance(y.op, p.Fused) and isinstance(y.op.core, p.MatMul | p.Conv)):
            return None
        x, weights, *bias = y.inputs[: y.op.arity]
        if isinstance(y.op.core, p.MatMul):
            core, operands = _matmul(x, weights, bias, target)
        elif weights.shape[-2] == 1 and y.op.core.groups > 1 and weights.is_static:
            core, operands = _depthwise(y.op.core, x, weights, bias, target)
        else:
            core, operands = _conv(y.op.core, x, weights, bias, y.shape, target)
        op = p.Fused(core, len(operands), y.op.formula)
        return replace(y, op=op, inputs=(*operands, *y.inputs[y.op.arity :]))

    return graph.rebuild(rule)


Packed = tuple[p.Primitive, tuple[Tensor, ...]]


def _matmul(a: Tensor, b: Tensor, bias: list[Tensor], target: Target) -> Packed:
    return Tiled(b.rank - 2, 1, bool(bias)), (a, _panels(_with_bias(b, bias), _panel_width(b, target)))


def _conv(
    op: p.Conv, x: Tensor, kernel: Tensor, bias: list[Tensor], shape: dims.Shape, target: Target
) -> Packed:
    *window, channels, filters = kernel.shape
    groups = [(x.rank - 1, dims.evaluate(channels, {}), op.groups)] * (op.groups > 1)
    positions = [(axis, step, shape[axis]) for axis, step in enumerate((1, *op.strides))]
    taps = [(axis + 1, step, window[axis]) for axis, step in enumerate(op.dilations)]
    windows = view(x, [0] * x.rank, [*groups, *positions, *taps, (x.rank - 1, 1, channels)])
    matrix = _with_bias(ops.reshape(kernel, (-1, filters)), bias)
    if groups:
        matrix = ops.transpose(ops.reshape(matrix, (-1, op.groups, filters // op.groups)), (1, 0, 2))
    core = Tiled(len(groups), len(window) + 1, bool(bias), op.groups)
    return core, (windows, _panels(matrix, _panel_width(matrix, target)))


def _depthwise(op: p.Conv, x: Tensor, kernel: Tensor, bias: list[Tensor], target: Target) -> Packed:
    *window, _, filters = (dims.evaluate(dim, {}) for dim in kernel.shape)
    if filters != op.groups:  # several filters for each channel: give each its own copy
        repeated = ops.broadcast_to(ops.expand_dims(x, -1), (*x.shape, filters // op.groups))
        x = Tensor(p.Reshape(), (repeated,), (*x.shape[:-1], filters), x.dtype)
    matrix = _with_bias(ops.reshape(kernel, (-1, filters)), bias or [ops.full((filters,), 0, x.dtype)])
    panels = _panels(matrix, _lanes(matrix, target))
    return Depthwise(tuple(window), op.strides, op.dilations), (x, panels)


def _with_bias(matrix: Tensor, bias: list[Tensor]) -> Tensor:
    return ops.concat([ops.expand_dims(bias[0], 0), matrix], 0) if bias else matrix


def _lanes(matrix: Tensor, target: Target) -> int:
    columns, lanes = matrix.shape[-1], target.lanes(matrix.dtype)
    return min(lanes, 1 << max(columns - 1, 3).bit_length()) if isinstance(columns, int) else lanes


def _panel_width(matrix: Tensor, target: Target) -> int:
    lanes = _lanes(matrix, target)
    return lanes * panel_vectors(target, matrix.shape[-1], lanes)


def _panels(matrix: Tensor, width: int) -> Tensor:
    """matrix[..., k, column] as [..., panel, k, column within it], the last panel filled up with zeros."""
    *leading, depth, columns = matrix.shape
    count, last = dims.ceil_div(columns, width), matrix.rank - 1
    if count * width != columns:
        matrix = Tensor(
            p.Pad((0,) * matrix.rank, 0), (matrix,), (*leading, depth, count * width), matrix.dtype
        )
    elif not (matrix.is_static or _has_dense_rows(matrix)):
        matrix = copy(matrix)
    batch = [(axis, 1, size) for axis, size in enumerate(leading)]
    return view(
        matrix, [0] * matrix.rank, [*batch, (last, width, count), (last - 1, 1, depth), (last, 1, width)]
    )


def _has_dense_rows(x: Tensor) -> bool:
    """Whether the last axis is sure to be dense, as it is in all that a kernel or the caller writes."""
    while isinstance(x.op, p.View | p.Reshape | p.Check | p.Current) and not x.is_static:
        source = x.inputs[0]
        if isinstance(x.op, p.View) and (x.op.axes[-1], x.op.steps[-1]) != (source.rank - 1, 1):
            return False
        if source.shape[-1:] in ((), (1,)) or x.rank == 1:
            return False
        x = source
    return True
