"""Operations on the colours of an image's pixels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.arrangement import Arrangement
from fastinfer.layers.operations.casts import saturate_cast
from fastinfer.layers.operations.operands import result_dtype, tensor
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall

_GREY = (0.2989, 0.587, 0.114)
# Each row is what one channel of the input adds to those of the result.
_MATRICES: dict[str, list[list[float]]] = {
    "rgb_to_yiq": [
        [0.299, 0.59590059, 0.2115],
        [0.587, -0.27455667, -0.52273617],
        [0.114, -0.32134392, 0.31119955],
    ],
    "yiq_to_rgb": [[1, 1, 1], [0.95598634, -0.27201283, -1.10674021], [0.6208248, -0.64720424, 1.70423049]],
    "rgb_to_yuv": [
        [0.299, -0.14714119, 0.61497538],
        [0.587, -0.28886916, -0.51496512],
        [0.114, 0.43601035, -0.10001026],
    ],
    "yuv_to_rgb": [[1, 1, 1], [0, -0.394642334, 2.03206185], [1.13988303, -0.58062185, 0]],
}


def _register(name: str, matrix: list[list[float]]) -> None:
    @operation(f"tf.image.{name}")
    def implementation(call: LayerCall, x: Tensor) -> Tensor:
        return ops.matmul(x, ops.constant(matrix, x.dtype))


for _name, _matrix in _MATRICES.items():
    _register(_name, _matrix)


@operation("tf.image.convert_image_dtype")
def convert_dtype(call: LayerCall, x: Tensor, dtype: str, saturate: bool = False) -> Tensor:
    """Floats run from 0 to 1, and integers from 0 to the largest of their dtype."""
    target = result_dtype(call, dtype, dtype)
    if target.startswith("float"):
        return ops.cast(x, target) if x.is_float else ops.cast(x, target) * (1 / int(np.iinfo(x.dtype).max))

    def cast(y: Tensor) -> Tensor:
        return saturate_cast(call, y, target) if saturate else ops.cast(y, target)

    levels = int(np.iinfo(target).max) + 1
    if x.is_float:
        return cast(x * (levels - 0.5))
    given = int(np.iinfo(x.dtype).max) + 1
    return (
        cast(ops.elementwise("floor_divide", x, given // levels))
        if given > levels
        else cast(x) * (levels // given)
    )


def _in_floats(
    call: LayerCall, x: Tensor, change: Callable[[Tensor], Tensor], saturate: bool = True
) -> Tensor:
    """TensorFlow adjusts an image of integers as one of floats, and converts it back."""
    return (
        change(x)
        if x.is_float
        else convert_dtype(call, change(convert_dtype(call, x, "float32")), x.dtype, saturate)
    )


def _grey(x: Tensor) -> Tensor:
    red, green, blue = (channel * weight for channel, weight in zip(_channels(x), _GREY, strict=True))
    return ops.expand_dims(red + green + blue, -1)


@operation("tf.image.rgb_to_grayscale")
def to_grayscale(call: LayerCall, x: Tensor) -> Tensor:
    return _in_floats(call, x, _grey, saturate=False)


@operation("rgb_to_grayscale")
def keras_to_grayscale(call: LayerCall, images: Tensor, data_format: str | None = None) -> Tensor:
    space = Arrangement.of(call, images, data_format)
    x = space.enter(images)
    if x.shape[-1] == 1:
        return images
    return space.leave(ops.cast(_grey(x if x.is_float else ops.cast(x, "float32")), x.dtype))


@operation("tf.image.grayscale_to_rgb")
def from_grayscale(call: LayerCall, x: Tensor) -> Tensor:
    return ops.broadcast_to(x, (*x.shape[:-1], 3))


def _channels(x: Tensor) -> list[Tensor]:
    x = ops.require(x, x.shape[-1], "==", 3, "the image does not have three channels")
    return [ops.index(x, [..., i]) for i in range(3)]


def _hsv(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    red, green, blue = _channels(x)
    value = ops.maximum(ops.maximum(red, green), blue)
    spread = value - ops.minimum(ops.minimum(red, green), blue)
    sixth = 1 / spread * (1 / 6)
    hue = ops.where(ops.equal(green, value), sixth * (blue - red) + 2 / 6, sixth * (red - green) + 4 / 6)
    hue = ops.where(spread > 0, ops.where(ops.equal(red, value), sixth * (green - blue), hue), 0)
    return ops.where(hue < 0, hue + 1, hue), ops.where(value > 0, spread / value, 0), value


def _pure_colour(hue: Tensor) -> Tensor:
    sector = hue * 6
    return ops.clip(ops.stack([abs(sector - 3) - 1, 2 - abs(sector - 2), 2 - abs(sector - 4)], -1), 0, 1)


def _rgb(hue: Tensor, saturation: Tensor, value: Tensor) -> Tensor:
    saturation, value = ops.expand_dims(saturation, -1), ops.expand_dims(value, -1)
    return (1 - saturation + saturation * _pure_colour(hue)) * value


@operation("rgb_to_hsv tf.image.rgb_to_hsv")
def to_hsv(call: LayerCall, x: Tensor, data_format: str | None = None) -> Tensor:
    axis = -3 if data_format == "channels_first" else -1
    return ops.stack(_hsv(ops.move_axis(x, axis, -1)), axis)


@operation("hsv_to_rgb tf.image.hsv_to_rgb")
def from_hsv(call: LayerCall, x: Tensor, data_format: str | None = None) -> Tensor:
    axis = -3 if data_format == "channels_first" else -1
    return ops.move_axis(_rgb(*_channels(ops.move_axis(x, axis, -1))), -1, axis)


@operation("tf.image.adjust_brightness")
def adjust_brightness(call: LayerCall, x: Tensor, delta: Any) -> Tensor:
    return _in_floats(call, x, lambda y: y + tensor(delta, y.dtype))


@operation("tf.image.adjust_contrast raw_ops.AdjustContrastv2")
def adjust_contrast(call: LayerCall, x: Tensor, contrast_factor: Any) -> Tensor:
    def change(y: Tensor) -> Tensor:
        mean = ops.mean(y, (-3, -2), keepdims=True)
        return (y - mean) * tensor(contrast_factor, y.dtype) + mean

    return _in_floats(call, x, change)


@operation("tf.image.adjust_gamma")
def adjust_gamma(call: LayerCall, x: Tensor, gamma: Any = 1, gain: Any = 1) -> Tensor:
    return _in_floats(call, x, lambda y: tensor(gain, y.dtype) * ops.power(y, tensor(gamma, y.dtype)))


@operation("tf.image.adjust_saturation raw_ops.AdjustSaturation")
def adjust_saturation(call: LayerCall, x: Tensor, saturation_factor: Any) -> Tensor:
    def change(y: Tensor) -> Tensor:
        hue, saturation, value = _hsv(y)
        return _rgb(hue, ops.clip(saturation * tensor(saturation_factor, y.dtype), 0, 1), value)

    return _in_floats(call, x, change, saturate=False)


@operation("tf.image.adjust_hue raw_ops.AdjustHue")
def adjust_hue(call: LayerCall, x: Tensor, delta: Any) -> Tensor:
    def change(y: Tensor) -> Tensor:
        low, high = (ops.reduce(kind, y, [-1], keepdims=True) for kind in ("min", "max"))
        hue = _hsv(y)[0] + tensor(delta, y.dtype)
        return low + (high - low) * _pure_colour(hue - ops.floor(hue))

    return _in_floats(call, x, change, saturate=False)


@operation("tf.image.per_image_standardization")
def standardize_image(call: LayerCall, x: Tensor) -> Tensor:
    x, axes, call.half = ops.cast(x, "float32"), range(-3, 0), None
    centred = x - ops.mean(x, axes, keepdims=True)
    least = 1 / ops.sqrt(ops.cast(dims.size(x.shape[-3:]), "float32"))
    return centred / ops.maximum(ops.sqrt(ops.mean(centred * centred, axes, keepdims=True)), least)
