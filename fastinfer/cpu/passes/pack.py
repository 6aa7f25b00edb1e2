"""Puts products and convolutions into the forms that the tuned kernels take.

Packing is written as graph operations. On weights they are static, and so part of the load-time recipe.
On an operand that is computed, such as attention's keys, the same operations become a copy.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fastinfer.cpu.passes.expand_depthwise import Chain, find_chains
from fastinfer.cpu.passes.quantize import SMALL_MATRIX, may_be_rounded
from fastinfer.cpu.passes.skip_zeros import with_zero_skipping
from fastinfer.cpu.passes.sparse import try_sparse
from fastinfer.cpu.passes.winograd import choose_tile_sizes
from fastinfer.cpu.passes.words import bfloat16_words, byte_words, offset_correction
from fastinfer.cpu.target import Target
from fastinfer.cpu.tuned.depthwise import Depthwise
from fastinfer.cpu.tuned.expand_depthwise import ExpandDepthwise
from fastinfer.cpu.tuned.matmul import Tile, Tiled, choose_tile
from fastinfer.cpu.tuned.winograd import InputTransform, OutputTransform, filter_transform
from fastinfer.cpu.tuned.winograd_guard import Energies, weighting
from fastinfer.cpu.vector.bytes import moves_signs, spare_registers, wants_unsigned
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.formula import Formula, Term
from fastinfer.graph.graph import Graph, layers_of
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor, precompute
from fastinfer.passes import Guards
from fastinfer.passes.fuse import copy

_CACHED_WEIGHTS = 1 << 18  # elements: the weights of a larger model come from beyond the level-2 cache
_MIN_PAIRED = 32  # channels and columns; with fewer, rounding the input costs what pairs would save

Packed = tuple[p.Primitive, tuple[Tensor, ...]]  # a core and its operands


def pack(graph: Graph, guards: Guards, target: Target, in_bfloat16: bool = False) -> Graph:
    is_large = sum(weight.size for weight in guards.weights) > _CACHED_WEIGHTS
    winograd_sizes = choose_tile_sizes(graph)
    chains = find_chains(graph, target)
    chained = {wide for wide, _ in chains.values()}
    rebuilt: dict[Tensor, Tensor] = {}  # before packing

    def rule(y: Tensor, original: Tensor) -> Tensor | None:
        rebuilt[original] = y
        op, layers = y.op, y.layers
        if not (isinstance(op, p.Fused) and isinstance(op.core, p.MatMul | p.Conv)):
            return None
        x, weights, *bias = y.inputs[: op.arity]
        packer = _Packer(guards, target, is_large, in_bfloat16 and may_be_rounded(weights))
        if weights.dtype == "int8" and op.formula.terms[0].dtype == "int32":
            core, operands = packer.bytes(op.core, x, weights, y.shape)
        elif original not in chained and (found := packer.sparse(op.core, x, weights, bias, y.shape)):
            core, operands = found
        elif isinstance(op.core, p.MatMul):
            core, operands = packer.matmul(x, weights, bias, y.shape)
        elif weights.shape[-2] == 1 and op.core.groups > 1:
            core, operands = packer.depthwise(op.core, x, weights, bias)
            if original in chains:
                wide, chain = chains[original]
                core, operands = packer.chain(rebuilt[wide], chain, core, operands[1])
                layers = layers_of(wide, y)
        elif size := winograd_sizes.get(original):
            core, operands = packer.winograd(size, x, weights, bias, y.shape)
        else:
            core, operands = packer.conv(op.core, x, weights, bias, y.shape)
        packed = p.Fused(core, len(operands), op.formula)
        return Tensor(packed, (*operands, *y.inputs[op.arity :]), y.shape, y.dtype, layers)

    return graph.rebuild(rule)


@dataclass(frozen=True)
class _Packer:
    guards: Guards
    target: Target
    is_large_model: bool
    in_bfloat16: bool

    def matmul(self, a: Tensor, b: Tensor, bias: list[Tensor], shape: Shape) -> Packed:
        left, right = self._for_pairs(a, b) if b.rank == 2 else (a, b)
        core, panels = self._tiled(_with_bias(right, bias), shape[b.rank - 2 : -1], 1, bool(bias))
        core = with_zero_skipping(core, left, right, self.guards, self.target)
        if a.loop and b.is_static:
            core = replace(core, turn=a.loop.step, streams_weights=False)
        return core, (left, panels)

    def sparse(
        self, op: p.MatMul | p.Conv, x: Tensor, weights: Tensor, bias: list[Tensor], shape: Shape
    ) -> Packed | None:
        if isinstance(op, p.Conv):
            if op.groups > 1 or set(weights.shape[:-2]) != {1}:
                return None
            x = view(x, [0] * x.rank, [*_positions(op, shape), (x.rank - 1, 1, x.shape[-1])])
            weights = ops.reshape(weights, weights.shape[-2:])
        return try_sparse(x, weights, bias, self.guards, self.target)

    def bytes(self, op: p.MatMul | p.Conv, x: Tensor, weights: Tensor, shape: Shape) -> Packed:
        *window, channels, columns = map(dims.fixed, weights.shape)
        words = dims.ceil_div(channels, 4)
        x = _extended(x if _has_dense_rows(x) else copy(x), (*x.shape[:-1], 4 * words))
        matrix = ops.reshape(_extended(weights, (*window, 4 * words, columns)), (-1, columns))
        bias = []
        if x.dtype == "int8" and wants_unsigned(self.target):
            x, bias = _plus_128(x), [precompute(offset_correction, [matrix], (columns,), "int32")]
        matrix = _with_bias(precompute(byte_words, [matrix], (matrix.shape[0] // 4, columns), "int32"), bias)
        if isinstance(op, p.Conv):
            moves = [*_positions(op, shape), *_taps(op, window)]
        else:
            moves = [(axis, 1, size) for axis, size in enumerate(x.shape[:-1])]
        registers = self.target.registers - spare_registers(self.target, x.dtype == "int8")
        tile = choose_tile(replace(self.target, registers=registers), "int32", dims.size(shape[:-1]), columns)
        core, panels = self._tiled(matrix, shape[:-1], len(window) + 1, bool(bias), tile)
        can_negate = moves_signs(self.target, x.dtype == "int8") and self.guards.assume(weights > -128)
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
    ) -> Packed:
        if op.groups == 1 and tile is None:
            x, kernel = self._for_pairs(x, kernel)
        *window, channels, filters = map(dims.fixed, kernel.shape)
        groups = [(x.rank - 1, channels, op.groups)] * (op.groups > 1)
        moves = [*groups, *_positions(op, shape), *_taps(op, window), (x.rank - 1, 1, channels)]
        windows = view(x, [0] * x.rank, moves)
        matrix = _with_bias(ops.reshape(kernel, (-1, filters)), bias)
        if groups:
            matrix = ops.transpose(ops.reshape(matrix, (-1, op.groups, filters // op.groups)), (1, 0, 2))
        core, panels = self._tiled(matrix, shape[:-1], len(window) + 1, bool(bias), tile)
        if tile is None:
            core = with_zero_skipping(core, x, kernel, self.guards, self.target)
        return replace(core, groups=op.groups), (windows, panels)

    def depthwise(self, op: p.Conv, x: Tensor, kernel: Tensor, bias: list[Tensor]) -> Packed:
        *window, _, filters = map(dims.fixed, kernel.shape)
        if filters != op.groups:  # several filters for each channel: give each its own copy
            whole = [(axis, 1, size) for axis, size in enumerate(x.shape)]
            repeated = view(x, [0] * x.rank, [*whole, (None, 1, filters // op.groups)])
            x = Tensor(p.Reshape(), (repeated,), (*x.shape[:-1], filters), x.dtype)
        matrix = _with_bias(ops.reshape(kernel, (-1, filters)), bias or [ops.full((filters,), 0, x.dtype)])
        panels = _panels(matrix, self.target.lanes(x.dtype, filters))
        return Depthwise(tuple(window), op.strides, op.dilations), (x, panels)

    def chain(self, wide: Tensor, chain: Chain, depthwise: p.Primitive, taps: Tensor) -> Packed:
        assert isinstance(wide.op, p.Fused) and isinstance(wide.op.core, p.Conv)
        x, kernel, *bias = wide.inputs
        product, operands = self.conv(wide.op.core, x, kernel, bias, wide.shape, chain.tile)
        assert isinstance(product, Tiled) and isinstance(depthwise, Depthwise)
        product = replace(product, streams_weights=False)
        core = ExpandDepthwise(product, wide.op.formula, chain.padding, chain.padded_width, depthwise)
        return core, (*operands, taps)

    def winograd(self, size: int, x: Tensor, kernel: Tensor, bias: list[Tensor], shape: Shape) -> Packed:
        (batch, height, width, filters), channels, side = shape, x.shape[-1], size + 2
        where = (batch, dims.ceil_div(height, size), dims.ceil_div(width, size))
        x = _extended(x, (batch, where[1] * size + 2, where[2] * size + 2, channels))
        moves = [
            (0, 1, batch),
            (1, size, where[1]),
            (2, size, where[2]),
            (1, 1, side),
            (2, 1, side),
            (3, 1, channels),
        ]
        points = _kernel(InputTransform(size), [view(x, [0] * 4, moves)], (side * side, *where, channels))
        both_ways = ops.constant(np.kron(filter_transform(size), filter_transform(size)), x.dtype)
        matrices = ops.reshape(ops.matmul(both_ways, ops.reshape(kernel, (9, -1))), (-1, channels, filters))
        core, panels = self._tiled(matrices, where, 1, False)
        products = _kernel(core, [points, panels], (side * side, *where, filters))
        weights = precompute(weighting, [kernel, *(y for y in bias if y.is_static)], (channels + 1,), x.dtype)
        energies = _kernel(Energies(), [x, weights, points], x.shape[:-1])
        return OutputTransform(size), (energies, products, x, weights, kernel, *bias)

    def _for_pairs(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Where the CPU is to multiply pairs of bfloat16, `x` in those, and both with an even depth.

        A loop's state stays float32, or its rounding would build up from step to step.
        """
        if not (self.in_bfloat16 and self.target.has_bfloat16_dot and _is_worth_halving(weights)) or x.loop:
            return x, weights
        *window, channels, columns = map(dims.fixed, weights.shape)
        if channels < _MIN_PAIRED or columns < _MIN_PAIRED:
            return x, weights
        even = dims.round_up(channels, 2)
        return _extended(_in_bfloat16(x), (*x.shape[:-1], even)), _extended(weights, (*window, even, columns))

    def _tiled(
        self, matrix: Tensor, rows: Shape, depth_axes: int, biased: bool, tile: Tile | None = None
    ) -> tuple[Tiled, Tensor]:
        halves = self.in_bfloat16 and not tile and matrix.rank == 2 and _is_worth_halving(matrix, biased)
        tile = tile or choose_tile(
            self.target, matrix.dtype, dims.size(rows), matrix.shape[-1], in_pairs=halves
        )
        streams = self.is_large_model and matrix.is_static
        core = Tiled(tile, matrix.rank - 2, depth_axes, biased, streams_weights=streams)
        panels = _panels(matrix, tile.width)
        if not halves:
            return core, panels
        shape = (panels.shape[0], panels.shape[1] + biased, tile.width // 2)
        return replace(core, words="bfloat16"), precompute(
            bfloat16_words, [panels], shape, "int32", biased, tile.lanes
        )


def _positions(op: p.Conv, shape: Shape) -> list[tuple[int, int, Dim]]:
    return [(axis, step, shape[axis]) for axis, step in enumerate((1, *op.strides))]


def _taps(op: p.Conv, window: list[int]) -> list[tuple[int, int, Dim]]:
    return [(axis + 1, step, window[axis]) for axis, step in enumerate(op.dilations)]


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


def _kernel(core: p.Primitive, operands: list[Tensor], shape: Shape) -> Tensor:
    dtype = operands[0].dtype
    return Tensor(p.Fused(core, len(operands), Formula.identity(dtype)), tuple(operands), shape, dtype)


def _with_bias(matrix: Tensor, bias: list[Tensor]) -> Tensor:
    return ops.concat([ops.expand_dims(bias[0], 0), matrix], 0) if bias else matrix


def _extended(x: Tensor, shape: Shape) -> Tensor:
    """`x` with zeros after it, up to `shape`."""
    if x.shape == shape:
        return x
    if isinstance(x.op, p.Pad) and x.op.value == 0:
        return replace(x, shape=shape)
    return Tensor(p.Pad((0,) * x.rank, 0), (x,), shape, x.dtype)


def _panels(matrix: Tensor, width: int) -> Tensor:
    """matrix[..., k, column] as [..., panel, k, column within it], the last panel filled up with zeros."""
    *leading, depth, columns = matrix.shape
    count, last = dims.ceil_div(columns, width), matrix.rank - 1
    matrix = _extended(matrix, (*leading, depth, count * width))
    if not (matrix.is_static or _has_dense_rows(matrix)):
        matrix = copy(matrix)
    batch = [(axis, 1, size) for axis, size in enumerate(leading)]
    return view(
        matrix, [0] * matrix.rank, [*batch, (last, width, count), (last - 1, 1, depth), (last, 1, width)]
    )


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
