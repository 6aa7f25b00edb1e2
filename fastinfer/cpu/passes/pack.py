"""Puts products and convolutions into the layouts that the tuned kernels take.

Packing is written as graph operations. On weights they are static, and so computed at load time.
On an operand that is computed, such as attention's keys, the same operations become a copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.passes.words import bfloat16_words, byte_words, offset_correction
from fastinfer.cpu.primitives import (
    Depthwise,
    Tiled,
)
from fastinfer.cpu.target import Target
from fastinfer.cpu.tiling import Tile, choose_fold, choose_tile
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.formula import Formula, Term
from fastinfer.graph.graph import Graph, toposort
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor, precompute
from fastinfer.passes import Guards
from fastinfer.passes.fuse import copy
from fastinfer.util.record import Record

SMALL_MATRIX = 128 * 128  # up to this many weights stay float32: they are in cache, and converting costs more
_CACHED_WEIGHTS = 1 << 18  # elements: the weights of a larger model come from beyond the level-2 cache
_MAX_FOLDED_UNITS = 16  # of a dense layer; a wider one gains nothing
_MANY_USES = 32  # of each element of an operand, which repay a copy of it into a better layout
_LARGE_OPERAND = 1 << 15  # elements of a right operand
_LARGE_TRANSPOSED = 1 << 18  # elements of a left one, which would miss the cache at each step
_MIN_PAIRED = 32  # channels and columns; with fewer, rounding the input costs what pairs would save

Operands = tuple[Tensor, ...]
Move = tuple[int, int, Dim]  # of a view: the operand's axis, the step along it, and the count


def pack(graph: Graph, guards: Guards, cpu: CpuOptions) -> Graph:
    """Makes a `Tiled` or a `Depthwise` of each product and convolution that is left."""

    def rule(y: Tensor, _: Tensor) -> Tensor | None:
        op = y.op
        if not (isinstance(op, p.Fused) and isinstance(op.core, p.MatMul | p.Conv)):
            return None
        x, weights, *bias = y.inputs[: op.arity]
        packer = Packer(guards, cpu.target, cpu.precision == "bfloat16" and may_be_rounded(weights))
        if weights.dtype == "int8" and op.formula.terms[0].dtype == "int32":
            return with_core(y, *packer.bytes(op.core, x, weights, y.shape))
        if isinstance(op.core, p.MatMul):
            return with_core(y, *packer.matmul(x, weights, bias, y.shape))
        if weights.shape[-2] == 1 and op.core.groups > 1:
            return with_core(y, *packer.depthwise(op.core, x, weights, bias))
        return with_core(y, *packer.conv(op.core, x, weights, bias, y.shape))

    return graph.rebuild(rule)


def with_core(y: Tensor, core: p.Core, operands: Sequence[Tensor]) -> Tensor:
    """The kernel `y` with another core, and the same epilogue."""
    assert isinstance(y.op, p.Fused)
    op = p.Fused(core, len(operands), y.op.formula)
    return replace(y, op=op, inputs=(*operands, *y.inputs[y.op.arity :]))


class Packer(Record):
    """Lays out the operands of a product. Each method returns a core and its operands."""

    guards: Guards
    target: Target
    in_bfloat16: bool = False

    def matmul(self, a: Tensor, b: Tensor, bias: list[Tensor], shape: Shape) -> tuple[Tiled, Operands]:
        is_large = dims.surely_at_least(dims.size(a.shape[-2:]), _LARGE_TRANSPOSED)
        if is_large and dims.surely_at_least(shape[-1], _MANY_USES) and not _has_dense_rows(a):
            a = copy(a)
        left, right = self._for_pairs(a, b) if b.rank == 2 else (a, b)
        if b.rank == 2 and not a.loop and (folded := self._folded(left, whole(a.shape), right, bias, shape)):
            return folded
        core, panels = self.tiled(_with_bias(right, bias), shape[b.rank - 2 : -1], 1, bool(bias))
        if a.loop and b.is_static:
            core = replace(core, loop_step=a.loop.step, streams_weights=False)
        return core, (left, panels)

    def bytes(
        self, op: p.MatMul | p.Conv, x: Tensor, weights: Tensor, shape: Shape
    ) -> tuple[Tiled, Operands]:
        *window, channels, columns = map(dims.fixed, weights.shape)
        words = dims.ceil_div(channels, 4)
        x = extended(x if _has_dense_rows(x) else copy(x), (*x.shape[:-1], 4 * words))
        matrix = ops.reshape(extended(weights, (*window, 4 * words, columns)), (-1, columns))
        bias = []
        if x.dtype == "int8" and self.target.reads_bytes_unsigned:
            x, bias = _plus_128(x), [precompute(offset_correction, [matrix], (columns,), "int32")]
        matrix = _with_bias(precompute(byte_words, [matrix], (matrix.shape[0] // 4, columns), "int32"), bias)
        moves = [*positions(op, shape), *_taps(op, window)] if isinstance(op, p.Conv) else whole(x.shape[:-1])
        registers = self.target.registers_for_bytes(x.dtype == "int8")
        tile = choose_tile(replace(self.target, registers=registers), "int32", dims.size(shape[:-1]), columns)
        core, panels = self.tiled(matrix, shape[:-1], len(window) + 1, bool(bias), tile)
        can_negate = x.dtype == "int8" and self.target.moves_byte_signs and self.guards.assume(weights > -128)
        core = replace(core, words="bytes", can_negate=can_negate)
        return core, (view(x, [0] * x.rank, [*moves, (x.rank - 1, 4, words)]), panels)

    def conv(
        self,
        op: p.Conv,
        x: Tensor,
        kernel: Tensor,
        bias: list[Tensor],
        shape: Shape,
        tile: Tile | None = None,
    ) -> tuple[Tiled, Operands]:
        if op.groups == 1 and tile is None:
            x, kernel = self._for_pairs(x, kernel)
        *window, channels, filters = map(dims.fixed, kernel.shape)
        groups = [(x.rank - 1, channels, op.groups)] * (op.groups > 1)
        moves = [*groups, *positions(op, shape), *_taps(op, window), (x.rank - 1, 1, channels)]
        if not (groups or tile) and (folded := self._folded(x, moves, kernel, bias, shape)):
            return folded
        windows = view(x, [0] * x.rank, moves)
        matrix = _with_bias(ops.reshape(kernel, (-1, filters)), bias)
        if groups:
            matrix = ops.transpose(ops.reshape(matrix, (-1, op.groups, filters // op.groups)), (1, 0, 2))
        core, panels = self.tiled(matrix, shape[:-1], len(window) + 1, bool(bias), tile)
        return replace(core, groups=op.groups), (windows, panels)

    def depthwise(
        self, op: p.Conv, x: Tensor, kernel: Tensor, bias: list[Tensor]
    ) -> tuple[Depthwise, Operands]:
        *window, _, filters = map(dims.fixed, kernel.shape)
        if filters != op.groups:  # several filters for each channel: give each its own copy
            repeated = view(x, [0] * x.rank, [*whole(x.shape), (None, 1, filters // op.groups)])
            x = Tensor(p.Reshape(), (repeated,), (*x.shape[:-1], filters), x.dtype)
        matrix = _with_bias(ops.reshape(kernel, (-1, filters)), bias or [ops.full((filters,), 0, x.dtype)])
        panels = _panels(matrix, self.target.lanes(x.dtype, filters))
        return Depthwise(tuple(window), op.strides, op.dilations), (x, panels)

    def _folded(
        self, x: Tensor, moves: list[Move], weights: Tensor, bias: list[Tensor], shape: Shape
    ) -> tuple[Tiled, Operands] | None:
        """The product of a view of `x` with several k in a vector, if its columns are too few to fill one."""
        is_plain = weights.is_static and x.is_float and not (self.in_bfloat16 and _is_worth_halving(weights))
        is_wide_dense = dims.size(shape[1:-1]) == 1 and not dims.surely_at_least(_MAX_FOLDED_UNITS, shape[-1])
        if not (is_plain and _has_dense_rows(x)) or is_wide_dense:
            return None
        *outer, (axis, step, run) = moves[:-1] if weights.rank > 2 and x.shape[-1] == 1 else moves
        depth, columns = dims.fixed(dims.size(weights.shape[:-1])), dims.fixed(shape[-1])
        if step != 1 or not isinstance(run, int):
            return None
        if (fold := choose_fold(self.target, x.dtype, run, depth, columns)) == 1:
            return None
        matrix = ops.transpose(ops.reshape(weights, (-1, fold, columns)), (0, 2, 1))
        spread = [ops.reshape(ops.pad(ops.expand_dims(b, 1), [(0, 0), (0, fold - 1)]), [-1]) for b in bias]
        matrix = _with_bias(ops.reshape(matrix, (-1, columns * fold)), spread)
        tile = choose_tile(self.target, x.dtype, dims.size(shape[:-1]), columns * fold)
        core, panels = self.tiled(matrix, shape[:-1], len(outer) + 2 - len(shape), bool(bias), tile)
        windows = view(x, [0] * x.rank, [*outer, (axis, fold, run // fold), (axis, 1, fold)])
        return replace(core, fold=fold), (windows, panels)

    def _for_pairs(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The operands, with `x` in bfloat16 and an even depth, if the CPU is to multiply pairs of those.

        A loop's state stays float32, or its rounding would build up from step to step.
        """
        if not (self.in_bfloat16 and self.target.has_bfloat16_dot and _is_worth_halving(weights)) or x.loop:
            return x, weights
        *window, channels, columns = map(dims.fixed, weights.shape)
        if channels < _MIN_PAIRED or columns < _MIN_PAIRED:
            return x, weights
        even = dims.round_up(channels, 2)
        return extended(_in_bfloat16(x), (*x.shape[:-1], even)), extended(weights, (*window, even, columns))

    def tiled(
        self, matrix: Tensor, rows: Shape, depth_axes: int, biased: bool, tile: Tile | None = None
    ) -> tuple[Tiled, Tensor]:
        halves = self.in_bfloat16 and not tile and matrix.rank == 2 and _is_worth_halving(matrix, biased)
        tile = tile or choose_tile(
            self.target, matrix.dtype, dims.size(rows), matrix.shape[-1], in_pairs=halves
        )
        streams = self.guards.weight_count > _CACHED_WEIGHTS and matrix.is_static
        core = Tiled(tile, matrix.rank - 2, depth_axes, biased, streams_weights=streams)
        panels = _panels(matrix, tile.width, dims.size(rows))
        if not halves:
            return core, panels
        shape = (panels.shape[0], panels.shape[1] + biased, tile.width // 2)
        return replace(core, words="bfloat16"), precompute(
            bfloat16_words, [panels], shape, "int32", biased, tile.lanes
        )


def whole(shape: Sequence[Dim]) -> list[Move]:
    """The moves that take leading axes of this shape as they are."""
    return [(axis, 1, size) for axis, size in enumerate(shape)]


def positions(op: p.Conv, shape: Shape) -> list[Move]:
    return [(axis, step, shape[axis]) for axis, step in enumerate((1, *op.strides))]


def _taps(op: p.Conv, window: list[int]) -> list[Move]:
    return [(axis + 1, step, window[axis]) for axis, step in enumerate(op.dilations)]


def may_be_rounded(weights: Tensor) -> bool:
    """Whether these are no fixed table or filters of a raw signal, whose weak bins rounding would lose."""
    if not weights.is_static or (weights.rank > 2 and weights.shape[-2] == 1):
        return False
    return any(isinstance(x.op, p.Weight) for x in toposort([weights]))


def _is_worth_halving(weights: Tensor, biased: bool = False) -> bool:
    if not (weights.is_static and weights.dtype == "float32"):
        return False
    return dims.fixed(dims.size(weights.shape) - biased * weights.shape[-1]) > SMALL_MATRIX


def _in_bfloat16(x: Tensor) -> Tensor:
    formula = Formula((Term("operand", "float32"), Term("to_bfloat16", "uint16", (0,))))
    return Tensor(p.Fused(None, 0, formula), (x,), x.shape, "uint16")


def _plus_128(x: Tensor) -> Tensor:
    terms = Term("operand", "int8"), Term("cast", "uint8", (0,)), Term("constant", "uint8", value=128)
    return Tensor(p.Fused(None, 0, Formula((*terms, Term("xor", "uint8", (1, 2))))), (x,), x.shape, "uint8")


def _with_bias(matrix: Tensor, bias: list[Tensor]) -> Tensor:
    return ops.concat([ops.expand_dims(bias[0], 0), matrix], 0) if bias else matrix


def extended(x: Tensor, shape: Shape) -> Tensor:
    """`x` with zeros after it, up to `shape`."""
    if x.shape == shape:
        return x
    if isinstance(x.op, p.Pad) and x.op.value == 0:
        return replace(x, shape=shape)
    return Tensor(p.Pad((0,) * x.rank, 0), (x,), shape, x.dtype)


def _panels(matrix: Tensor, width: int, rows: Dim = 1) -> Tensor:
    """matrix[..., k, column] as [..., panel, k, column within it], the last panel filled up with zeros.

    A large one that is computed is copied for many `rows`, since its lines would crowd into a few cache sets.
    """
    *leading, depth, columns = matrix.shape
    count, last = dims.ceil_div(columns, width), matrix.rank - 1
    matrix = extended(matrix, (*leading, depth, count * width))
    is_large = dims.surely_at_least(depth * columns, _LARGE_OPERAND)
    is_copied = is_large and dims.surely_at_least(rows, _MANY_USES) and not matrix.is_static
    if not (matrix.is_static or is_copied or _has_dense_rows(matrix)):
        matrix = copy(matrix)
    moves = [*whole(leading), (last, width, count), (last - 1, 1, depth), (last, 1, width)]
    panels = view(matrix, [0] * matrix.rank, moves)
    return copy(panels) if is_copied else panels


def _has_dense_rows(x: Tensor) -> bool:
    """Whether the last axis is sure to be dense, as it is in all that a kernel or the caller writes."""
    while isinstance(x.op, p.View | p.Reshape | p.Check | p.Current) and not x.is_static:
        source = x.inputs[0]
        if isinstance(x.op, p.View) and (x.op.axes[-1], x.op.steps[-1]) != (source.rank - 1, 1):
            return False
        if source.shape[-1:] in ((), (1,)) or x.rank == 1:
            return False
        x = source
    return True
