"""Operations that move blocks of pixels between the spatial axes, the channels and the batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.fourier import fitted
from fastinfer.layers.common.spatial import cut, pad_space
from fastinfer.layers.operations.arrangement import Arrangement
from fastinfer.layers.operations.signals import overlap_and_add
from fastinfer.layers.operations.sizes import as_integers, as_sizes
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall, axis_list


@operation("depth_to_space")
def depth_to_space(call: LayerCall, x: Tensor, block_size: int, data_format: str | None = None) -> Tensor:
    space = Arrangement.of(call, x, data_format)
    x = space.enter(x)
    batch, height, width, depth = x.shape
    channels = depth // block_size**2
    y = ops.reshape(x, (batch, height, width, block_size, block_size, channels))
    y = ops.move_axis(y, 3, 2)
    return space.leave(ops.reshape(y, (batch, height * block_size, width * block_size, channels)))


@operation("space_to_depth")
def space_to_depth(call: LayerCall, x: Tensor, block_size: int, data_format: str | None = None) -> Tensor:
    space = Arrangement.of(call, x, data_format)
    y = ops.move_axis(_in_blocks(space.enter(x), [block_size] * 2), 2, 3)
    return space.leave(ops.reshape(y, (*y.shape[:3], math.prod(y.shape[3:]))))


def _in_blocks(x: Tensor, block: Sequence[int]) -> Tensor:
    """Splits each of the axes after the batch in two: the blocks, and the positions in a block."""
    split = []
    for length, size in zip(x.shape[1:], block, strict=False):
        x = ops.require(x, length // size * size, "==", length, f"the image is not made of blocks of {size}")
        split += [length // size, size]
    return ops.reshape(x, (x.shape[0], *split, *x.shape[len(block) + 1 :]))


def _block(call: LayerCall, block_shape: Any) -> list[int]:
    """One number stands for a square."""
    block = as_integers(call, block_shape)
    return block if isinstance(block, list) else [block] * 2


@operation("space_to_batch_nd tf.space_to_batch", block_size="block_shape")
def space_to_batch(call: LayerCall, x: Tensor, block_shape: Any, paddings: Any) -> Tensor:
    block = _block(call, block_shape)
    rank, rest = len(block), x.shape[len(block) + 1 :]
    y = _in_blocks(ops.pad(x, [(0, 0), *as_sizes(call, paddings), *[(0, 0)] * len(rest)]), block)
    y = ops.transpose(
        y, [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), *range(2 * rank + 1, y.rank)]
    )
    return ops.reshape(y, (math.prod(block) * x.shape[0], *y.shape[rank + 1 :]))


@operation("batch_to_space_nd tf.batch_to_space", block_size="block_shape")
def batch_to_space(call: LayerCall, x: Tensor, block_shape: Any, crops: Any) -> Tensor:
    block = _block(call, block_shape)
    rank, batch = len(block), x.shape[0] // math.prod(block)
    y = ops.reshape(x, (*block, batch, *x.shape[1:]))
    pairs = [axis for i in range(rank) for axis in (rank + 1 + i, i)]
    y = ops.transpose(y, [rank, *pairs, *range(2 * rank + 1, y.rank)])
    lengths = [length * size for length, size in zip(x.shape[1:], block, strict=False)]
    y = ops.reshape(y, (batch, *lengths, *x.shape[rank + 1 :]))
    for axis, (before, after) in enumerate(as_sizes(call, crops), 1):
        y = crop(y, axis, before, y.shape[axis] - before - after)
    return y


@operation("raw_ops.SpaceToBatch tf.compat.v1.nn.space_to_batch", block_shape="block_size")
def space_to_batch_in_squares(call: LayerCall, x: Tensor, paddings: Any, block_size: Any) -> Tensor:
    return space_to_batch(call, x, block_size, paddings)


@operation("raw_ops.BatchToSpace tf.compat.v1.batch_to_space", block_shape="block_size")
def batch_to_space_in_squares(call: LayerCall, x: Tensor, crops: Any, block_size: Any) -> Tensor:
    return batch_to_space(call, x, block_size, crops)


def crop(x: Tensor, axis: int, start: Any, count: Any) -> Tensor:
    """A slice that has to lie inside `x`."""
    for margin in (start, count, x.shape[axis] - start - count):
        x = ops.require(x, margin, ">=", 0, "the part to keep does not lie inside the input")
    return cut(x, ops.normal_axis(axis, x.rank), start, count)


@operation("extract_patches extract_patches_3d")
def extract_patches(
    call: LayerCall,
    x: Tensor,
    size: Any,
    strides: Any = None,
    dilation_rate: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    space = Arrangement.of(call, x, data_format, 3 if len(axis_list(size)) in (3, 5) else 2)
    window, steps = space.sizes(size, "size"), space.sizes(strides or size, "strides")
    y = ops.patches(space.enter(x), window, steps, space.sizes(dilation_rate, "rates"), padding.lower())
    return space.leave(ops.reshape(y, (*y.shape[: space.rank + 1], math.prod(y.shape[space.rank + 1 :]))))


@operation(
    "tf.image.extract_patches tf.image.extract_image_patches extract_image_patches extract_volume_patches",
    ksizes="sizes",
)
def extract_image_patches(
    call: LayerCall, x: Tensor, sizes: Any, strides: Any, rates: Any = 1, padding: str = "VALID"
) -> Tensor:
    return extract_patches(call, x, sizes, strides, rates, padding)


def _pair(value: Any) -> list[int]:
    return axis_list(value) * 2 if len(axis_list(value)) == 1 else list(value)


@operation("unfold")
def unfold(
    call: LayerCall, x: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    """From [batch, channels, height, width] to [batch, channels * window, positions]."""
    x = pad_space(ops.move_axis(x, 1, -1), [(width, width) for width in _pair(padding)])
    y = ops.patches(x, _pair(kernel_size), _pair(stride), _pair(dilation), "valid")
    y = ops.transpose(y, [0, 5, 3, 4, 1, 2])
    return ops.reshape(y, (y.shape[0], math.prod(y.shape[1:4]), math.prod(y.shape[4:])))


@operation("fold")
def fold(
    call: LayerCall,
    x: Tensor,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    """The reverse of `unfold`, which sums where patches overlap."""
    y = ops.reshape(x, (x.shape[0], -1, *_pair(kernel_size), x.shape[2]))
    settings = list(zip(*map(_pair, (output_size, kernel_size, dilation, padding, stride)), strict=True))
    counts = [
        (size + 2 * margin - gap * (taps - 1) - 1) // step + 1 for size, taps, gap, margin, step in settings
    ]
    y = ops.transpose(ops.reshape(y, (*y.shape[:4], *counts)), [0, 4, 5, 2, 3, 1])
    y = _sum_of_patches(call, y, _pair(stride), _pair(dilation))
    for axis, (size, _, _, margin, _) in enumerate(settings, 1):
        y = cut(fitted(y, margin + size, axis), axis, margin, size)
    return ops.move_axis(y, -1, 1)


def _sum_of_patches(call: LayerCall, x: Tensor, strides: list[int], dilations: list[int]) -> Tensor:
    """From [batch, *positions, *window, channels] to [batch, *space, channels]."""
    for axis, (stride, gap) in enumerate(zip(strides, dilations, strict=True), 1):
        x = ops.move_axis(ops.move_axis(x, axis, -1), len(strides), -1)  # this axis's positions, and its taps
        spread = ops.pad(ops.expand_dims(x, -1), [*[(0, 0)] * x.rank, (0, gap - 1)])
        x = overlap_and_add(call, ops.reshape(spread, (*x.shape[:-1], x.shape[-1] * gap)), stride)
        x = ops.move_axis(x, -1, axis)
    return x


@operation("reconstruct_patches")
def reconstruct_patches(
    call: LayerCall,
    x: Tensor,
    size: Any,
    output_size: Any = None,
    strides: Any = None,
    padding: str = "valid",
    data_format: str | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The reverse of `extract_patches`."""
    space = Arrangement.of(call, x, data_format, 3 if len(axis_list(size)) == 3 else 2)
    window, steps, x = space.sizes(size, "size"), space.sizes(strides or size, "strides"), space.enter(x)
    patches = ops.reshape(x, (*x.shape[:-1], *window, x.shape[-1] // math.prod(window)))
    y = _sum_of_patches(call, patches, steps, [1] * space.rank)
    if reduction == "mean" and steps != window:
        ones = ops.full((1, *patches.shape[1:-1], 1), 1, x.dtype if x.is_float else "float32")
        y = ops.cast(y, ones.dtype) / ops.maximum(_sum_of_patches(call, ones, steps, [1] * space.rank), 1)
        y = y if x.is_float else ops.cast(ops.rint(y), x.dtype)
    for axis, length in enumerate(output_size or (), 1):
        margin = dims.maximum(y.shape[axis] - length, 0) // 2 if padding == "same" else 0
        y = cut(fitted(y, margin + length, axis), axis, margin, length)
    return space.leave(y)
