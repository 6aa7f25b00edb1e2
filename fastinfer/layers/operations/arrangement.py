"""Where an operation on images finds their spatial axes, and how it reads settings for each of those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.spatial import pad_space
from fastinfer.layers.operations.sizes import as_integers, as_sizes
from fastinfer.lowering.call import LayerCall, axis_list

_CHANNELS_LAST = ("channels_last", "nwc", "nhwc", "ndhwc")
_CHANNELS_FIRST = ("channels_first", "ncw", "nchw", "ncdhw")


@dataclass(frozen=True)
class Arrangement:
    """What `Space` is to a layer. An operation may have any number of batch axes, or none."""

    call: LayerCall
    rank: int
    channels_first: bool
    batch: Shape

    @staticmethod
    def of(call: LayerCall, x: Tensor, data_format: str | None = None, rank: int = 2) -> Arrangement:
        name = (data_format or "channels_last").lower()
        if name not in (*_CHANNELS_LAST, *_CHANNELS_FIRST):
            raise call.unsupported(f"data_format={data_format!r} is not implemented")
        if not 1 <= rank < x.rank:
            raise call.unsupported(
                f"its input has {x.rank} axes, too few for {rank} spatial ones and channels"
            )
        return Arrangement(call, rank, name in _CHANNELS_FIRST, x.shape[: -rank - 1])

    def enter(self, x: Tensor) -> Tensor:
        """To [batch, *space, channels]."""
        x = ops.reshape(x, (dims.size(self.batch), *x.shape[len(self.batch) :]))
        return ops.move_axis(x, 1, -1) if self.channels_first else x

    def leave(self, y: Tensor) -> Tensor:
        y = ops.move_axis(y, -1, 1) if self.channels_first else y
        return ops.reshape(y, (*self.batch, *y.shape[1:]))

    def spatial(self, items: list[Any]) -> list[Any]:
        """From a list for all axes, the items of the spatial ones."""
        return items[2:] if self.channels_first else items[1:-1]

    def sizes(self, value: Any, what: str) -> list[int]:
        """A positive integer for each spatial axis. TensorFlow may add a 1 for the batch and the channels."""
        sizes = axis_list(as_integers(self.call, value)) or [1]
        if len(sizes) > self.rank + 1 and sizes[0] == sizes[1 if self.channels_first else -1] == 1:
            sizes = self.spatial(sizes)
        sizes = sizes * self.rank if len(sizes) == 1 else sizes
        if len(sizes) != self.rank or min(sizes) < 1:
            raise self.call.unsupported(f"{what}={value!r} is not a positive size for each spatial axis")
        return sizes

    def widths(self, padding: Any, explicit_paddings: Any = None) -> list[tuple[Dim, Dim]] | None:
        """The padding before and after each spatial axis, if it is given in numbers."""
        if isinstance(padding, str):
            if padding.lower() in ("valid", "same"):
                return None
            if padding != "EXPLICIT":
                raise self.call.unsupported(f"padding={padding!r} is not implemented")
            padding = list(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True))
        return [(before, after) for before, after in self.spatial(as_sizes(self.call, padding))]

    def padded(self, x: Tensor, padding: Any, explicit_paddings: Any, fill: float = 0) -> tuple[Tensor, str]:
        """`x` with any padding that is given in numbers, and the name of that which is still to add."""
        widths = self.widths(padding, explicit_paddings)
        return (x, padding.lower()) if widths is None else (pad_space(x, widths, fill), "valid")
