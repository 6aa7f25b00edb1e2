"""Attention in one kernel, which never holds more than a small block of the scores.

The softmax is online: each query keeps the largest logit and the sum of the powers so far, and scales what
it has summed down whenever a larger logit comes.
"""

from __future__ import annotations

from fastinfer.cpu.primitives import Attend
from fastinfer.cpu.tuned.attention.head import Head
from fastinfer.cpu.tuned.attention.many_queries import ManyQueries
from fastinfer.cpu.tuned.attention.one_query import one_query
from fastinfer.cpu.tuned.context import KernelContext, LoopNest
from fastinfer.cpu.vector import Index
from fastinfer.graph import dims

_FEW = 3  # queries that are better done one by one than in the lanes of a vector


def attend(ctx: KernelContext, op: Attend) -> None:
    code, lanes, (*batch, length, _) = ctx.code, ctx.lanes, ctx.shape
    arrays = [*ctx.operands, *ctx.epilogue]
    heads = LoopNest(code, tuple(batch), [x.strides[:-2] for x in arrays])
    width = 2 * lanes  # of a block of queries
    blocks = dims.ceil_div(length, width)
    for task in code.loop(*ctx.thread_range(heads.count * blocks)):
        number, block = code.value(task).divmod(blocks)
        head, first = Head.of(ctx, op, heads.offsets(number)), block * width
        if not isinstance(length, int):
            count = (code.value(length) - first).at_most(width)
            for is_wide in code.if_else(count > lanes):
                for are_few in [False] if is_wide else code.if_else(count <= _FEW):
                    _block(head, first, count, 0 if are_few else width if is_wide else lanes)
            continue
        whole, rest = divmod(length, width)
        for is_rest in code.if_else(block >= whole) if whole and rest else [bool(rest)]:
            size = rest if is_rest else width
            _block(head, first, size, 0 if size <= _FEW else -(-size // lanes) * lanes)


def _block(head: Head, first: Index, count: Index, width: int) -> None:
    if width:
        ManyQueries(head, first, count, width).emit()
        return
    for i in head.code.loop(0, count):
        one_query(head, first + i)
