"""Finds the pairs of a widening convolution and a depthwise one that can run as one kernel."""

from __future__ import annotations

from dataclasses import dataclass

from fastinfer.cpu.target import Target
from fastinfer.cpu.tuned.depthwise import UNROLLED_TAPS
from fastinfer.cpu.tuned.matmul import Tile, choose_tile
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.util import debug

_MAX_RING_BYTES = 64 << 10  # it is on the stack


@dataclass(frozen=True)
class Chain:
    tile: Tile
    padding: tuple[int, int]
    padded_width: int


def find_chains(graph: Graph, target: Target) -> dict[Tensor, tuple[Tensor, Chain]]:
    """For each such depthwise convolution, the convolution before it."""
    users, chains = graph.users(), {}
    for y in () if debug.skips("expand_depthwise") else graph.tensors():
        if not (conv := _image_conv(y)) or conv.groups != y.shape[-1] or conv.dilations != (1, 1):
            continue
        padded, (*window, channels, _) = y.inputs[0], map(dims.fixed, y.inputs[1].shape)
        is_padded = isinstance(padded.op, p.Pad) and padded.op.value == 0
        wide = padded.inputs[0] if is_padded else padded
        if (
            not (first := _image_conv(wide))
            or first.groups > 1
            or len(users[wide]) > 1
            or len(users[padded]) > 1
        ):
            continue
        is_bare = isinstance(wide.op, p.Fused) and wide.op.arity == len(wide.inputs)
        keeps_channels = channels == 1 and (wide.shape[0], wide.shape[-1]) == (y.shape[0], y.shape[-1])
        if (
            not (is_bare and keeps_channels)
            or y.shape[-1] % target.lanes(y.dtype)
            or window[0] < conv.strides[0]
        ):
            continue
        tile = choose_tile(target, y.dtype, wide.shape[2], y.shape[-1], whole_panels=True, widest=3)
        top, left = map(dims.fixed, padded.op.before[1:3]) if isinstance(padded.op, p.Pad) else (0, 0)
        width = dims.fixed(padded.shape[2])
        if window[0] * width * tile.width * 4 <= _MAX_RING_BYTES and window[1] <= UNROLLED_TAPS:
            chains[y] = wide, Chain(tile, (top, left), width)
    return chains


def _image_conv(y: Tensor) -> p.Conv | None:
    """The core of a float32 convolution of images whose size is fixed."""
    if not (isinstance(y.op, p.Fused) and isinstance(y.op.core, p.Conv) and y.rank == 4):
        return None
    is_plain = y.dtype == y.inputs[1].dtype == "float32" and y.inputs[1].is_static
    return y.op.core if is_plain and not dims.symbols_in(*y.shape[1:], *y.inputs[0].shape[1:]) else None
