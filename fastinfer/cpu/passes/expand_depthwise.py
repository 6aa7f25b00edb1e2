"""Makes one kernel of a convolution that widens the channels and the depthwise one after it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.passes.pack import Packer, with_core
from fastinfer.cpu.primitives import UNROLLED_TAPS, ExpandDepthwise
from fastinfer.cpu.target import Target
from fastinfer.cpu.tiling import Tile, choose_tile
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph, layers_of
from fastinfer.graph.tensor import Tensor
from fastinfer.passes import Guards

_MAX_RING_BYTES = 64 << 10  # it is on the stack
_SAVING = 32  # for each element of the wide image that stays in the cache, in multiply-adds
_NARROWEST = 4  # pixels. The product goes a line at a time, and a shorter one is too low a tile


def expand_depthwise(graph: Graph, guards: Guards, cpu: CpuOptions) -> Graph:
    users, target, packer = graph.users(), cpu.target, Packer(guards, cpu.target)

    def rule(y: Tensor, original: Tensor) -> Tensor | None:
        if not (conv := _image_conv(y)) or conv.groups != y.shape[-1] or conv.dilations != (1, 1):
            return None
        if any(len(users[x]) > 1 for x in (original.inputs[0], _unpadded(original.inputs[0]))):
            return None
        assert isinstance(y.op, p.Fused)
        padded, kernel, *bias = y.inputs[: y.op.arity]
        wide, (*window, channels) = _unpadded(padded), map(dims.fixed, kernel.shape[:-1])
        if not (first := _image_conv(wide)) or first.groups > 1 or window[0] < conv.strides[0]:
            return None
        assert isinstance(wide.op, p.Fused)
        keeps_channels = channels == 1 and (wide.shape[0], wide.shape[-1]) == (y.shape[0], y.shape[-1])
        if wide.op.arity < len(wide.inputs) or not keeps_channels or y.shape[-1] % target.lanes(y.dtype):
            return None
        if dims.fixed(wide.shape[2]) < _NARROWEST:
            return None
        tile = choose_tile(target, y.dtype, wide.shape[2], y.shape[-1], whole_panels=True, widest=3)
        if _loss_of_tile(target, tile, wide) > _SAVING:
            return None
        top, left = map(dims.fixed, padded.op.before[1:3]) if isinstance(padded.op, p.Pad) else (0, 0)
        width = dims.fixed(padded.shape[2])
        if (
            window[0] * width * tile.width * np.dtype(y.dtype).itemsize > _MAX_RING_BYTES
            or window[1] > UNROLLED_TAPS
        ):
            return None
        x, weights, *first_bias = wide.inputs
        product, operands = packer.conv(first, x, weights, first_bias, wide.shape, tile)
        depthwise, (_, taps) = packer.depthwise(conv, padded, kernel, bias)
        product = replace(product, streams_weights=False)
        core = ExpandDepthwise(product, wide.op.formula, (top, left), width, depthwise)
        return replace(with_core(y, core, (*operands, taps)), layers=layers_of(wide, y))

    return graph.rebuild(rule)


def _loss_of_tile(target: Target, tile: Tile, wide: Tensor) -> float:
    """The multiply-adds that each result loses by a tile that must fit a line, and divide the channels."""
    *_, line, columns = map(dims.fixed, wide.shape[1:])
    pixels, depth = dims.fixed(dims.size(wide.shape[1:3])), dims.fixed(dims.size(wide.inputs[1].shape[:-1]))
    free = choose_tile(target, wide.dtype, pixels, columns)
    return depth * (tile.cost(line, columns) / line / (free.cost(pixels, columns) / pixels) - 1)


def _unpadded(x: Tensor) -> Tensor:
    return x.inputs[0] if isinstance(x.op, p.Pad) and x.op.value == 0 else x


def _image_conv(y: Tensor) -> p.Conv | None:
    """The core of a convolution, in floats, of images whose size is fixed."""
    if not (isinstance(y.op, p.Fused) and isinstance(y.op.core, p.Conv) and y.rank == 4):
        return None
    is_plain = y.is_float and y.dtype == y.inputs[1].dtype and y.inputs[1].is_static
    return y.op.core if is_plain and not dims.symbols_in(*y.shape[1:], *y.inputs[0].shape[1:]) else None
