"""Plain, grouped, depthwise and separable convolutions."""

from __future__ import annotations

from collections.abc import Callable

from fastinfer.formats import OtherLayout
from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation.names import activation, is_elementwise
from fastinfer.layers.common.spatial import Space, in_ranks, pad_space
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer

# Keras 2 derives its other convolutions from the plain one, so they wrote these without using them.
INHERITED = ("groups", "rank")


@layer(*in_ranks("Conv{}"), ignores=("lora_alpha", "lora_rank", "rank"))
def convolution(call: LayerCall, x: Tensor) -> Tensor:
    space = Space.of(call)
    batch = x.shape[: -space.rank - 1]  # any number of axes
    x = space.enter(ops.reshape(call.floats(x), (dims.size(batch), *x.shape[len(batch) :])))
    groups = call.setting("groups", 1)
    kernel = read_kernel(space, "kernel", x.shape[-1] // groups, call.setting("filters"))
    y = _convolve(space, x, flipped_for_theano(space, kernel), groups)
    return finish(call, _biased(call, y), lambda y: space.leave(ops.reshape(y, batch + y.shape[1:])))


@layer(*in_ranks("DepthwiseConv{}", "12"), ignores=INHERITED)
def depthwise_convolution(call: LayerCall, x: Tensor) -> Tensor:
    space = Space.of(call)
    y = _depthwise(space, x)
    return finish(call, _biased(call, y), space.leave)


@layer(*in_ranks("SeparableConv{}", "12"), ignores=INHERITED)
def separable_convolution(call: LayerCall, x: Tensor) -> Tensor:
    space = Space.of(call)
    is_even = any(taps % 2 == 0 for taps in space.sizes("kernel_size"))
    if is_even and space.is_theano and call.setting("padding") == "same":
        raise call.unsupported("on Theano, an even window made its output larger than Keras declared")
    y, ones = _depthwise(space, x), [1] * space.rank
    kernel = read_kernel(space, "pointwise_kernel", y.shape[-1], call.setting("filters"), ones)
    y = ops.conv(y, kernel, ones, ones)
    return finish(call, _biased(call, y), space.leave)


def read_kernel(space: Space, name: str, rows: Dim, columns: Dim, window: list[int] | None = None) -> Tensor:
    """A weight as [*window, rows, columns], however the file lays it out."""
    call, window = space.call, window or space.sizes("kernel_size")
    if not call.writer.has_keras_1_layouts:
        return call.weight(name, (*window, rows, columns))
    if space.rank == 1:  # Keras 1 ran these as images of width 1
        kernel = call.weight(name, (*window, 1, rows, columns))
        _accept_filters_first(call, window[0], rows, columns)
        return ops.squeeze(kernel, 1)
    if space.channels_first:
        return ops.transpose(call.weight(name, (columns, rows, *window)), [*range(2, space.rank + 2), 1, 0])
    return call.weight(name, (*window, rows, columns))


def flipped_for_theano(space: Space, kernel: Tensor) -> Tensor:
    """Theano convolves, where every other backend correlates."""
    for axis in range(space.rank) if space.is_theano else ():
        kernel = ops.flip(kernel, axis)
    return kernel


def finish(call: LayerCall, y: Tensor, arrange: Callable[[Tensor], Tensor]) -> Tensor:
    """Activate `y` and `arrange` it. Activating first, where the order is free, lets one kernel do it all."""
    if is_elementwise(call):
        return arrange(activation(call)(y))
    return activation(call)(arrange(y))


def _biased(call: LayerCall, y: Tensor) -> Tensor:
    return y + call.weight("bias", y.shape[-1:]) if call.setting("use_bias", True) else y


def _depthwise(space: Space, x: Tensor) -> Tensor:
    """On Theano too these kernels are used as they are stored: Keras undid the flip."""
    x = space.enter(space.call.floats(x))
    kernel = read_kernel(space, "depthwise_kernel", x.shape[-1], space.call.setting("depth_multiplier", 1))
    channels = kernel.shape[-2]
    assert isinstance(channels, int)
    return _convolve(space, x, ops.reshape(kernel, (*kernel.shape[:-2], 1, -1)), groups=channels)


def _convolve(space: Space, x: Tensor, kernel: Tensor, groups: int) -> Tensor:
    strides, dilations = space.sizes("strides", 1), space.sizes("dilation_rate", 1)
    padding = space.call.choice("padding", ("valid", "same", "causal", "full"), "valid")
    spans = [(taps - 1) * step + 1 for taps, step in zip(kernel.shape[:-2], dilations, strict=True)]
    if padding == "full":
        x, padding = pad_space(x, [(span - 1, span - 1) for span in spans]), "valid"
    elif padding == "same" and space.is_theano:  # it centres the first window, whatever the stride
        x, padding = pad_space(x, [(span // 2, (span - 1) // 2) for span in spans]), "valid"
    return ops.conv(x, kernel, strides, dilations, padding, groups)


def _accept_filters_first(call: LayerCall, taps: int, channels: Dim, filters: Dim) -> None:
    """The layout of one-dimensional kernels in Keras 1.0."""
    assert isinstance(channels, int) and isinstance(filters, int)
    shapes = [(filters, channels, taps, 1), *([(filters,)] if call.setting("use_bias", True) else [])]
    call.accept(OtherLayout(shapes, lambda arrays: [arrays[0].transpose(2, 3, 1, 0), *arrays[1:]]))
