"""Convolutions and pooling, called as functions."""

from __future__ import annotations

import math
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.convolution.conv_transpose import Axis, interleaved, keras_tail, phases
from fastinfer.layers.operations.arrangement import Arrangement
from fastinfer.layers.operations.operands import promoted
from fastinfer.layers.operations.sizes import as_integers, as_sizes
from fastinfer.layers.operations.table import operation
from fastinfer.layers.pooling import Kind, pool_adaptively
from fastinfer.lowering.call import LayerCall, axis_list

_SYNONYMS = {
    "filter": "kernel",
    "filters": "kernel",
    "stride": "strides",
    "dilation_rate": "dilations",
    "rate": "dilations",
    "rates": "dilations",
}


@operation("conv conv1d conv2d conv3d convolution", **_SYNONYMS)
def convolution(
    call: LayerCall,
    x: Any,
    kernel: Any,
    strides: Any = 1,
    padding: Any = "valid",
    data_format: str | None = None,
    dilations: Any = 1,
    explicit_paddings: Any = None,
) -> Tensor:
    """A kernel with fewer channels than the input makes groups."""
    x, kernel = promoted(call, x, kernel)
    space = Arrangement.of(call, x, data_format, kernel.rank - 2)
    x, padding = space.padded(space.enter(x), padding, explicit_paddings)
    groups = x.shape[-1] // kernel.shape[-2]
    steps = space.sizes(strides, "strides"), space.sizes(dilations, "dilations")
    return space.leave(ops.conv(x, kernel, *steps, padding, groups if isinstance(groups, int) else 1))


@operation("atrous_conv2d", filters="kernel")
def dilated_convolution(call: LayerCall, x: Any, kernel: Any, rate: int, padding: str) -> Tensor:
    return convolution(call, x, kernel, 1, padding, dilations=rate)


@operation("depthwise_conv depthwise_conv2d depthwise_conv2d_native", **_SYNONYMS)
def depthwise_convolution(
    call: LayerCall,
    x: Any,
    kernel: Any,
    strides: Any = 1,
    padding: Any = "valid",
    data_format: str | None = None,
    dilations: Any = 1,
    explicit_paddings: Any = None,
) -> Tensor:
    x, kernel = promoted(call, x, kernel)
    space = Arrangement.of(call, x, data_format, kernel.rank - 2)
    steps = space.sizes(strides, "strides"), space.sizes(dilations, "dilations")
    if not call.writer.has_keras_ops and min(map(max, steps)) > 1:
        raise call.unsupported("TensorFlow does not define it with both a stride and a dilation")
    x, padding = space.padded(space.enter(x), padding, explicit_paddings)
    *window, channels, _ = as_integers(call, kernel.shape)
    return space.leave(ops.conv(x, ops.reshape(kernel, (*window, 1, -1)), *steps, padding, channels))


@operation(
    "separable_conv separable_conv2d",
    **_SYNONYMS,
    depthwise_filter="depthwise_kernel",
    pointwise_filter="pointwise_kernel",
)
def separable_convolution(
    call: LayerCall,
    x: Any,
    depthwise_kernel: Any,
    pointwise_kernel: Any,
    strides: Any = 1,
    padding: Any = "valid",
    data_format: str | None = None,
    dilations: Any = 1,
) -> Tensor:
    y = depthwise_convolution(call, x, depthwise_kernel, strides, padding, data_format, dilations)
    return convolution(call, y, pointwise_kernel, data_format=data_format)


@operation("conv_transpose", **_SYNONYMS)
def keras_transposed_convolution(
    call: LayerCall,
    x: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    output_padding: Any = None,
    data_format: str | None = None,
    dilations: Any = 1,
) -> Tensor:
    x, kernel = promoted(call, x, kernel)
    space = Arrangement.of(call, x, data_format, kernel.rank - 2)
    extras = output_padding if isinstance(output_padding, list | tuple) else [output_padding] * space.rank
    settings = (
        kernel.shape[:-2],
        space.sizes(strides, "strides"),
        space.sizes(dilations, "dilations"),
        extras,
    )
    lengths = [
        (length - 1) * stride
        + keras_tail((taps - 1) * dilation + 1, stride, padding.lower() == "same", extra)
        for length, taps, stride, dilation, extra in zip(space.enter(x).shape[1:-1], *settings, strict=True)
    ]
    shape = [1, 1, *lengths] if space.channels_first else [1, *lengths, 1]
    return transposed_convolution(call, x, kernel, shape, strides, padding, data_format, dilations)


@operation("tf.conv_transpose conv1d_transpose conv2d_transpose conv3d_transpose", **_SYNONYMS)
def transposed_convolution(
    call: LayerCall,
    x: Any,
    kernel: Any,
    output_shape: Any,
    strides: Any,
    padding: Any = "SAME",
    data_format: str | None = None,
    dilations: Any = 1,
    explicit_paddings: Any = None,
) -> Tensor:
    """`kernel` is [*window, filters, channels]."""
    x, kernel = promoted(call, x, kernel)
    space = Arrangement.of(call, x, data_format, kernel.rank - 2)
    x, widths = space.enter(x), space.widths(padding, explicit_paddings)
    strides, dilations = space.sizes(strides, "strides"), space.sizes(dilations, "dilations")
    lengths = as_sizes(call, output_shape)
    lengths = lengths if len(lengths) == space.rank else space.spatial(lengths)
    axes = []
    for i, (stride, dilation) in enumerate(zip(strides, dilations, strict=True)):
        if stride > 1 and dilation > 1:
            raise call.unsupported("it has both a stride and a dilation")
        span = (as_integers(call, kernel.shape[i]) - 1) * dilation + 1
        tail = lengths[i] - (x.shape[i + 1] - 1) * stride
        if not isinstance(tail, int) or tail < 1:
            raise call.unsupported("the size of its result does not follow from that of its input")
        start = widths[i][0] if widths else max(span - tail, 0) // 2 if padding.lower() == "same" else 0
        axes.append(Axis(x.shape[i + 1], stride, span, as_integers(call, start), tail))
    return space.leave(interleaved(phases(x, ops.move_axis(kernel, -1, -2), axes, dilations), axes))


@operation("atrous_conv2d_transpose", filters="kernel")
def dilated_transposed_convolution(
    call: LayerCall, x: Any, kernel: Any, output_shape: Any, rate: int, padding: str
) -> Tensor:
    return transposed_convolution(call, x, kernel, output_shape, 1, padding, dilations=rate)


@operation("conv2d_backprop_input raw_ops.Conv3DBackpropInputV2", **_SYNONYMS)
def convolution_gradient(
    call: LayerCall, input_sizes: Any, kernel: Any, out_backprop: Any, *given: Any, **settings: Any
) -> Tensor:
    return transposed_convolution(call, out_backprop, kernel, input_sizes, *given, **settings)


def _pool(
    call: LayerCall, kind: Kind, x: Tensor, window: Any, strides: Any, padding: Any, data_format: str | None
) -> Tensor:
    space = Arrangement.of(call, x, data_format, x.rank - 2)
    window, strides = (axis_list(as_integers(call, each)) for each in (window, strides or window))
    if len(window) == x.rank and window[-1] > 1 and not space.channels_first:  # it pools the channels too
        return ops.squeeze(
            _pool(call, kind, ops.expand_dims(x, -1), window[1:], strides[1:], padding, None), -1
        )
    pixels = space.enter(x if x.is_float or kind == "mean" else ops.cast(x, "float64"))
    if kind == "mean" and not isinstance(padding, str):
        raise call.unsupported("an average over padding that is given in numbers is not implemented")
    pixels, padding = space.padded(pixels, padding, None, -math.inf)
    y = ops.pool(kind, pixels, space.sizes(window, "the window"), space.sizes(strides, "strides"), padding)
    return space.leave(ops.cast(y, x.dtype))


@operation("max_pool max_pool1d max_pool2d max_pool3d max_pool_v2", ksize="pool_size")
def max_pool(
    call: LayerCall,
    x: Tensor,
    pool_size: Any,
    strides: Any = None,
    padding: Any = "valid",
    data_format: str | None = None,
    explicit_paddings: Any = None,
) -> Tensor:
    if padding == "EXPLICIT":
        padding = list(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True))
    return _pool(call, "max", x, pool_size, as_integers(call, strides), padding, data_format)


@operation("average_pool avg_pool avg_pool1d avg_pool2d avg_pool3d", ksize="pool_size")
def average_pool(
    call: LayerCall,
    x: Tensor,
    pool_size: Any,
    strides: Any = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    return _pool(call, "mean", x, pool_size, as_integers(call, strides), padding, data_format)


@operation("pool", dilation_rate="dilations")
def pool(
    call: LayerCall,
    x: Tensor,
    window_shape: Any,
    pooling_type: str,
    strides: Any = 1,
    padding: str = "VALID",
    data_format: str | None = None,
    dilations: Any = 1,
) -> Tensor:
    if pooling_type not in ("MAX", "AVG") or set(axis_list(dilations)) != {1}:
        raise call.unsupported(f"{pooling_type} pooling with dilations={dilations} is not implemented")
    kind: Kind = "max" if pooling_type == "MAX" else "mean"
    return _pool(call, kind, x, window_shape, as_integers(call, strides), padding, data_format)


def _register_adaptive(name: str, kind: Kind) -> None:
    @operation(name)
    def implementation(
        call: LayerCall, x: Tensor, output_size: Any, data_format: str | None = None
    ) -> Tensor:
        space = Arrangement.of(call, x, data_format, x.rank - 2)
        return space.leave(pool_adaptively(kind, space.enter(x), space.sizes(output_size, "output_size")))


_register_adaptive("adaptive_max_pool", "max")
_register_adaptive("adaptive_average_pool", "mean")


@operation("dilation2d", **_SYNONYMS)
def dilation(
    call: LayerCall,
    x: Any,
    kernel: Any,
    strides: Any,
    padding: str,
    data_format: str | None = None,
    dilations: Any = 1,
) -> Tensor:
    """Morphological dilation: the largest sum of a pixel and the kernel's element over it."""
    x, kernel = promoted(call, x, kernel)
    space = Arrangement.of(call, x, data_format)
    if not x.is_float:
        raise call.unsupported(f"it is not implemented for {x.dtype}")
    window = [dims.fixed(size) for size in kernel.shape[:2]]
    steps = space.sizes(strides, "strides"), space.sizes(dilations, "dilations")
    patches = ops.patches(space.enter(x), window, *steps, padding.lower(), -math.inf)
    return space.leave(ops.reduce("max", patches + kernel, [3, 4]))


@operation("erosion2d", **_SYNONYMS)
def erosion(call: LayerCall, x: Any, kernel: Any, *given: Any, **settings: Any) -> Tensor:
    x, kernel = promoted(call, x, kernel)
    return -dilation(call, -x, ops.flip(ops.flip(kernel, 0), 1), *given, **settings)
