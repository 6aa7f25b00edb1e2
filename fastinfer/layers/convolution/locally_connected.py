"""Convolutions whose every position has weights of its own."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation.names import activation
from fastinfer.layers.common.spatial import Space, in_ranks
from fastinfer.lowering.budget import require_table
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer

Indices = NDArray[np.int64]


@layer(*in_ranks("LocallyConnected{}", "12"))
def locally_connected(call: LayerCall, x: Tensor) -> Tensor:
    """Each position gathers its patch of the flattened input, and multiplies it by its own matrix."""
    space, filters = Space.of(call), call.setting("filters")
    if dims.symbols_in(*x.shape[1:]):
        raise call.malformed("its input has no fixed size")
    sources, counts = _patches(space, x)
    shape = (filters, *counts) if space.channels_first else (*counts, filters)
    kernel = _kernel(space, sources, x.shape[1:], shape)

    flat = ops.reshape(call.floats(x), (x.shape[0], -1))
    patches = ops.gather(
        flat, ops.constant(sources[:, None], "int32"), axis=1
    )  # [batch, positions, 1, patch]
    y = ops.reshape(ops.matmul(patches, kernel), (x.shape[0], *counts, filters))
    y = space.leave(y)
    if call.setting("use_bias", True):
        y = y + ops.reshape(call.weight("bias", (*counts, filters)), shape)  # Keras does not transpose it
    return activation(call)(y)


def _patches(space: Space, x: Tensor) -> tuple[Indices, list[int]]:
    """[positions, patch] rising indices into a flattened row, -1 in the padding; and the positions' shape."""
    window, strides = space.sizes("kernel_size"), space.sizes("strides", 1)
    is_same = space.call.choice("padding", ("valid", "same"), "valid") == "same"
    shape = [dims.fixed(size) for size in x.shape[1:]]
    require_table(math.prod(shape) * math.prod(window))

    axes = [axis - 1 for axis in space.axes(x)]
    widths = [(0, 0)] * len(shape)
    for axis, taps in zip(axes, window, strict=True) if is_same else ():
        widths[axis] = (taps // 2, (taps - 1) // 2)
    numbered = np.pad(np.arange(math.prod(shape)).reshape(shape), widths, constant_values=-1)
    whole = [shape[0], *window] if space.channels_first else [*window, shape[-1]]
    windows = np.lib.stride_tricks.sliding_window_view(numbered, tuple(whole))
    windows = windows.squeeze(0 if space.channels_first else space.rank)
    windows = windows[tuple(slice(None, None, stride) for stride in strides)]
    return windows.reshape(-1, math.prod(whole)), list(windows.shape[: space.rank])


def _kernel(space: Space, sources: Indices, input_shape: dims.Shape, shape: tuple[int, ...]) -> Tensor:
    """[positions, patch, filters], from any of the three ways in which Keras stores it."""
    call, filters = space.call, space.call.setting("filters")
    implementation = call.choice("implementation", (1, 2, 3), 1)
    if implementation == 1:
        return call.weight("kernel", (*sources.shape, filters))
    require_table(sources.size * filters)
    numbered = np.arange(math.prod(shape))
    targets = numbered.reshape(filters, -1).T if space.channels_first else numbered.reshape(-1, filters)
    is_real = sources >= 0
    if implementation == 2:  # a full matrix from inputs to outputs, of which a mask hides most
        stored = ops.reshape(call.weight("kernel", (*input_shape, *shape)), (-1,))
        places = sources[:, :, None] * numbered.size + targets[:, None]
    else:  # only the real connections, sorted by output and then by input
        fan_in = np.zeros_like(numbered)
        fan_in[targets] = is_real.sum(1, keepdims=True)
        stored = call.weight("kernel", (int(fan_in.sum()),))
        places = (fan_in.cumsum() - fan_in)[targets][:, None] + (is_real.cumsum(1) - 1)[:, :, None]
    return ops.where(is_real[:, :, None], ops.gather(stored, ops.constant(places, "int64")), 0)
