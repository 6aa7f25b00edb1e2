"""Image layers that act only in training, and those that adjust each image by its own statistics."""

from __future__ import annotations

from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer, refuse

_RANDOM = (
    "Brightness", "ColorDegeneration", "ColorJitter", "Contrast", "ElasticTransform", "Erasing", "Flip",
    "GaussianBlur", "Grayscale", "Height", "Hue", "Invert", "Perspective", "Posterization", "Rotation",
    "Saturation", "Sharpness", "Shear", "Translation", "Width", "Zoom",
)  # fmt: skip
_OTHERS = ("AugMix", "CutMix", "Equalization", "MaxNumBoundingBoxes", "MixUp", "Mosaic", "RandAugment")
_NOTE = "only on a plain image tensor, and not with `training=True`"


@layer(*(f"Random{name}" for name in _RANDOM), *_OTHERS, note=_NOTE)
def augmentation(call: LayerCall, x: Tensor) -> Tensor:
    refuse_training(call)
    call.keys_read.update(call.layer.config)  # every setting describes what happens in training
    return plain_images(call, x)


@layer("Solarization", note=f"{_NOTE}; not from Keras 3.6 or 3.7")
def solarization(call: LayerCall, x: Tensor) -> Tensor:
    if call.writer.solarization_acts_in_predict:
        raise call.unsupported("before Keras 3.8 it altered images at random in `predict` too")
    return augmentation(call, x)


@layer("AutoContrast", ignores=("bounding_box_format", "data_format"))
def auto_contrast(call: LayerCall, x: Tensor) -> Tensor:
    """Keras takes the extremes over axes 1 and 2 in either data format."""
    x, (black, white) = plain_images(call, x), call.setting("value_range", (0, 255))
    low, high = ops.reduce("min", x, (1, 2), keepdims=True), ops.reduce("max", x, (1, 2), keepdims=True)
    return ops.where(low < high, (x - low) * ((white - black) / (high - low)) + black, x)


refuse(
    "ContrastLimitedAdaptiveHistogramEqualization",
    because="it needs histograms of the input, which no primitive computes",
)


def refuse_training(call: LayerCall) -> None:
    if call.training:
        raise call.unsupported("with training=True it alters images at random, which is not implemented")


def plain_images(call: LayerCall, x: Any) -> Tensor:
    """The images in the layer's float dtype, which is what these layers make of integers in `predict`."""
    if not isinstance(x, Tensor):
        raise call.unsupported("it is given labels, boxes or masks along with the images")
    call.require_floats()
    return call.floats(x)
