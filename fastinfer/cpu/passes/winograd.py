"""Which convolutions run by Winograd's method, and with which tiles.

Larger tiles need fewer products but more weights: 16/9 as many for tiles of two, and 4 times for four.
"""

from __future__ import annotations

from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.util import debug

_MAX_EXTRA_WEIGHTS = 6 << 20  # in a whole model: 24 MB
_TRANSFORM_COST = 10  # of one element, in multiply-adds
_OPEN_SIZE = 32  # stands in for a height or width that is not known


def choose_tile_sizes(graph: Graph) -> dict[Tensor, int]:
    """The fastest choice that fits the allowance for memory. A size of 0 means a direct convolution."""
    candidates = [] if debug.skips("winograd") else list(filter(_is_plain_3x3, graph.tensors()))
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
    return is_plain and kernel.dtype == "float32" and kernel.is_static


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
