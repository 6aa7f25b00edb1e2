"""Convolution of each channel by itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fastinfer.cpu.tuned.frame import Frame, Row, Walk, pieces
from fastinfer.cpu.vector import Index, Value, math
from fastinfer.graph import dims
from fastinfer.graph import primitives as p

_UNROLLED_TAPS = 7  # along the last spatial axis; neighbouring pixels then share their loads


@dataclass(frozen=True)
class Depthwise(p.Primitive):
    """Like `Conv` with one filter for each channel. The weights are [vector of channels, 1 + tap, lane],
    where the first row of each is the bias."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]


def depthwise(frame: Frame, op: Depthwise) -> None:
    """
    for line of the image:
        for run of pixels:
            for vector of channels:
                sums[pixel] = bias
                for tap: sums[pixel] += x[pixel + tap] * weights[tap]
    """
    code, (x, weights) = frame.code, frame.operands
    *lines, width, channels = frame.shape
    lanes = dims.fixed(weights.shape[-1])
    in_x = [stride * step for stride, step in zip(x.strides[:-2], (1, *op.strides[:-1]), strict=True)]
    walk = Walk(code, tuple(lines), [tuple(in_x), *(each.strides[:-2] for each in frame.outer)])
    for line, *offsets in walk.between(*frame.share(walk.count)):
        for first, pixels in _runs(frame, width):
            for channel, count in pieces(code, channels, lanes):
                corner = x.row(line + first * op.strides[-1] * x.strides[-2])
                taps = weights.pointer + channel * weights.shape[1]
                sums = _sums(frame, op, Row(corner.at(channel), corner.stride), Row(taps, 1), pixels, count)
                for pixel, total in enumerate(sums, 0):
                    at = [
                        o + (first + pixel) * y.strides[-2] for o, y in zip(offsets, frame.outer, strict=True)
                    ]
                    frame.finish(total, frame.outer_rows(at), channel, count)


def _runs(frame: Frame, width: dims.Dim) -> Iterator[tuple[Index, int]]:
    """The first pixel and the length of each run. The last may overlap the one before."""
    code = frame.code
    longest = 8 if math.is_cheap(frame.formula) else 4
    if isinstance(width, int):
        length = dims.fixed(dims.ceil_div(width, dims.ceil_div(width, longest)))
        for first in code.loop(0, width, length):
            yield first if width % length == 0 else code.smaller(first, width - length), length
        return
    for is_wide in code.either(code.value(width) >= longest):
        length = longest if is_wide else 1
        for first in code.loop(0, width, length):
            yield code.smaller(first, width - length), length


def _sums(frame: Frame, op: Depthwise, corner: Row, taps: Row, pixels: int, count: Index) -> Sequence[Value]:
    code, (x, weights) = frame.code, frame.operands
    lanes = dims.fixed(weights.shape[-1])
    in_x = tuple(stride * dilation for stride, dilation in zip(x.strides[1:-1], op.dilations, strict=True))
    in_weights = tuple(lanes * dims.size(op.window[axis + 1 :]) for axis in range(len(op.window)))
    unrolled = op.window[-1] if op.window[-1] <= _UNROLLED_TAPS else 1
    looped = len(op.window) - (unrolled == op.window[-1])
    walk = Walk(code, op.window[:looped], [in_x[:looped], in_weights[:looped]])

    sums = [code.variable(taps.start.load(lanes)) for _ in range(pixels)]
    for x_offset, tap_offset in walk.nested(len(walk.sizes)):
        factors = [taps.at(tap_offset + (1 + tap) * lanes).load(lanes) for tap in range(unrolled)]
        uses = sorted(
            (pixel * op.strides[-1] + tap * op.dilations[-1], pixel, tap)
            for pixel in range(pixels)
            for tap in range(unrolled)
        )
        loaded: dict[int, Value] = {}
        for position, pixel, tap in uses:
            if position not in loaded:
                source = corner.start + x_offset + position * x.strides[-2]
                loaded[position] = source.load(lanes, count, corner.stride)
            sums[pixel].value = loaded[position].times_plus(factors[tap], sums[pixel].value)
    return [total.value for total in sums]
