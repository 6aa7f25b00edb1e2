"""Runs convolutions by Winograd's method, with the tiles that a cost model picks.

Larger tiles need fewer products but more weights: for 3x3 filters, 16/9 as many for tiles of two, and 4 times
for four. A volume's convolution is a sum of those of its slices. A sequence is an image whose width is the
filter's dilation, so that the taps lie below each other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.passes.pack import Packer, extended, whole, with_core
from fastinfer.cpu.primitives import Energies, InputTransform, OutputTransform
from fastinfer.cpu.winograd_weights import filter_transform, weighting
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.graph import Graph
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor, precompute
from fastinfer.passes import Guards
from fastinfer.passes.fuse import kernel_of

_MAX_EXTRA_WEIGHTS = 6 << 20  # in a whole model: 24 MB
_MOST_POINTS = {1: 8, 2: 6}  # along an axis, by how many axes are transformed. More lose too much to rounding
_TRANSFORM_COST = 10  # of one element, in multiply-adds
_LINE, _CONFLICTING = 16, 512  # floats: a cache line, and half of a way of the level-1 cache
_OPEN_SIZE = 32  # stands in for a height or width that is not known
_FEWEST_PIXELS = 16  # `Energies` writes whole vectors

Pair = tuple[int, int]  # down and across
_DIRECT = (1, 1)  # the tile of an ordinary convolution


def winograd(graph: Graph, guards: Guards, cpu: CpuOptions) -> Graph:
    is_stepwise = cpu.is_stream or graph.updates
    tiles, packer = _choose_tiles(graph, 1 if is_stepwise else _OPEN_SIZE), Packer(guards, cpu.target)
    return graph.rebuild(
        lambda y, old: None if tiles.get(old, _DIRECT) == _DIRECT else _transformed(y, tiles[old], packer)
    )


def _transformed(y: Tensor, tile: Pair, packer: Packer) -> Tensor:
    assert isinstance(y.op, p.Fused)
    x, kernel, *bias = y.inputs[: y.op.arity]
    (*planes, height, width, filters), window, sides = _as_image(y, y.shape), _window(y), _sides(y, tile)
    grid = dims.ceil_div(height, tile[0]), dims.ceil_div(width, tile[1])
    x = _covering(x, [count * size + taps - 1 for count, size, taps in zip(grid, tile, window, strict=True)])
    kernel, down, channels = ops.expand_dims(kernel, 1) if y.rank == 3 else kernel, len(planes), x.shape[-1]
    corners = [*whole(x.shape[:down]), (down, tile[0], grid[0]), (down + 1, tile[1], grid[1])]
    tiles = view(
        x, [0] * x.rank, [*corners, (down, 1, sides[0]), (down + 1, 1, sides[1]), (down + 2, 1, channels)]
    )
    points = _staggered(kernel_of(InputTransform(), [tiles], (prod(sides), *tiles.shape[:-3], channels)))
    weights = precompute(weighting, [kernel, *(b for b in bias if b.is_static)], (channels + 1,), x.dtype)
    energies, taps = kernel_of(Energies(), [x, weights, points], x.shape[:-1]), kernel
    if is_volume := y.rank == 5:  # each slice is transformed once, and the product sums over neighbours
        points, taps = _with_neighbours(points, 2, planes[1], kernel.shape[0], 5), ops.move_axis(kernel, 0, 2)
        neighbours = _with_neighbours(energies, 1, planes[1], kernel.shape[0], 4)
        energies = kernel_of(p.Reduce("sum", 1), [neighbours], neighbours.shape[:-1])
    both_ways = ops.constant(np.kron(*map(filter_transform, window, sides)), x.dtype)
    matrices = ops.matmul(both_ways, ops.reshape(taps, (prod(window), -1)))
    matrices = ops.reshape(matrices, (prod(sides), -1, filters))
    core, panels = packer.tiled(matrices, (*planes, *grid), 1 + is_volume, False)
    products = _staggered(kernel_of(core, [points, panels], (prod(sides), *planes, *grid, filters)))
    return with_core(y, OutputTransform(tile), (energies, products, x, weights, kernel, *bias))


def _covering(x: Tensor, sizes: Sequence[Dim]) -> Tensor:
    """The input as an image of this height and width, filled up with zeros."""
    height, width = sizes
    if not dims.surely_at_least(height * width, _FEWEST_PIXELS):
        height = dims.maximum(height, dims.ceil_div(_FEWEST_PIXELS, width))
    if x.rank > 3:
        return extended(x, (*x.shape[:-3], height, width, x.shape[-1]))
    batch, _, channels = x.shape
    return ops.reshape(extended(x, (batch, height * width, channels)), (batch, height, width, channels))


def _as_image(y: Tensor, shape: Shape) -> Shape:
    assert isinstance(y.op, p.Fused) and isinstance(y.op.core, p.Conv)
    width = y.op.core.dilations[0]
    return (shape[0], shape[1] // width, width, shape[2]) if y.rank == 3 else shape


def _window(y: Tensor) -> Pair:
    kernel = y.inputs[1].shape
    rows, columns = map(dims.fixed, (kernel[0], 1) if y.rank == 3 else kernel[-4:-2])
    return rows, columns


def _sides(y: Tensor, tile: Pair) -> Pair:
    """Of the input's tile. It has as many points as pixels."""
    rows, columns = _window(y)
    return tile[0] + rows - 1, tile[1] + columns - 1


def _with_neighbours(x: Tensor, axis: int, count: Dim, length: Dim, new_axis: int) -> Tensor:
    """`count` overlapping windows of this `length` along `axis`, whose elements lie along a new one."""
    moves = whole(x.shape)
    moves[axis] = (axis, 1, count)
    moves.insert(new_axis, (axis, 1, length))
    return view(x, [0] * x.rank, moves)


def _staggered(x: Tensor) -> Tensor:
    """`x`, with a cache line after each point's plane if the planes would fall into a few sets of it."""
    plane = dims.size(x.shape[2:])
    if not isinstance(plane, int) or plane % _CONFLICTING:
        return x
    planes = ops.reshape(x, (x.shape[0], x.shape[1] * plane))
    spaced = extended(planes, (x.shape[0], planes.shape[1] + _LINE))
    return ops.reshape(view(spaced, [0, 0], [(0, 1, x.shape[0]), (1, 1, planes.shape[1])]), x.shape)


def _choose_tiles(graph: Graph, length: int) -> dict[Tensor, Pair]:
    """The fastest choice that fits the allowance for memory. `length` stands in for an open axis 1."""
    candidates = list(filter(_is_plain, graph.tensors()))
    price = 4.0  # of a weight, in multiply-adds: at first only the time to load it
    while True:
        tiles = {y: min(_tiles_for(y), key=lambda tile: _cost(y, tile, length, price)) for y in candidates}
        if sum(_weights(y, tile) - _weights(y, _DIRECT) for y, tile in tiles.items()) <= _MAX_EXTRA_WEIGHTS:
            return tiles
        price *= 1.25


def _is_plain(y: Tensor) -> bool:
    if not (isinstance(y.op, p.Fused) and isinstance(op := y.op.core, p.Conv) and 3 <= y.rank <= 5):
        return False
    if y.rank == 3 and isinstance(y.shape[1], int) and y.shape[1] % op.dilations[0] == 0:
        op = replace(op, dilations=(1,))
    return _suits(op, y.inputs[1]) and _window(y) != (1, 1)


def _suits(op: p.Primitive, kernel: Tensor) -> bool:
    ones = (1,) * (kernel.rank - 2)
    return op == p.Conv(ones, ones, 1) and kernel.is_float and kernel.is_static


def gains_most_by_winograd(op: p.Primitive, kernel: Tensor) -> bool:
    return _suits(op, kernel) and kernel.rank in (4, 5) and kernel.shape[-4:-2] == (3, 3)


def _tiles_for(y: Tensor) -> list[Pair]:
    rows, columns = _window(y)
    tiles = [(size if rows > 1 else 1, size if columns > 1 else 1) for size in (2, 4)]
    most = _MOST_POINTS[(rows > 1) + (columns > 1)]
    return [_DIRECT, *(tile for tile in tiles if max(_sides(y, tile)) <= most)]


def _weights(y: Tensor, tile: Pair) -> int:
    return dims.fixed(dims.size(y.inputs[1].shape)) // prod(_window(y)) * prod(_sides(y, tile))


def _cost(y: Tensor, tile: Pair, length: int, price: float) -> float:
    usual = (1, length, *[_OPEN_SIZE] * (y.rank - 2))
    sizes = tuple(n if isinstance(n, int) else guess for n, guess in zip(y.shape, usual, strict=True))
    *slices, height, width, filters = map(dims.fixed, _as_image(y, sizes)[1:])
    count, channels = (
        prod(slices) * -(-height // tile[0]) * -(-width // tile[1]),
        dims.fixed(y.inputs[1].shape[-2]),
    )
    transformed = count * prod(_sides(y, tile)) * (max(channels, 16) + max(filters, 16)) * (tile != _DIRECT)
    return (count + price) * _weights(y, tile) + _TRANSFORM_COST * transformed
