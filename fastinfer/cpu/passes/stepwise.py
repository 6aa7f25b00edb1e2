"""A variant of a recurrent network, for batches: each step projects its own input.

For one row, the input's product is best done for all steps at once, ahead of the loop. A batch has enough
rows in every step, and its projections for all steps would not fit in the cache.
"""

from __future__ import annotations

from dataclasses import replace

from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.primitives import Tiled
from fastinfer.cpu.tiling import ROW_MULTIPLE, with_height_for
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.passes import Guards

MIN_ROWS = ROW_MULTIPLE // 2


def stepwise(graph: Graph, guards: Guards, cpu: CpuOptions) -> Graph | None:
    """This packed graph with such products inside their loops, if it has any. It has the same weights."""
    users, moved = graph.users(), []

    def rule(current: Tensor, original: Tensor) -> Tensor | None:
        if not isinstance(current.op, p.Current) or len(users[original.inputs[0]]) > 1:
            return None
        sequence, picked = current.inputs[0], None
        if _picks_steps(sequence) and len(users[original.inputs[0].inputs[0]]) == 1:
            sequence, picked = sequence.inputs[0], sequence
        op = sequence.op
        if not (isinstance(op, p.Fused) and isinstance(op.core, Tiled) and _projects(sequence, op.core)):
            return None
        x, *weights = sequence.inputs
        batch, _, features = x.shape
        if picked is not None:
            x = replace(picked, inputs=(x,), shape=(*picked.shape[:2], features), dtype=x.dtype)
        now = replace(current, inputs=(x,), shape=(batch, features), dtype=x.dtype)
        tile = with_height_for(cpu.target, op.core.tile, ROW_MULTIPLE)
        product = replace(op, core=replace(op.core, tile=tile, streams_weights=False))
        moved.append(Tensor(product, (now, *weights), current.shape, current.dtype, sequence.layers))
        return moved[-1]

    rewritten = graph.rebuild(rule)
    return rewritten if moved else None


def _projects(y: Tensor, core: Tiled) -> bool:
    """Whether `y` is [batch, steps, features] times weights, and then the same arithmetic in each step."""
    x, panels, *others = y.inputs
    is_plain = (x.rank, core.batch_axes, core.depth_axes, core.groups) == (3, 0, 1, 1)
    return is_plain and y.rank == 3 and panels.is_static and all(z.rank <= 1 for z in others)


def _picks_steps(x: Tensor) -> bool:
    """Whether `x` is a view that changes only the time axis, as `go_backwards` makes."""
    if not (isinstance(x.op, p.View) and x.op.axes == (0, 1, 2) and x.inputs[0].rank == 3):
        return False
    return (x.op.start[::2], x.op.steps[::2], x.shape[::2]) == ((0, 0), (1, 1), x.inputs[0].shape[::2])
