"""What the layers over sequences, images and volumes share: their axes, and the ways in which they pad."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.call import LayerCall


def in_ranks(template: str, ranks: str = "123") -> list[str]:
    """The class names of one layer in each number of dimensions."""
    return [template.format(f"{rank}D") for rank in ranks]


@dataclass(frozen=True)
class Space:
    """The spatial axes of one layer. The graph's windows always slide over [batch, *space, channels]."""

    call: LayerCall
    rank: int
    channels_first: bool

    @staticmethod
    def of(call: LayerCall, rank: int | None = None) -> Space:
        """Unless it is given, the rank is the digit in the layer's class name."""
        rank = rank or next(int(letter) for letter in call.layer.class_name if letter.isdigit())
        data_format = call.choice("data_format", ("channels_last", "channels_first", None), None)
        if data_format is None and rank > 1 and call.writer.standalone:
            data_format = _usual_data_format(call)
        return Space(call, rank, data_format == "channels_first")

    def axes(self, x: Tensor) -> range:
        """The spatial axes of `x`, which is laid out as Keras has it."""
        if x.rank != self.rank + 2:
            raise self.call.unsupported(f"its input has {x.rank} axes, and it takes {self.rank + 2}")
        first = 2 if self.channels_first else 1
        return range(first, first + self.rank)

    def enter(self, x: Tensor) -> Tensor:
        """From Keras's layout to the graph's."""
        return ops.transpose(x, [0, *self.axes(x), 1 if self.channels_first else -1])

    def leave(self, y: Tensor) -> Tensor:
        return ops.move_axis(y, -1, -self.rank - 1) if self.channels_first else y

    def sizes(self, key: str, default: Any = None) -> list[int]:
        """A setting with a positive integer for each spatial axis."""
        value = self.call.setting(key, None) or default
        sizes = list(value) if isinstance(value, list | tuple) else [value] * self.rank
        if len(sizes) != self.rank or not all(isinstance(size, int) and size >= 1 for size in sizes):
            raise self.call.malformed(f"{key}={value!r} is not {self.rank} positive integers")
        return sizes

    @property
    def is_theano(self) -> bool:
        writer = self.call.writer
        if writer.backend is None and writer.has_keras_1_layouts:
            return self.channels_first  # this was Theano's own order, and slow with TensorFlow
        return writer.backend == "theano"


def _usual_data_format(call: LayerCall) -> str | None:
    """Early paddings, croppings and upsamplings took it from a global setting that the file omits."""
    layers = call.walker.saved.network.walk()
    formats = (each.config.get("data_format") for each in layers if each.class_name.endswith(("2D", "3D")))
    return next(filter(None, formats), None)


def pad_space(x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: float = 0) -> Tensor:
    return ops.pad(x, [(0, 0), *widths, (0, 0)], value)


def cut(x: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    """A slice that is known to lie inside `x`. Unlike Python's, its size stays a simple expression."""
    moves = [(i, 1, count if i == axis else size) for i, size in enumerate(x.shape)]
    return view(x, [start if i == axis else 0 for i in range(x.rank)], moves)
