"""A product that widens the channels, and the depthwise convolution after it, as one kernel.

The wide image between them is the largest tensor of a MobileNet-like block. Here only the few lines of it
that a window covers exist at a time, for one panel of channels, so they never leave the level-1 cache.

    for panel of channels:
        for line of the result:
            compute the wide lines that are new to the window, into a ring
            slide the window along the ring
"""

from __future__ import annotations

from fastinfer.cpu.primitives import ExpandDepthwise
from fastinfer.cpu.tuned.context import Array, KernelContext
from fastinfer.cpu.tuned.depthwise import runs, window_sums
from fastinfer.cpu.tuned.matmul import tiled
from fastinfer.cpu.vector import Index, Pointer, Value
from fastinfer.graph import dims
from fastinfer.schedule.places import Layout


def expand_depthwise(ctx: KernelContext, op: ExpandDepthwise) -> None:
    code, (a, panels, weights) = ctx.code, ctx.operands
    batch, height, width, _ = ctx.shape
    tile, window, stride = op.product.tile, op.depthwise.window[0], op.depthwise.strides[0]
    line_size = op.padded_width * tile.width
    ring = code.local_array(a.layout.dtype, window * line_size)
    _clear(ring, window * line_size, tile.lanes)  # the padding at both ends of each line stays so

    def in_ring(line: Index) -> Pointer:
        return ring + code.value(line).divmod(window)[1] * line_size

    for task in code.loop(*ctx.thread_range(batch * panels.shape[0])):
        sample, panel = code.value(task).divmod(panels.shape[0])
        ready = code.variable(code.constant(0))  # lines of the padded wide image
        for y in code.loop(0, height):
            with code.while_below(ready, y * stride + window) as line:
                _expand_line(ctx, op, sample, line - op.padding[0], panel, in_ring(line))
                ready.value = line + 1
            corners = [sample * x.strides[0] + y * x.strides[1] for x in ctx.epilogue]
            for first, pixels in runs(ctx, width):
                for within in code.loop(0, tile.width, tile.lanes):
                    channel = panel * tile.width + within
                    start = first * op.depthwise.strides[1] * tile.width + within
                    lines = ((in_ring(y * stride + i) + start, i) for i in code.loop(0, window))
                    taps = weights.pointer + channel * weights.shape[1]
                    sums = window_sums(
                        op.depthwise, taps, lines, (tile.width, 1), pixels, tile.lanes, tile.lanes
                    )
                    for pixel, total in enumerate(sums):
                        at = [
                            c + (first + pixel) * x.strides[2]
                            for c, x in zip(corners, ctx.epilogue, strict=True)
                        ]
                        ctx.store(total, ctx.epilogue_rows(at), channel, tile.lanes)


def _expand_line(
    ctx: KernelContext, op: ExpandDepthwise, sample: Value, y: Value, panel: Value, line: Pointer
) -> None:
    (a, panels, _), tile = ctx.operands, op.product.tile
    dtype, pixels = a.layout.dtype, a.shape[2]
    inside = line + op.padding[1] * tile.width
    for is_in_image in ctx.code.if_else((y >= 0) & (y < a.shape[1])):
        if not is_in_image:
            _clear(inside, dims.fixed(pixels) * tile.width, tile.lanes)
            continue
        rows = Array(
            a.pointer + sample * a.strides[0] + y * a.strides[1], Layout(dtype, a.shape[2:], a.strides[2:])
        )
        weights = Array(
            panels.pointer + panel * panels.strides[0],
            Layout.of(dtype, (1, *panels.shape[1:]), panels.strides),
        )
        result = Array(inside, Layout.dense(dtype, (pixels, tile.width)))
        tiled(
            KernelContext(ctx.code, op.activation, [rows, weights], [result], is_parallel=False), op.product
        )


def _clear(start: Pointer, count: int, lanes: int) -> None:
    for i in start.code.loop(0, count, lanes):
        (start + i).store(start.code.constant(0, start.dtype, lanes))
