"""Runs 3x3 convolutions by Winograd's method, with the tiles that a cost model picks.

Larger tiles need fewer products but more weights: 16/9 as many for tiles of two, and 4 times for four.
"""

from __future__ import annotations

import numpy as np

from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.passes.pack import Packer, extended, with_core
from fastinfer.cpu.primitives import Energies, InputTransform, OutputTransform
from fastinfer.cpu.winograd_weights import filter_transform, weighting
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor, precompute
from fastinfer.passes import Guards
from fastinfer.passes.fuse import kernel_of

_MAX_EXTRA_WEIGHTS = 6 << 20  # in a whole model: 24 MB
_TRANSFORM_COST = 10  # of one element, in multiply-adds
_LINE, _CONFLICTING = 16, 512  # floats: a cache line, and half of a way of the level-1 cache
_OPEN_SIZE = 32  # stands in for a height or width that is not known


def winograd(graph: Graph, guards: Guards, cpu: CpuOptions) -> Graph:
    sizes, packer = _choose_tile_sizes(graph), Packer(guards, cpu.target)
    return graph.rebuild(lambda y, old: _transformed(y, sizes[old], packer) if sizes.get(old) else None)


def _transformed(y: Tensor, size: int, packer: Packer) -> Tensor:
    assert isinstance(y.op, p.Fused)
    x, kernel, *bias = y.inputs[: y.op.arity]
    (batch, height, width, filters), channels, side = y.shape, x.shape[-1], size + 2
    where = (batch, dims.ceil_div(height, size), dims.ceil_div(width, size))
    x = extended(x, (batch, where[1] * size + 2, where[2] * size + 2, channels))
    corners = [(0, 1, batch), (1, size, where[1]), (2, size, where[2])]
    tiles = view(x, [0] * 4, [*corners, (1, 1, side), (2, 1, side), (3, 1, channels)])
    points = _staggered(kernel_of(InputTransform(size), [tiles], (side * side, *where, channels)))
    both_ways = ops.constant(np.kron(filter_transform(size), filter_transform(size)), x.dtype)
    matrices = ops.reshape(ops.matmul(both_ways, ops.reshape(kernel, (9, -1))), (-1, channels, filters))
    core, panels = packer.tiled(matrices, where, 1, False)
    products = _staggered(kernel_of(core, [points, panels], (side * side, *where, filters)))
    weights = precompute(weighting, [kernel, *(b for b in bias if b.is_static)], (channels + 1,), x.dtype)
    energies = kernel_of(Energies(), [x, weights, points], x.shape[:-1])
    return with_core(y, OutputTransform(size), (energies, products, x, weights, kernel, *bias))


def _staggered(x: Tensor) -> Tensor:
    """`x`, with a cache line after each point's plane if the planes would fall into a few sets of it."""
    plane = dims.size(x.shape[2:])
    if not isinstance(plane, int) or plane % _CONFLICTING:
        return x
    planes = ops.reshape(x, (x.shape[0], x.shape[1] * plane))
    spaced = extended(planes, (x.shape[0], planes.shape[1] + _LINE))
    return ops.reshape(view(spaced, [0, 0], [(0, 1, x.shape[0]), (1, 1, planes.shape[1])]), x.shape)


def _choose_tile_sizes(graph: Graph) -> dict[Tensor, int]:
    """The fastest choice that fits the allowance for memory. A size of 0 means a direct convolution."""
    candidates = list(filter(_is_plain_3x3, graph.tensors()))
    price = 4.0  # of a weight, in multiply-adds: at first only the time to load it
    while True:
        sizes = {y: min((0, 2, 4), key=lambda size: _cost(y, size, price)) for y in candidates}
        if sum(_weights(y, size) - _weights(y, 0) for y, size in sizes.items()) <= _MAX_EXTRA_WEIGHTS:
            return sizes
        price *= 1.25


def _is_plain_3x3(y: Tensor) -> bool:
    return (
        isinstance(y.op, p.Fused) and isinstance(y.op.core, p.Conv) and suits_winograd(y.op.core, y.inputs[1])
    )


def suits_winograd(op: p.Primitive, kernel: Tensor) -> bool:
    is_plain = op == p.Conv((1, 1), (1, 1), 1) and kernel.shape[:2] == (3, 3)
    return is_plain and kernel.is_float and kernel.is_static


def _sizes(y: Tensor) -> list[int]:
    """Height, width, channels and filters."""
    return [n if isinstance(n, int) else _OPEN_SIZE for n in (*y.shape[1:3], *y.inputs[1].shape[2:])]


def _weights(y: Tensor, size: int) -> int:
    _, _, channels, filters = _sizes(y)
    return channels * filters * ((size + 2) ** 2 if size else 9)


def _cost(y: Tensor, size: int, price: float) -> float:
    height, width, channels, filters = _sizes(y)
    if not size:
        return (height * width + price) * _weights(y, 0)
    tiles = -(-height // size) * -(-width // size)
    transformed = tiles * (size + 2) ** 2 * (max(channels, 16) + max(filters, 16))
    return (tiles + price) * _weights(y, size) + _TRANSFORM_COST * transformed
