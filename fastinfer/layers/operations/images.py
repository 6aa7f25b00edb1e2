"""Operations that resize, crop, pad or turn images."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common import interpolation
from fastinfer.layers.common.spatial import pad_space
from fastinfer.layers.operations.arrangement import Arrangement
from fastinfer.layers.operations.blocks import crop
from fastinfer.layers.operations.casts import saturate_cast
from fastinfer.layers.operations.layout import rotate
from fastinfer.layers.operations.operands import release, tensor
from fastinfer.layers.operations.sizes import as_sizes, known_values
from fastinfer.layers.operations.table import operation
from fastinfer.layers.reshaping.resizing import cropped_to_aspect_ratio, padded_to_aspect_ratio
from fastinfer.lowering.call import LayerCall

_NUMBERED_METHODS = {0: "bilinear", 1: "nearest", 2: "bicubic", 3: "area"}  # TensorFlow 1's
_KERNEL_TYPES = {"triangle": "bilinear", "keyscubic": "bicubic"}


def _resized(call: LayerCall, x: Tensor, size: Any, method: str, **sampling: bool) -> Tensor:
    """As in TensorFlow, all methods but "nearest" give float32."""
    if method not in interpolation.METHODS:
        raise call.unsupported(
            f"the method {method!r} is not implemented, only {list(interpolation.METHODS)}"
        )
    if method != "nearest":
        x, call.half = ops.cast(x, "float32"), None
    space, (height, width) = Arrangement.of(call, x), as_sizes(call, size)
    return space.leave(interpolation.resize(space.enter(x), [height, width], method, **sampling))


@operation("resize")
def keras_resize(
    call: LayerCall,
    images: Tensor,
    size: Any,
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    """Since Keras 3.6, its result has the dtype of its input."""
    if fill_mode != "constant":
        raise call.unsupported(f"fill_mode={fill_mode!r} is not implemented")
    space, size, half = Arrangement.of(call, images, data_format), as_sizes(call, size), call.half
    x = space.enter(images)
    if crop_to_aspect_ratio:
        x = cropped_to_aspect_ratio(x, size)
    elif pad_to_aspect_ratio:
        x = padded_to_aspect_ratio(x, size, fill_value)
    y = _resized(call, x, size, interpolation, antialias=antialias)
    if not release(call).resize_keeps_dtype:
        return space.leave(y)
    if y.is_float and not images.is_float:
        y = saturate_cast(call, ops.rint(y), images.dtype)
    call.half = half
    return space.leave(ops.cast(y, images.dtype))


@operation("tf.image.resize")
def resize(
    call: LayerCall,
    x: Tensor,
    size: Any,
    method: str = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
) -> Tensor:
    size = _within(call, x, size) if preserve_aspect_ratio else size
    return _resized(call, x, size, method, antialias=antialias)


@operation("tf.compat.v1.image.resize_images tf.compat.v1.image.resize")
def resize_by_corners(
    call: LayerCall,
    x: Tensor,
    size: Any,
    method: Any = 0,
    align_corners: bool = False,
    preserve_aspect_ratio: bool = False,
) -> Tensor:
    size = _within(call, x, size) if preserve_aspect_ratio else as_sizes(call, size)
    if list(x.shape[-3:-1]) == size and not dims.symbols_in(*size):
        return x
    method = _NUMBERED_METHODS.get(method, method)
    return _resized(call, x, size, method, centred=False, align_corners=align_corners)


def _register_kernel(name: str, method: str) -> None:
    @operation(f"{name} tf.image.{name}")
    def implementation(
        call: LayerCall,
        x: Tensor,
        size: Any,
        align_corners: bool = False,
        *,
        half_pixel_centers: bool = False,
    ) -> Tensor:
        if align_corners and half_pixel_centers:
            raise call.malformed("align_corners and half_pixel_centers exclude each other")
        return _resized(call, x, size, method, centred=half_pixel_centers, align_corners=align_corners)


for _method in _NUMBERED_METHODS.values():
    _register_kernel("resize_nearest_neighbor" if _method == "nearest" else f"resize_{_method}", _method)


@operation("raw_ops.ScaleAndTranslate")
def scale_and_translate(
    call: LayerCall,
    x: Tensor,
    size: Any,
    scale: Tensor,
    translation: Tensor,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Tensor:
    """Only as `tf.image.resize` uses it: the result shows the whole image."""
    sizes, method = as_sizes(call, size), _KERNEL_TYPES.get(kernel_type, kernel_type)
    if known_values(translation) != [0, 0]:
        raise call.unsupported("a translation is not implemented")
    y = _resized(call, x, sizes, method, antialias=antialias, filtered=True)
    whole = tensor([ops.cast(a, "float32") / b for a, b in zip(sizes, x.shape[1:3], strict=True)])
    if (given := known_values(scale)) is not None and given == known_values(whole):
        return y
    return ops.check(
        y, ops.not_equal(scale, whole), "a scale that does not fill the result is not implemented"
    )


def _float_sizes(call: LayerCall, x: Tensor, size: Any) -> tuple[Any, Any]:
    """The image's size and the target, in float32, whose rounding decides the size of the result."""
    sizes = [*x.shape[-3:-1], *as_sizes(call, size)]
    if dims.symbols_in(*sizes):
        raise call.unsupported("keeping the aspect ratio of an image whose size is open is not implemented")
    return np.array(sizes[:2], "float32"), np.array(sizes[2:], "float32")


def _within(call: LayerCall, x: Tensor, size: Any) -> list[int]:
    have, want = _float_sizes(call, x, size)
    return [int(each) for each in np.rint((want / have).min() * have)]


def _letterboxed(call: LayerCall, x: Tensor, size: list[Any], scale: Callable[..., Tensor]) -> Tensor:
    have, want = _float_sizes(call, x, size)
    exact = have / (have / want).max()
    top, left = (max(int(margin), 0) for margin in np.floor((want - exact) / 2))
    y = scale(call, x, [int(each) for each in exact])
    return pad_to_box(call, y, top, left, *size)


@operation("tf.image.resize_with_pad")
def resize_with_pad(
    call: LayerCall,
    x: Tensor,
    target_height: Any,
    target_width: Any,
    method: str = "bilinear",
    antialias: bool = False,
) -> Tensor:
    return _letterboxed(
        call, x, [target_height, target_width], partial(resize, method=method, antialias=antialias)
    )


@operation("tf.compat.v1.image.resize_image_with_pad")
def resize_by_corners_with_pad(
    call: LayerCall,
    x: Tensor,
    target_height: Any,
    target_width: Any,
    method: Any = 0,
    align_corners: bool = False,
) -> Tensor:
    return _letterboxed(
        call,
        x,
        [target_height, target_width],
        partial(resize_by_corners, method=method, align_corners=align_corners),
    )


@operation("tf.image.pad_to_bounding_box")
def pad_to_box(
    call: LayerCall, x: Tensor, offset_height: Any, offset_width: Any, target_height: Any, target_width: Any
) -> Tensor:
    top, left, height, width = as_sizes(call, [offset_height, offset_width, target_height, target_width])
    return pad_images(call, x, top, left, None, None, height, width)


@operation("tf.image.crop_to_bounding_box")
def crop_to_box(
    call: LayerCall, x: Tensor, offset_height: Any, offset_width: Any, target_height: Any, target_width: Any
) -> Tensor:
    top, left, height, width = as_sizes(call, [offset_height, offset_width, target_height, target_width])
    return crop(crop(x, -3, top, height), -2, left, width)


@operation("tf.image.resize_with_crop_or_pad")
def crop_or_pad(call: LayerCall, x: Tensor, target_height: Any, target_width: Any) -> Tensor:
    target = as_sizes(call, [target_height, target_width])
    margins = [dims.maximum((want - have) // 2, 0) for have, want in zip(x.shape[-3:-1], target, strict=True)]
    for axis, want in zip((-3, -2), target, strict=True):
        x = crop(x, axis, dims.maximum((x.shape[axis] - want) // 2, 0), dims.minimum(x.shape[axis], want))
    return pad_to_box(call, x, margins[0], margins[1], target[0], target[1])


@operation("tf.image.central_crop")
def central_crop(call: LayerCall, x: Tensor, central_fraction: float) -> Tensor:
    for axis in (-3, -2):
        length = x.shape[axis]
        if isinstance(length, int):
            margin: Dim = int((length - length * central_fraction) / 2)
        elif central_fraction * 64 % 1 == 0:  # so no rounding takes part
            margin = length * int(64 - central_fraction * 64) // 128
        else:
            raise call.unsupported(
                f"the fraction {central_fraction} of a size that is open is not implemented"
            )
        x = crop(x, axis, margin, length - 2 * margin)
    return x


def _margins(growth: Dim | None, before: Dim | None, after: Dim | None) -> tuple[Any, Any]:
    """Two margins, of which one may be left to follow from their sum."""
    if before is None and growth is not None and after is not None:
        return growth - after, after
    if after is None and growth is not None and before is not None:
        return before, growth - before
    return before, after


@operation("pad_images")
def pad_images(
    call: LayerCall,
    x: Tensor,
    top_padding: int | None = None,
    left_padding: int | None = None,
    bottom_padding: int | None = None,
    right_padding: int | None = None,
    target_height: int | None = None,
    target_width: int | None = None,
    data_format: str | None = None,
) -> Tensor:
    space = Arrangement.of(call, x, data_format)
    x = space.enter(x)
    rows = _margins(target_height and target_height - x.shape[1], top_padding, bottom_padding)
    columns = _margins(target_width and target_width - x.shape[2], left_padding, right_padding)
    return space.leave(pad_space(x, [rows, columns]))


@operation("crop_images")
def crop_images(
    call: LayerCall,
    x: Tensor,
    top_cropping: int | None = None,
    left_cropping: int | None = None,
    bottom_cropping: int | None = None,
    right_cropping: int | None = None,
    target_height: int | None = None,
    target_width: int | None = None,
    data_format: str | None = None,
) -> Tensor:
    space = Arrangement.of(call, x, data_format)
    x = space.enter(x)
    given = ((target_height, top_cropping, bottom_cropping), (target_width, left_cropping, right_cropping))
    for axis, (target, *margins) in enumerate(given, 1):
        before, after = _margins(target and x.shape[axis] - target, *margins)
        x = crop(x, axis, before, target or x.shape[axis] - before - after)
    return space.leave(x)


@operation("tf.image.flip_left_right")
def flip_left_right(call: LayerCall, x: Tensor) -> Tensor:
    return ops.flip(x, -2)


@operation("tf.image.flip_up_down")
def flip_up_down(call: LayerCall, x: Tensor) -> Tensor:
    return ops.flip(x, -3)


@operation("tf.image.transpose")
def transpose_image(call: LayerCall, x: Tensor) -> Tensor:
    return ops.move_axis(x, -3, -2)


@operation("tf.image.rot90")
def rotate_image(call: LayerCall, x: Tensor, k: Any = 1) -> Tensor:
    return rotate(call, x, k, (-3, -2))
