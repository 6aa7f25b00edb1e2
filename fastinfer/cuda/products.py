"""Plans a matmul or a convolution as launches of the kernel in `tiled.py`."""

from __future__ import annotations

import math
from dataclasses import replace

from fastinfer.cuda.formulas import with_bias
from fastinfer.cuda.plain import plain_stage
from fastinfer.cuda.source import Source
from fastinfer.cuda.steps import MULTIPROCESSORS, PART_DEPTH, PARTS, Product, Stage
from fastinfer.cuda.tuning import Tuning
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.formula import Formula
from fastinfer.kernels import layouts
from fastinfer.schedule.places import Buffer, Layout, Place, merge_axes
from fastinfer.schedule.program import Kernel, Launch
from fastinfer.util.record import Record

Axes = tuple[Shape, Shape]  # sizes and strides


class _Factor(Record):
    """An operand as a matrix. One number counts through the `outer` axes, and another through the `depth`."""

    place: Place
    outer: Axes  # the matrices, and in each the rows of the left operand or the columns of the right one
    depth: Axes

    def written(self, source: Source) -> str:
        memory = source.buffer(self.place.buffer, self.place.layout.dtype)
        axes = ", ".join(source.sizes(each) for each in (*self.outer, *self.depth))
        return f"({memory}, {source.size(self.place.offset)}, {axes})"


def is_product(launch: Launch) -> bool:
    """Products of integers are rare, and must wrap around as the plain kernel makes them."""
    core = launch.kernel.op.core
    is_dense = isinstance(core, p.MatMul) or (isinstance(core, p.Conv) and core.groups == 1)
    return is_dense and launch.kernel.operands[0].dtype.startswith("float")


def partial_sums(tuning: Tuning) -> Buffer:
    """The memory between the two launches of a split product: a tile of doubles for each block."""
    return Buffer("scratch", -1, 4 * MULTIPROCESSORS * tuning.threads * tuning.thread_tiles[0] ** 2 * 8)


def product(launch: Launch, typical_columns: int, tuning: Tuning) -> Product:
    kernel, side = launch.kernel, math.isqrt(tuning.threads)
    left, right = _factors(launch)
    shape, dtype = kernel.result.shape, left.place.layout.dtype
    matrices, depth = dims.size(right.outer[0][:-1]), dims.size(left.depth[0])
    rows, columns = dims.size(shape[:-1]) if len(right.outer[0]) == 1 else shape[-2], shape[-1]

    def tiles(thread_tile: int) -> Dim:
        return matrices * dims.ceil_div(rows, side * thread_tile) * dims.ceil_div(columns, side * thread_tile)

    def stage(kind: str, finish: Launch, thread_tile: int, parts: Dim, part_depth: Dim) -> Stage:
        source, op = Source(), finish.kernel.op
        work = source.function(
            "tiled", op, repr(op), dtype, len(finish.kernel.result.shape), thread_tile, tuning
        )
        sizes = source.sizes([matrices, rows, columns, depth, part_depth])
        source.line(
            f"{work}({left.written(source)}, {right.written(source)}, {source.arrays(finish, 1)}, {sizes})"
        )
        return Stage.of(kind, [launch], source, parts * tiles(thread_tile))

    finish, (smallest, *larger) = _adding_parts(launch, tuning), tuning.thread_tiles
    has_doubles = "float64" in (dtype, kernel.result.dtype)  # 64 of them would not fit in the registers
    fitting = [x for x in reversed(larger) if side * x <= typical_columns and not (has_doubles and x > 4)]
    is_shallow = dims.surely_at_least(2 * tuning.tile_depth, depth)
    if is_shallow or not fitting:  # or else a split into one part does for the smallest, and saves a kernel
        fitting.append(smallest)
    tiled, split = tuple(stage("tiled", finish, x, 1, depth) for x in fitting), list[Stage]()
    if not is_shallow:
        sums = Place(partial_sums(tuning), 0, Layout.dense(dtype, (PARTS * matrices * rows, columns)))
        op = replace(finish.kernel.op, formula=Formula.identity(dtype))
        storing = Launch(Kernel(op, (sums.layout,), sums.layout), (sums, sums), ())
        split.append(stage("split", storing, smallest, PARTS, PART_DEPTH))
        split.append(replace(plain_stage(finish, tuning), name=f"join_{kernel.name}"))
    return Product(tiled, tuple(split), tiles(smallest), depth, tuning.tile_depth)


def _factors(launch: Launch) -> tuple[_Factor, _Factor]:
    core, shape = launch.kernel.op.core, launch.kernel.result.shape
    x, w = layouts(launch.kernel)[:2]
    columns: Axes = (shape[-1:], w.strides[-1:])
    if isinstance(core, p.Conv):  # a row is a window: its taps, and in each the channels
        batch, *space, channel = x.strides
        positions = (batch, *(a * b for a, b in zip(space, core.strides, strict=True)))
        taps = (*(a * b for a, b in zip(space, core.dilations, strict=True)), channel)
        left = _Factor(launch.places[0], (shape[:-1], positions), (w.shape[:-1], taps))
        sizes, (strides,) = merge_axes(w.shape[:-1], [w.strides[:-1]])
        return left, _Factor(launch.places[1], columns, (sizes or (1,), strides or (0,)))
    left = _Factor(launch.places[0], (shape[:-1], x.strides[:-1]), (x.shape[-1:], x.strides[-1:]))
    if any(stride != 0 for stride in w.strides[:-2]):  # or all rows share one matrix
        columns = ((*shape[:-2], shape[-1]), (*w.strides[:-2], w.strides[-1]))
    return left, _Factor(launch.places[1], columns, (w.shape[-2:-1], w.strides[-2:-1]))


def _adding_parts(launch: Launch, tuning: Tuning) -> Launch:
    """The launch that adds up the parts of a split product, and then applies its bias and its formula."""
    kernel = launch.kernel
    shape, dtype = kernel.result.shape, kernel.operands[0].dtype
    strides = (*Layout.dense(dtype, shape).strides, dims.size(shape))
    parts = Place(partial_sums(tuning), 0, Layout.of(dtype, (*shape, PARTS), strides))
    formula = with_bias(kernel.op.formula, dtype) if kernel.op.arity == 3 else kernel.op.formula
    operands = (parts.layout, *(x.broadcast_to(shape) for x in kernel.operands[2:]))
    adding = Kernel(p.Fused(p.Reduce("sum", 1), 1, formula), operands, kernel.result)
    return Launch(adding, (parts, *launch.places[2:]), launch.layers)
