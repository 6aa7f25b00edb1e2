"""Layers that change the size of an image by repeating, interpolating or cropping."""

from __future__ import annotations

from collections.abc import Sequence

from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.interpolation import METHODS, resize
from fastinfer.layers.common.spatial import Space, cut, in_ranks, pad_space
from fastinfer.layers.preprocessing.augmentation import plain_images, refuse_training
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer


@layer(*in_ranks("UpSampling{}"), note="only `nearest` for integers, and for files from Theano")
def upsampling(call: LayerCall, x: Tensor) -> Tensor:
    space = Space.of(call)
    x, factors = space.enter(x), space.sizes("size")
    sizes = [length * factor for length, factor in zip(x.shape[1:-1], factors, strict=True)]
    only_repeats = space.is_theano or not x.is_float
    method = call.choice("interpolation", ("nearest",) if only_repeats else METHODS, "nearest")
    if method != "nearest":
        # Multi-backend Keras kept TensorFlow 1's way of resizing to the end.
        y = resize(x, sizes, method, centred=not (call.writer.standalone and method == "bilinear"))
        return space.leave(y if call.writer.upsampling_keeps_dtype else ops.cast(y, "float32"))
    batch, *lengths, channels = x.shape
    x = ops.reshape(x, (batch, *(size for length in lengths for size in (length, 1)), channels))
    repeated = [size for pair in zip(lengths, factors, strict=True) for size in pair]
    y = ops.broadcast_to(x, (batch, *repeated, channels))
    return space.leave(ops.reshape(y, (batch, *sizes, channels)))


@layer("Resizing", ignores=("bounding_box_format",))
def resizing(call: LayerCall, x: Tensor) -> Tensor:
    space, x, target = _image_and_target(call, x)
    call.choice("fill_mode", ("constant",), "constant")
    fill = call.number("fill_value", 0)
    if call.setting("crop_to_aspect_ratio", False):
        x = cropped_to_aspect_ratio(x, target)
    if call.setting("pad_to_aspect_ratio", False):
        x = padded_to_aspect_ratio(x, target, fill)
    method = call.choice("interpolation", METHODS, "bilinear")
    return space.leave(resize(x, target, method, call.setting("antialias", False)))


def cropped_to_aspect_ratio(x: Tensor, target: Sequence[int]) -> Tensor:
    return _middle(x, _inner_box(x, target))


def padded_to_aspect_ratio(x: Tensor, target: Sequence[int], fill: float) -> Tensor:
    margins = [dims.maximum(want - have, 0) // 2 for have, want in _at_aspect_ratio(x.shape[1:3], target)]
    return pad_space(x, [(margin, margin) for margin in margins], fill)


@layer("CenterCrop", ignores=("bounding_box_format",))
def center_crop(call: LayerCall, x: Tensor) -> Tensor:
    """An image that is too small is cropped to the aspect ratio, and enlarged."""
    space, x, target = _image_and_target(call, x)
    slack = dims.minimum(x.shape[1] - target[0], x.shape[2] - target[1])
    fits = dims.minimum(dims.maximum(slack + 1, 0), 1)  # 1 or 0, and with open sizes known only at run time
    box = [fits * a + (1 - fits) * b for a, b in zip(target, _inner_box(x, target), strict=True)]
    return space.leave(resize(_middle(x, box), target, "bilinear"))


@layer(
    "RandomCrop",
    ignores=("bounding_box_format", "rng_type", "seed"),
    note="resizes, crops or does nothing, as the Keras that saved it; not with `training=True`",
)
def random_crop(call: LayerCall, x: Tensor) -> Tensor:
    refuse_training(call)
    space, x, target = _image_and_target(call, x)
    if call.writer.random_crop_resizes_first:
        cover = [dims.maximum(*pair) for pair in _at_aspect_ratio(target, x.shape[1:3])]
        x = _middle(resize(x, cover, "bilinear"), target)
    elif not call.writer.random_crop_ignores_aspect_ratio:
        x = resize(cropped_to_aspect_ratio(x, target), target, "bilinear")
    elif (
        not call.writer.random_crop_does_nothing
    ):  # a box of the target's size, from the corner of the box that it used to resize
        for axis, (size, inner) in enumerate(zip(target, _inner_box(x, target), strict=True), 1):
            start = (x.shape[axis] - inner) // 2
            x = cut(x, axis, start, dims.minimum(size, x.shape[axis] - start))
        x = resize(x, target, "bilinear")
    return space.leave(x)


def _image_and_target(call: LayerCall, x: Tensor) -> tuple[Space, Tensor, list[int]]:
    space, target = Space.of(call, 2), [call.setting("height"), call.setting("width")]
    if not all(isinstance(size, int) and size >= 1 for size in target):
        raise call.malformed(f"{target} is not the size of an image")
    return space, space.enter(plain_images(call, x)), target


def _at_aspect_ratio(have: Sequence[Dim], like: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """For the height and the width: what it is, and what would give the ratio `like` with the other kept."""
    return [(have[i], have[1 - i] * like[i] // like[1 - i]) for i in (0, 1)]


def _inner_box(x: Tensor, target: Sequence[int]) -> list[Dim]:
    """The size of the largest box in the image that has the target's aspect ratio."""
    return [dims.maximum(dims.minimum(*pair), 1) for pair in _at_aspect_ratio(x.shape[1:3], target)]


def _middle(x: Tensor, box: Sequence[Dim]) -> Tensor:
    for axis, size in enumerate(box, 1):
        x = cut(x, axis, (x.shape[axis] - size) // 2, size)
    return x
