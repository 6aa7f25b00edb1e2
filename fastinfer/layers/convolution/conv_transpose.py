"""Transposed convolutions, as plain ones that compute each phase of the stride as filters of its own.

Along one axis, with stride s, the uncropped result is `y[q s + r] = sum over j of x[q - j] w[j s + r]`.
For each phase r that is a convolution of x with every s-th tap, so no product with an inserted zero is made.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.spatial import Space, cut, in_ranks, pad_space
from fastinfer.layers.convolution.conv import INHERITED, finish, flipped_for_theano, read_kernel
from fastinfer.lowering.budget import require_parts
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer


@dataclass(frozen=True)
class Axis:
    """The geometry of a transposed convolution along one spatial axis."""

    length: Dim  # of the input
    stride: int
    span: int  # of the dilated window
    start: int  # where the output begins in the uncropped result
    tail: int  # how much longer than `(length - 1) * stride` the output is

    @property
    def padding(self) -> tuple[int, int]:
        """What the input needs, for the plain convolution to give just the q that the output touches."""
        reach = (self.span - 1) // self.stride
        return reach - self.start // self.stride, (self.start + self.tail - 1) // self.stride


@layer(*in_ranks("Conv{}Transpose"), ignores=INHERITED, note="not with both a stride and a dilation")
def transposed_convolution(call: LayerCall, x: Tensor) -> Tensor:
    space = Space.of(call)
    x = space.enter(call.floats(x))
    filters, channels = call.setting("filters"), x.shape[-1]
    if call.writer.has_keras_1_layouts:
        kernel = read_kernel(space, "kernel", channels, filters)
    else:
        kernel = ops.move_axis(read_kernel(space, "kernel", filters, channels), -1, -2)
    axes = _geometry(space, x)
    y = phases(x, flipped_for_theano(space, kernel), axes, space.sizes("dilation_rate", 1))
    if call.setting("use_bias", True):
        y = y + ops.concat([call.weight("bias", (filters,))] * math.prod(axis.stride for axis in axes), 0)
    return finish(call, y, lambda y: space.leave(interleaved(y, axes)))


def phases(x: Tensor, kernel: Tensor, axes: list[Axis], dilations: list[int]) -> Tensor:
    """The result before `interleaved`. `kernel` is [*window, channels, filters]."""
    strides = [axis.stride for axis in axes]
    require_parts(math.prod(strides))
    padded = pad_space(x, [axis.padding for axis in axes])
    window, by_phase = kernel.shape[:-2], _by_phase(kernel, strides)
    y = ops.conv(padded, by_phase, [1] * len(axes), dilations)
    if all(taps % stride == 0 for taps, stride in zip(window, strides, strict=True)):
        return y
    # Some phases have a tap less. A zero in its place would spread an infinity or NaN, so each runs alone.
    parts, filters = [], kernel.shape[-1]
    for number, phase in enumerate(itertools.product(*map(range, strides))):
        pixels, taps = padded, cut(by_phase, by_phase.rank - 1, number * filters, filters)
        for i, first in enumerate(phase):
            missing = taps.shape[i] - len(range(first, dims.fixed(window[i]), strides[i]))
            pixels = cut(pixels, i + 1, missing, pixels.shape[i + 1] - missing)
            taps = cut(taps, i, missing, taps.shape[i] - missing)
        if 0 in taps.shape:
            parts.append(ops.full((*y.shape[:-1], filters), 0, y.dtype))
        else:
            parts.append(ops.conv(pixels, taps, [1] * len(axes), dilations))
    return ops.concat(parts, -1)


def keras_tail(span: int, stride: int, is_same: bool, output_padding: int | None) -> int:
    """The `Axis.tail` that Keras's settings stand for."""
    if output_padding is None:
        return stride if is_same else max(span, stride)
    return (span % 2 if is_same else span) + output_padding


def _geometry(space: Space, x: Tensor) -> list[Axis]:
    is_same = space.call.choice("padding", ("valid", "same"), "valid") == "same"
    extras = space.call.setting("output_padding", None)
    extras = extras if isinstance(extras, list | tuple) else [extras] * space.rank
    settings = (space.sizes("kernel_size"), space.sizes("strides", 1), space.sizes("dilation_rate", 1))
    axes = []
    for i, (taps, stride, dilation, extra) in enumerate(zip(*settings, extras, strict=True)):
        if stride > 1 and dilation > 1:
            raise space.call.unsupported("it has both a stride and a dilation")
        length, span = x.shape[i + 1], (taps - 1) * dilation + 1
        if space.call.writer.has_keras_1_layouts:
            tail = _declared_length(space, i) - (length - 1) * stride
        else:
            tail = keras_tail(span, stride, is_same, extra)
        if not isinstance(tail, int) or (is_same and space.is_theano and span % 2 == 0):
            raise space.call.unsupported("the Keras that wrote it gives it no definite output size")
        start = 0 if not is_same else span // 2 if space.is_theano else max(span - tail, 0) // 2
        axes.append(Axis(length, stride, span, start, tail))
    return axes


def _declared_length(space: Space, i: int) -> Dim:
    """Keras 1 made its user work out the output's shape."""
    shape: list[int] = space.call.setting("output_shape")
    return shape[i - space.rank - (not space.channels_first)]


def _by_phase(kernel: Tensor, strides: list[int]) -> Tensor:
    """From [*window, channels, filters] to [*(window / strides), channels, phases * filters]."""
    rank, (*window, channels, filters) = len(strides), kernel.shape
    counts = [dims.ceil_div(taps, stride) for taps, stride in zip(window, strides, strict=True)]
    missing = [count * stride - taps for count, stride, taps in zip(counts, strides, window, strict=True)]
    kernel = ops.pad(kernel, [(0, after) for after in (*missing, 0, 0)])
    split = [size for pair in zip(counts, strides, strict=True) for size in pair]
    kernel = ops.reshape(kernel, (*split, channels, filters))
    kernel = ops.transpose(kernel, [*range(0, 2 * rank, 2), -2, *range(1, 2 * rank, 2), -1])
    for axis in range(rank):
        kernel = ops.flip(kernel, axis)
    return ops.reshape(kernel, (*counts, channels, -1))


def interleaved(y: Tensor, axes: list[Axis]) -> Tensor:
    """From [batch, *space, phases * filters] to the cropped [batch, *(space * strides), filters]."""
    rank, strides = len(axes), [axis.stride for axis in axes]
    batch, *counts, depth = y.shape
    filters = depth // math.prod(strides)
    y = ops.reshape(y, (batch, *counts, *strides, filters))
    y = ops.transpose(y, [0, *(first + i for i in range(rank) for first in (1, 1 + rank)), -1])
    y = ops.reshape(y, (batch, *(n * stride for n, stride in zip(counts, strides, strict=True)), filters))
    for i, axis in enumerate(axes, 1):
        y = cut(y, i, axis.start % axis.stride, (axis.length - 1) * axis.stride + axis.tail)
    return y
