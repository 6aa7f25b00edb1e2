"""The fast Walsh-Hadamard transform: sums and differences within vectors, and then between them."""

from __future__ import annotations

from fastinfer.cpu.primitives import Hadamard
from fastinfer.cpu.tuned.context import KernelContext
from fastinfer.cpu.vector import Value


def hadamard(ctx: KernelContext, op: Hadamard) -> None:
    (x,), lanes = ctx.operands, ctx.lanes
    starts = range(0, op.size, lanes)
    for (offset,), rows in ctx.each_row(x):
        for first in ctx.code.loop(0, ctx.shape[-1], op.size):
            vectors = [_within(x.row(offset).load(first + i, lanes, lanes)) for i in starts]
            for i, vector in zip(starts, _between(vectors), strict=True):
                ctx.store(vector, rows, first + i, lanes)


def _within(x: Value) -> Value:
    for distance in (1 << bit for bit in range(x.lanes.bit_length() - 1)):
        signs = (
            (x.code.lane_numbers(x.lanes, "int32") & distance)
            .equals(0)
            .select(1, x.code.constant(-1, x.dtype))
        )
        x = x.fma(signs, x.shuffle([lane ^ distance for lane in range(x.lanes)]))
    return x


def _between(vectors: list[Value]) -> list[Value]:
    if not (half := len(vectors) // 2):
        return vectors
    pairs = list(zip(_between(vectors[:half]), _between(vectors[half:]), strict=True))
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]
