"""Gives the sparse kernel those pruned matrices for which it pays, and packs them for it."""

from __future__ import annotations

import numpy as np

from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.passes import sparse_windows
from fastinfer.cpu.passes.pack import positions, with_core
from fastinfer.cpu.primitives import GROUP, STRIP, TILE_VECTORS, CountNonFinite, Sparse, ToTiles
from fastinfer.cpu.target import Target
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.ops.layout import view
from fastinfer.graph.oracle import Array
from fastinfer.graph.tensor import Tensor, precompute
from fastinfer.passes import Guards
from fastinfer.passes.fuse import kernel_of
from fastinfer.util import debug

# In multiply-adds of the dense kernel.
_WEIGHT_COST_IN_TILE, _WEIGHT_COST_ALONE = 3, 6
_ELEMENT_COST = 24  # of transposing one input or result


def sparse(graph: Graph, guards: Guards, cpu: CpuOptions) -> Graph:
    def rule(y: Tensor, _: Tensor) -> Tensor | None:
        if not (isinstance(y.op, p.Fused) and isinstance(core := y.op.core, p.MatMul | p.Conv)):
            return None
        x, weights, *bias = y.inputs[: y.op.arity]
        if isinstance(core, p.Conv):
            if core.groups > 1 or set(weights.shape[:-2]) != {1}:
                return None
            x = view(x, [0] * x.rank, [*positions(core, y.shape), (x.rank - 1, 1, x.shape[-1])])
            weights = ops.reshape(weights, weights.shape[-2:])
        packed = _packed(x, weights, bias, guards, cpu.target)
        return packed and with_core(y, *packed)

    return graph.rebuild(rule)


def tile_height(target: Target) -> int:
    return TILE_VECTORS * target.lanes("float32")


def is_very_sparse(weights: Tensor, guards: Guards) -> bool:
    """Whether the sparse kernel pays even for one row. It then has less to read than a kernel on bytes."""
    if set(weights.shape[:-2]) - {1}:
        return False
    matrix = ops.reshape(weights, weights.shape[-2:])
    return _may_be_sparse(matrix, guards) and _pays(
        matrix, _capacity(_starts(guards.value_of(matrix))), _WEIGHT_COST_ALONE
    )


def _packed(
    x: Tensor, matrix: Tensor, bias: list[Tensor], guards: Guards, target: Target
) -> tuple[Sparse, tuple[Tensor, ...]] | None:
    if not _may_be_sparse(matrix, guards):
        return None
    depth, columns = map(dims.fixed, matrix.shape)
    rows, height = dims.size(x.shape[:-1]), tile_height(target)
    padded_columns = dims.fixed(dims.round_up(columns, GROUP))
    starts = precompute(_starts, [matrix], (padded_columns + 1,), "int64")
    capacity = _capacity(guards.value_of(starts))
    fills_tiles = dims.surely_at_least(dims.substitute(rows, dims.BATCH, 1), height)
    if not _pays(matrix, capacity, _WEIGHT_COST_IN_TILE if fills_tiles else _WEIGHT_COST_ALONE):
        return None
    guards.assume(starts <= capacity)
    ks = precompute(_positions, [matrix, starts], (capacity,), "uint16", capacity)
    weights = precompute(_weights, [matrix, starts], (capacity,), "float32", capacity)
    offsets = ops.pad(bias[0] if bias else ops.full((columns,), 0, "float32"), [(0, -columns % STRIP)], 0)
    shape = ((rows + height * 3 // 4) // height, depth, height)  # a tile pays even if it is a quarter full
    tiles = kernel_of(ToTiles(), [x], shape)
    counts = kernel_of(CountNonFinite(), [x], (*x.shape[:-1], 1))
    windows = (
        sparse_windows.pack(matrix, capacity, guards) if target.isa == "avx512" and not fills_tiles else ()
    )
    return Sparse(bool(windows)), (x, tiles, starts, ks, weights, offsets, counts, *windows)


def _may_be_sparse(matrix: Tensor, guards: Guards) -> bool:
    if not (matrix.is_static and matrix.rank == 2 and matrix.dtype == "float32" and guards.has_zeros):
        return False
    return not debug.skips("sparse") and 0 < dims.fixed(matrix.shape[0]) <= 1 << 16


def _capacity(starts: Array) -> int:
    """The number of weights to store, with room for others that are pruned alike to use the same code."""
    return dims.fixed(dims.round_up(int(starts[-1] * 1.02) + 1, GROUP))


def _pays(matrix: Tensor, capacity: int, weight_cost: int) -> bool:
    depth, columns = map(dims.fixed, matrix.shape)
    return capacity * weight_cost + (depth + columns) * _ELEMENT_COST <= depth * columns


def _starts(matrix: Array) -> Array:
    counts = np.pad(np.count_nonzero(matrix, axis=0), (1, -matrix.shape[1] % GROUP))
    return np.cumsum(counts + -counts % GROUP)


def _slots(matrix: Array, starts: Array) -> tuple[Array, Array, Array]:
    """The place in the lists, the k and the column of each weight that is not zero."""
    columns, ks = np.nonzero(matrix.T)
    return starts[columns] + np.arange(len(ks)) - np.searchsorted(columns, columns), ks, columns


def _positions(matrix: Array, starts: Array, capacity: int) -> Array:
    """The k of each stored weight. The zeros that fill up a column repeat its last k, which is in cache."""
    slots, ks, _ = _slots(matrix, starts)
    return np.append(0, ks)[np.searchsorted(slots, np.arange(capacity), side="right")]


def _weights(matrix: Array, starts: Array, capacity: int) -> Array:
    slots, ks, columns = _slots(matrix, starts)
    weights = np.zeros(capacity, matrix.dtype)
    weights[slots] = matrix[ks, columns]
    return weights
