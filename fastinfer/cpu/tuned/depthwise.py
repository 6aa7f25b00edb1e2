"""Convolution of each channel by itself."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fastinfer.cpu.primitives import UNROLLED_TAPS, Depthwise
from fastinfer.cpu.tuned.context import Array, KernelContext, LoopNest, strip_mine
from fastinfer.cpu.vector import Index, Pointer, Value, math
from fastinfer.graph import dims
from fastinfer.schedule.places import Layout


def depthwise(ctx: KernelContext, op: Depthwise) -> None:
    """Emits these loops:

    for line of the image:
        for run of pixels:
            for vector of channels:
                sums[pixel] = bias
                for tap: sums[pixel] += x[pixel + tap] * weights[tap]
    """
    code, (x, weights) = ctx.code, ctx.operands
    while len(op.window) > 1 and x.shape[-2] == 1:  # in an image one pixel wide, runs go down it
        x, *ctx.epilogue = map(_without_width, (x, *ctx.epilogue))
        ctx.shape, op = ctx.epilogue[-1].shape, Depthwise(op.window[:-1], op.strides[:-1], op.dilations[:-1])
    *lines, width, channels = ctx.shape
    lanes = dims.fixed(weights.shape[-1])
    in_x = [stride * step for stride, step in zip(x.strides[:-2], (1, *op.strides[:-1]), strict=True)]
    nest = LoopNest(code, tuple(lines), [tuple(in_x), *(each.strides[:-2] for each in ctx.epilogue)])
    looped = op.window[:-1] if op.window[-1] <= UNROLLED_TAPS else op.window
    between_taps = tuple(stride * step for stride, step in zip(x.strides[1:], op.dilations, strict=False))
    window = LoopNest(code, looped, [between_taps[: len(looped)], Layout.dense("", looped).strides])
    for line, *offsets in nest.between(*ctx.thread_range(nest.count)):
        for first, pixels in runs(ctx, width):
            for channel, count in strip_mine(code, channels, lanes):
                corner = x.row(line + first * op.strides[-1] * x.strides[-2]).at(channel)
                starts = ((corner + offset, number) for offset, number in window.nested(len(window.sizes)))
                taps = weights.pointer + channel * weights.shape[1]
                sums = window_sums(op, taps, starts, x.strides[-2:], pixels, lanes, count)
                for pixel, total in enumerate(sums):
                    at = [
                        o + (first + pixel) * y.strides[-2]
                        for o, y in zip(offsets, ctx.epilogue, strict=True)
                    ]
                    ctx.store(total, ctx.epilogue_rows(at), channel, count)


def _without_width(x: Array) -> Array:
    shape, strides = ((*each[:-2], each[-1]) for each in (x.shape, x.strides))
    return Array(x.pointer, Layout(x.layout.dtype, shape, strides))


def runs(ctx: KernelContext, width: dims.Dim) -> Iterator[tuple[Index, int]]:
    """The first pixel and the length of each run. The last may overlap the one before."""
    code = ctx.code
    longest = 8 if math.is_cheap(ctx.formula) else 4
    if isinstance(width, int):
        length = dims.fixed(dims.ceil_div(width, dims.ceil_div(width, longest)))
        for first in code.loop(0, width, length):
            yield first if width % length == 0 else code.minimum(first, width - length), length
        return
    for is_wide in code.if_else(code.value(width) >= longest):
        length = longest if is_wide else 1
        for first in code.loop(0, width, length):
            yield code.minimum(first, width - length), length


def window_sums(
    op: Depthwise,
    taps: Pointer,
    lines: Iterable[tuple[Pointer, Index]],
    strides: dims.Shape,
    pixels: int,
    lanes: int,
    count: Index,
) -> list[Value]:
    """One vector of channels' sums for a run of pixels. `strides` are of the input's pixels and channels.

    `lines` loops over the start and number of each line of the window, or of each tap if lines are long.
    """
    unrolled = op.window[-1] if op.window[-1] <= UNROLLED_TAPS else 1
    step, dilation = op.strides[-1], op.dilations[-1]
    uses = sorted(
        (pixel * step + tap * dilation, pixel, tap) for pixel in range(pixels) for tap in range(unrolled)
    )
    sums = [taps.code.variable(taps.load(lanes)) for _ in range(pixels)]
    for start, number in lines:
        factors = [(taps + (1 + number * unrolled + tap) * lanes).load(lanes) for tap in range(unrolled)]
        loaded: dict[int, Value] = {}
        for position, pixel, tap in uses:
            if position not in loaded:
                loaded[position] = (start + position * strides[0]).load(lanes, count, strides[1])
            sums[pixel].value = loaded[position].fma(factors[tap], sums[pixel].value)
    return [total.value for total in sums]
