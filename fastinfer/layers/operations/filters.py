"""Edge detectors and blurs."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.spatial import pad_space
from fastinfer.layers.operations.arrangement import Arrangement
from fastinfer.layers.operations.operands import release
from fastinfer.layers.operations.sizes import as_integers
from fastinfer.layers.operations.table import operation
from fastinfer.layers.operations.windows import depthwise_convolution
from fastinfer.lowering.budget import require_table
from fastinfer.lowering.call import LayerCall


@operation("sobel_edges tf.image.sobel_edges")
def sobel_edges(call: LayerCall, x: Tensor, data_format: str | None = None) -> Tensor:
    """Adds an axis for the gradient downwards and that to the right."""
    space = Arrangement.of(call, x, data_format)
    x = ops.mirror_pad(ops.mirror_pad(space.enter(x), 1, 1, 1), 2, 1, 1)
    downwards = np.outer([-1, 0, 1], [1, 2, 1])
    pair = ops.constant(np.stack([downwards, downwards.T], -1)[:, :, None], x.dtype)
    y = depthwise_convolution(call, x, ops.broadcast_to(pair, (3, 3, x.shape[-1], 2)))
    y = ops.reshape(y, (*y.shape[:3], x.shape[-1], 2))
    return ops.move_axis(y, 3, 1) if space.channels_first else y


@operation("tf.image.image_gradients")
def image_gradients(call: LayerCall, x: Tensor) -> tuple[Tensor, ...]:
    steps = (ops.slice_axis(x, axis, 1, None) - ops.slice_axis(x, axis, None, -1) for axis in (1, 2))
    return tuple(pad_space(step, [(0, 1 - i), (0, i)]) for i, step in enumerate(steps))


@operation("tf.image.total_variation")
def total_variation(call: LayerCall, x: Tensor) -> Tensor:
    down, right = (ops.slice_axis(x, axis, 1, None) - ops.slice_axis(x, axis, None, -1) for axis in (-3, -2))
    return ops.reduce("sum", abs(down), range(-3, 0)) + ops.reduce("sum", abs(right), range(-3, 0))


@operation("gaussian_blur")
def gaussian_blur(
    call: LayerCall, x: Tensor, kernel_size: Any = (3, 3), sigma: Any = (1, 1), data_format: str | None = None
) -> Tensor:
    space, window = Arrangement.of(call, x, data_format), as_integers(call, kernel_size)
    if not release(call).gaussian_blur_has_settled_axes and (window[0] != window[1] or sigma[0] != sigma[1]):
        raise call.unsupported("before Keras 3.16, releases differ in which axis each size and sigma is for")
    rows, columns = (gaussian(size, width, x.dtype) for size, width in zip(window, sigma, strict=True))
    return space.leave(blurred(call, space.enter(x), rows, columns, "same"))


def blurred(call: LayerCall, x: Tensor, rows: Tensor, columns: Tensor, padding: str) -> Tensor:
    """x[batch, height, width, channels], filtered with the outer product of two vectors."""
    window = (*rows.shape, *columns.shape)
    kernel = ops.reshape(ops.expand_dims(rows, 1) * columns, (*window, 1, 1))
    return depthwise_convolution(call, x, ops.broadcast_to(kernel, (*window, x.shape[-1], 1)), 1, padding)


def gaussian(size: int, sigma: float, dtype: str) -> Tensor:
    """The weights of a blur along one axis."""
    require_table(size * size)
    distances = (ops.cast(ops.arange(size), dtype) - (size - 1) / 2) / sigma
    return ops.softmax(-0.5 * distances * distances)
