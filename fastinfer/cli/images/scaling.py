"""Scales pixels as they were scaled in training, which a model's file does not record."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastinfer.api.model import Model
from fastinfer.cli.images.decoding import Frame
from fastinfer.errors import InputError
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.graph.tensor import Tensor

Scale = Callable[[Array], Array]

# The last three are the modes of Keras's `preprocess_input`, with ImageNet's statistics.
SCALES: dict[str, Scale] = {
    "0-255": lambda x: x,
    "0-1": lambda x: x / 255,
    "tf": lambda x: x / 127.5 - 1,
    "caffe": lambda x: x[..., ::-1] - np.array([103.939, 116.779, 123.68], "float32"),
    "torch": lambda x: (
        (x / 255 - np.array([0.485, 0.456, 0.406], "f")) / np.array([0.229, 0.224, 0.225], "f")
    ),
}

_PROBE_SIZE = (224, 224)  # for a model that leaves it open
_SCALED = 32  # the largest value that a rescaled or normalised pixel has
_CENTRED = -50, 200  # pixels less their mean reach below the first, and stay below the second


def choose(name: str | None, model: Model, frame: Frame) -> Scale:
    is_whole = "int" in model.inputs[0].dtype
    if name is None and not (is_whole or _scales_itself(model, frame)):
        raise InputError(
            "the model does not begin by scaling pixels of 0 to 255, and its file does not say what it was "
            "trained on. Pass --scale: 0-255; 0-1; tf, for -1 to 1 (MobileNet, Inception, Xception, "
            "Teachable Machine); caffe (VGG, ResNet); or torch (DenseNet)"
        )
    if is_whole and name not in (None, "0-255"):
        raise InputError(f"the model takes {model.inputs[0].dtype}, which cannot hold --scale {name}")
    if name in ("caffe", "torch") and frame.channels != 3:
        raise InputError(f"--scale {name} is for three channels, and the model takes {frame.channels}")
    return SCALES[name or "0-255"]


def _scales_itself(model: Model, frame: Frame) -> bool:
    """Whether pixels of 0 to 255 are small or centred by the time they meet the first learned product.

    So it counts arithmetic in any spelling, but no Normalization that expects scaled pixels itself.
    """
    pipeline, (height, width) = model._built, frame.size or _PROBE_SIZE
    graph, ramp = pipeline.lowered.graph, np.linspace(0, 255, height * width, dtype="float32")
    x = frame.row(ramp.reshape(height, width, 1).repeat(frame.channels, 2))[None]
    x = x.repeat(model.inputs[0].shape[0] or 1, 0)
    sizes = zip(graph.inputs[0].shape, x.shape, strict=True)
    symbols = {name: size for dim, size in sizes for name in dims.symbols_in(dim)}
    oracle = Oracle(pipeline.weights_for(pipeline.lowered), [x], symbols=symbols)
    return all(
        abs(y).max() <= _SCALED or (y.min() < _CENTRED[0] and y.max() < _CENTRED[1])
        for y in oracle.values(_prepared_images(graph))
    )


def _prepared_images(graph: Graph) -> list[Tensor]:
    """What the first products with weights read of the image. Without any, the outputs."""
    images, learned, later = {graph.inputs[0]}, set[Tensor](), set[Tensor]()  # later: after such a product
    found: list[Tensor] = []
    for tensor in graph.tensors():
        operands = set(tensor.inputs)
        if isinstance(tensor.op, p.Weight) or (tensor.is_static and operands & learned):
            learned.add(tensor)
        elif (isinstance(tensor.op, p.MatMul | p.Conv) and operands & learned) or tensor.loop:
            found += operands & images
            later.add(tensor)
        elif operands & later or isinstance(tensor.op, p.UserKernel | p.State):
            later.add(tensor)
        elif operands & images:
            images.add(tensor)
    return found or [y for y in graph.outputs if y in images] or [graph.inputs[0]]
