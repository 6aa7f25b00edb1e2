"""Spreads a transformer's outliers over many channels, ahead of rounding to bytes.

A few of its channels are far larger than the rest, and would take all of a row's range. With Hadamard's
matrix H on each n neighbouring channels, x W is (x H) (H W / n), and an outlier stands out √n times less.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, reduce
from math import gcd

import numpy as np

from fastinfer.cpu.primitives import Hadamard
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor

_FEWEST, _MOST = 16, 128  # channels that are mixed


def rotated(graph: Graph, products: list[Tensor], has_kernel: bool) -> tuple[Graph, list[Tensor]]:
    """The new graph, and the products in it. Without the tuned kernel, x H is a product too."""
    if not any(isinstance(x.op, p.Standardize) for x in graph.tensors()):
        return graph, products
    new: dict[Tensor, Tensor] = {}

    @cache
    def mixed(x: Tensor, size: int) -> Tensor:
        if has_kernel:
            return Tensor(Hadamard(size), (x,), x.shape, x.dtype)
        return ops.reshape(ops.matmul(ops.reshape(x, (*x.shape[:-1], -1, size)), _hadamard(size)), x.shape)

    def rule(y: Tensor, original: Tensor) -> Tensor:
        if original in products and isinstance(y.op, p.MatMul) and y.rank > 2:
            x, weights, *bias = y.inputs
            if (size := gcd(dims.fixed(weights.shape[0]), _MOST)) >= _FEWEST and x.shape[-1] == weights.shape[
                0
            ]:
                blocks = ops.matmul(
                    _hadamard(size) / size, ops.reshape(weights, (-1, size, weights.shape[1]))
                )
                y = replace(y, inputs=(mixed(x, size), ops.reshape(blocks, weights.shape), *bias))
        return new.setdefault(original, y)

    return graph.rebuild(rule), [new[y] for y in products]


def _hadamard(size: int) -> Tensor:
    return ops.constant(reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1)), "float32")
