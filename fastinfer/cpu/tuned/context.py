"""The start of every tuned kernel: its arrays, its share of the work, and its fused epilogue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastinfer.cpu.vector import Builder, Index, Pointer, Value
from fastinfer.cpu.vector.math import evaluate
from fastinfer.graph import dims
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.formula import Formula
from fastinfer.schedule.places import Layout, merge_axes
from fastinfer.schedule.program import Kernel
from fastinfer.util.record import Record

FRACTION_BITS = 16  # a thread's share of a kernel runs from one fraction to another, in units of 2⁻¹⁶


class Array(Record):
    pointer: Pointer
    layout: Layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    def offset(self, coordinates: Sequence[Index]) -> Index:
        """Of the first element that has these leading coordinates."""
        return sum(x * stride for x, stride in zip(coordinates, self.strides, strict=False))

    def row(self, offset: Index) -> Row:
        return Row(self.pointer + offset, self.strides[-1] if self.strides else 0)


class Row(Record):
    """The last axis of an array."""

    start: Pointer
    stride: Dim

    def at(self, column: Index) -> Pointer:
        return self.start + column * self.stride

    def load(self, column: Index, lanes: int, count: Index) -> Value:
        return self.at(column).load(lanes, count, self.stride)


class KernelContext:
    """The arrays and the formula of the kernel that is being emitted."""

    def __init__(
        self, code: Builder, formula: Formula, operands: list[Array], epilogue: list[Array], is_parallel: bool
    ) -> None:
        # `operands` are the core's. `epilogue` has the formula's own operands, and last the result.
        self.code, self.formula, self.operands, self._is_parallel = code, formula, operands, is_parallel
        self.shape = epilogue[-1].shape or (1,)
        self.epilogue = [replace(x, layout=x.layout.broadcast_to(self.shape)) for x in epilogue]
        self.lanes = min(code.target.lanes(x.layout.dtype) for x in (*operands, *epilogue))

    @staticmethod
    def of(code: Builder, kernel: Kernel, is_parallel: bool) -> KernelContext:
        """The context of the function `void kernel(int64 *arguments, int64 from, int64 to)`.

        The arguments are a pointer for each operand and for the result, and then the kernel's symbols.
        """
        (arguments,), layouts, arity = code.pointers, [*kernel.operands, kernel.result], kernel.op.arity
        arrays = [Array((arguments + i).load_pointer(each.dtype), each) for i, each in enumerate(layouts)]
        code.symbols = {name: (arguments + i).load() for i, name in enumerate(kernel.symbols, len(arrays))}
        return KernelContext(code, kernel.op.formula, arrays[:arity], arrays[arity:], is_parallel)

    def lanes_for(self, length: Dim) -> int:
        return min(self.lanes, self.code.target.lanes("float32", length))

    def thread_range(self, count: Index) -> tuple[Index, Index]:
        """The part of `range(count)` that this call is to do."""
        if not self._is_parallel:
            return 0, count
        begin, end = (fraction * count >> FRACTION_BITS for fraction in self.code.scalars)
        return begin, end

    def epilogue_rows(self, offsets: Sequence[Index]) -> list[Row]:
        return [array.row(offset) for array, offset in zip(self.epilogue, offsets, strict=True)]

    def store(
        self, core: Value | None, rows: Sequence[Row], column: Index, count: Index, lanes: int = 0
    ) -> None:
        """Applies the formula to a vector of the core's results, and stores it. `rows` are of `epilogue`."""
        lanes = lanes if core is None else core.lanes
        *extras, result = rows
        operands = [row.load(column, lanes, count) for row in extras]
        value = evaluate(self.code, self.formula, operands if core is None else [core, *operands], lanes)
        result.at(column).store(value, count)

    def each_row(self, *arrays: Array) -> Iterator[tuple[list[Index], list[Row]]]:
        """Loops over this thread's rows of the result: the offsets in `arrays`, and the epilogue's rows."""
        leading = len(self.shape) - 1
        nest = LoopNest(self.code, self.shape[:-1], [x.strides[:leading] for x in (*arrays, *self.epilogue)])
        for offsets in nest.between(*self.thread_range(nest.count)):
            yield offsets[: len(arrays)], self.epilogue_rows(offsets[len(arrays) :])


class LoopNest:
    """Counts through the positions of a shape, and gives each one's offset in several arrays."""

    def __init__(self, code: Builder, shape: Shape, strides: Sequence[Shape]) -> None:
        self.code, self.count = code, dims.size(shape)
        self.sizes, self.strides = merge_axes(shape, strides)

    def coordinates(self, position: Index) -> list[Index]:
        return coordinates(self.code, position, self.sizes)

    def offsets(self, position: Index) -> list[Index]:
        return self._offsets(self.coordinates(position))

    def _offsets(self, coordinates: Sequence[Index]) -> list[Index]:
        return [
            sum(x * stride for x, stride in zip(coordinates, strides, strict=True) if stride != 0)
            for strides in self.strides
        ]

    def between(self, begin: Index, end: Index) -> Iterator[list[Index]]:
        """Loops over the positions from `begin` to `end`. It divides only when the innermost axis wraps."""
        if len(self.sizes) <= 1:
            yield from map(self.offsets, self.code.loop(begin, end))
            return
        position = self.code.variable(self.code.value(begin))
        with self.code.while_below(position, end) as first:
            *leading, start = self.coordinates(first)
            run = self.code.minimum(end - first, self.sizes[-1] - start)
            for inner in self.code.loop(start, start + run):
                yield self._offsets([*leading, inner])
            position.value = first + run

    def numbered(self, begin: Index, end: Index) -> Iterator[tuple[Value, list[Index]]]:
        """Loops like `enumerate(self.between(begin, end))`."""
        number = self.code.variable(self.code.constant(0))
        for offsets in self.between(begin, end):
            yield number.value, offsets
            number.value += 1

    def nested(self, axes: int) -> Iterator[list[Index]]:
        """Plain nested loops over the first `axes` axes."""
        if axes == 0:
            yield [0] * len(self.strides)
            return
        for offsets in self.nested(axes - 1):
            for i in self.code.loop(0, self.sizes[axes - 1]):
                yield [
                    offset + i * each[axes - 1] for offset, each in zip(offsets, self.strides, strict=True)
                ]


def coordinates(code: Builder, position: Index, shape: Shape) -> list[Index]:
    """Of the element at this position, counted in C order."""
    found: list[Index] = []
    for size in shape[:0:-1]:
        if isinstance(position, int) and (isinstance(size, int) or position == 0):
            position, coordinate = divmod(position, size) if isinstance(size, int) else (0, 0)
            found.append(coordinate)
        else:
            position, remainder = code.value(position).divmod(size)
            found.append(remainder)
    return [position, *found[::-1]] if shape else []


def strip_mine(code: Builder, length: Index, width: int) -> Iterator[tuple[Index, Index]]:
    """Loops over (start, count) for the whole strips of `length`, and then for a partial one."""
    rest = length % width if isinstance(length, int) else code.value(length).divmod(width)[1]
    for start in code.loop(0, length - rest, width):
        yield start, width
    if isinstance(rest, Value):
        with code.if_then(rest > 0):
            yield length - rest, rest
    elif rest:
        yield length - rest, rest
