"""The plain kernels. Each function returns a body for `assemble` to compile.

`arrays` holds the core's operands, the formula's, and the result. `epilogue` applies the formula and stores.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastinfer.graph import primitives as p
from fastinfer.graph.oracle import identity_element
from fastinfer.util.record import Record

Function = Callable[..., Any]
Jit = Callable[[Function], Function]
Index = tuple[int, ...]


class Toolkit(Record):
    jit: Jit
    epilogue: Function
    number: Any  # the NumPy type of the first operand: without it Numba would compute in float64
    arity: int
    exp: Function
    add: Function = operator.add  # for a running sum, whose terms a device may regroup
    window: Index = ()  # the lengths of a reduction's axes, where the code is to be made for just these


@cache  # like the other helpers, so that Numba compiles it once for all kernels
def unraveller(jit: Jit, rank: int) -> Function:
    """`np.unravel_index` for shapes of one rank."""
    if rank == 0:
        return jit(lambda flat, shape: ())
    outer = unraveller(jit, rank - 1)
    return jit(lambda flat, shape: outer(flat // shape[-1], shape[:-1]) + (flat % shape[-1],))


def elementwise(op: None, kit: Toolkit) -> Function:
    epilogue = kit.epilogue

    def body(index: Index, arrays: Any) -> None:
        epilogue(index, 0, arrays)

    return body


def arange(op: p.Arange, kit: Toolkit) -> Function:
    epilogue = kit.epilogue

    def body(index: Index, arrays: Any) -> None:
        epilogue(index, arrays[0] + index[0], arrays)  # the start comes first, as a number

    return body


@cache
def bias_reader(jit: Jit, number: Any, is_given: bool) -> Function:
    zero = number(0)
    return jit((lambda column, arrays: arrays[2][column]) if is_given else lambda column, arrays: zero)


def matmul(op: p.MatMul, kit: Toolkit) -> Function:
    epilogue, bias = kit.epilogue, bias_reader(kit.jit, kit.number, kit.arity == 3)
    wrapping = kit.jit((lambda x: np.uint64(x)) if kit.number is np.int64 else lambda x: x)

    def body(index: Index, arrays: Any) -> None:
        row, matrix, column = arrays[0][index[:-1]], arrays[1][index[:-2]], index[-1]
        total = wrapping(bias(column, arrays))
        for k in range(len(row)):
            total += wrapping(row[k]) * wrapping(matrix[k, column])
        epilogue(index, total, arrays)

    return body


@cache
def pixel_finder(jit: Jit, strides: Index, dilations: Index) -> Function:
    """Gives the pixel that a tap of the window reads, for a position of the result."""
    if not strides:
        return jit(lambda position, tap: position[:1])
    outer, stride, dilation = pixel_finder(jit, strides[:-1], dilations[:-1]), strides[-1], dilations[-1]
    return jit(lambda at, tap: outer(at[:-1], tap[:-1]) + (at[-1] * stride + tap[-1] * dilation,))


def conv(op: p.Conv, kit: Toolkit) -> Function:
    epilogue, bias, groups = kit.epilogue, bias_reader(kit.jit, kit.number, kit.arity == 3), op.groups
    unravel, pixel_of = unraveller(kit.jit, len(op.strides)), pixel_finder(kit.jit, op.strides, op.dilations)

    def body(index: Index, arrays: Any) -> None:
        x, kernel, column = arrays[0], arrays[1], index[-1]
        channels, filters = kernel.shape[-2:]
        first_channel = column // (filters // groups) * channels
        total = bias(column, arrays)
        for number in range(kernel.size // (channels * filters)):
            tap = unravel(number, kernel.shape[:-2])
            pixel, matrix = x[pixel_of(index[:-1], tap)], kernel[tap]
            for k in range(channels):
                total += pixel[first_channel + k] * matrix[k, column]
        epilogue(index, total, arrays)

    return body


_COMBINERS: dict[str, Function] = {
    "sum": lambda a, b: a + b,
    "prod": lambda a, b: a * b,
    "max": lambda a, b: b if a < b or b != b else a,
    "min": lambda a, b: b if a > b or b != b else a,
}


def _wrapping(number: Any) -> Any:
    """The type in which to add and multiply such numbers. In Numba, an int64 must not overflow."""
    return np.uint64 if number is np.int64 else number


@cache
def _folder(jit: Jit, kind: p.ReduceKind, number: Any, lengths: Index) -> Function:
    """A function that reduces axes of these lengths, where 0 stands for any.

    Each axis has its own total, which keeps a large sum accurate.
    """
    if not lengths:
        return jit(lambda element: element)
    number = _wrapping(number) if kind in ("sum", "prod") else number
    inner, combine, length = _folder(jit, kind, number, lengths[1:]), jit(_COMBINERS[kind]), lengths[0]
    empty = number(identity_element(kind, number(0).dtype.name))

    def fold(x: Any) -> Any:
        total = empty
        for i in range(length or len(x)):
            total = number(combine(total, number(inner(x[i]))))
        return total

    return jit(fold)


def reduce(op: p.Reduce, kit: Toolkit) -> Function:
    if op.kind in ("argmax", "argmin"):
        return _position(op.kind == "argmax", kit)
    epilogue, fold = kit.epilogue, _folder(kit.jit, op.kind, kit.number, kit.window or (0,) * op.count)

    def body(index: Index, arrays: Any) -> None:
        epilogue(index, fold(arrays[0][index]), arrays)

    return body


def _position(of_largest: bool, kit: Toolkit) -> Function:
    epilogue, worst = (
        kit.epilogue,
        kit.number(identity_element("max" if of_largest else "min", kit.number.__name__)),
    )

    def body(index: Index, arrays: Any) -> None:
        x, best, position = arrays[0][index], worst, 0
        for i in range(len(x)):
            if x[i] > best if of_largest else x[i] < best:
                best, position = x[i], i
        epilogue(index, position, arrays)

    return body


def gather(op: p.Gather, kit: Toolkit) -> Function:
    epilogue = kit.epilogue

    def body(index: Index, arrays: Any) -> None:
        choices = arrays[0][index]  # `layouts` has made the gathered axis an extra, last one
        epilogue(index, choices[min(max(int(arrays[1][index]), 0), len(choices) - 1)], arrays)

    return body


def search(op: p.SearchSorted, kit: Toolkit) -> Function:
    epilogue = kit.epilogue

    def body(index: Index, arrays: Any) -> None:
        x, table = arrays[0][index], arrays[1]
        low, high = 0, len(table)
        while low < high:
            middle = (low + high) // 2
            if x < table[middle]:
                high = middle
            else:
                low = middle + 1
        epilogue(index, low, arrays)

    return body


# These compute a whole row of the result for each index.


def softmax(op: p.Softmax, kit: Toolkit) -> Function:
    epilogue, exp, add = kit.epilogue, kit.exp, kit.add
    zero, lowest = kit.number(0), kit.number(-math.inf)

    def body(row: Index, arrays: Any) -> None:
        x, largest, total = arrays[0][row], lowest, zero
        for i in range(len(x)):
            largest = max(largest, x[i])
        for i in range(len(x)):
            total = add(total, exp(x[i] - largest))
        for i in range(len(x)):
            epilogue(row + (i,), exp(x[i] - largest) / total, arrays)

    return body


def standardize(op: p.Standardize, kit: Toolkit) -> Function:
    epilogue, number, add = kit.epilogue, kit.number, kit.add
    centred, epsilon = op.centred, number(op.epsilon)

    def body(row: Index, arrays: Any) -> None:
        x, mean, variance = arrays[0][row], number(0), number(0)
        if centred:
            for i in range(len(x)):
                mean = add(mean, x[i])
            mean /= number(len(x))
        for i in range(len(x)):
            variance = add(variance, (x[i] - mean) * (x[i] - mean))
        deviation = math.sqrt(variance / number(len(x)) + epsilon)
        for i in range(len(x)):
            epilogue(row + (i,), (x[i] - mean) / deviation, arrays)

    return body


def cumsum(op: p.CumSum, kit: Toolkit) -> Function:
    epilogue, number = kit.epilogue, _wrapping(kit.number)

    def body(row: Index, arrays: Any) -> None:
        x, total = arrays[0][row], number(0)
        for i in range(len(x)):
            total = number(total + number(x[i]))
            epilogue(row + (i,), total, arrays)

    return body


def argsort(op: p.Argsort, kit: Toolkit) -> Function:
    """A heap sort within the result, since it needs no other memory. No formula is fused to it."""

    def _follows(x: Any, i: int, j: int) -> Any:
        if x[i] == x[j] or (x[i] != x[i] and x[j] != x[j]):
            return i > j
        return x[i] < x[j] or x[j] != x[j]

    follows = kit.jit(_follows)

    def _sink(x: Any, heap: Any, node: int, size: int) -> None:
        while 2 * node + 1 < size:
            child = 2 * node + 1
            if child + 1 < size and follows(x, heap[child + 1], heap[child]):
                child += 1
            if follows(x, heap[node], heap[child]):
                return
            heap[node], heap[child] = heap[child], heap[node]
            node = child

    sink = kit.jit(_sink)

    def body(row: Index, arrays: Any) -> None:
        x, heap = arrays[0][row], arrays[-1][row]
        for i in range(len(x)):
            heap[i] = i
        for node in range(len(x) // 2 - 1, -1, -1):
            sink(x, heap, node, len(x))
        for size in range(len(x) - 1, 0, -1):
            heap[0], heap[size] = heap[size], heap[0]
            sink(x, heap, 0, size)

    return body


def user_kernel(op: p.UserKernel, kit: Toolkit) -> Function:
    from fastinfer.kernels import user_functions  # it imports Numba, which a GPU's plan must not

    fails, operands = user_functions.fails(op), _row_picker(kit.jit, op.has_rows)

    def body(row: Index, arrays: Any) -> None:
        result = arrays[-1][row]
        result[:] = 0
        if fails(operands(row, arrays) + (result[:-1],)):
            result[-1] = 1

    return body


def _row_picker(jit: Jit, has_rows: tuple[bool, ...]) -> Function:
    if not has_rows:
        return jit(lambda row, arrays: ())
    earlier, last = _row_picker(jit, has_rows[:-1]), len(has_rows) - 1
    if has_rows[-1]:
        return jit(lambda row, arrays: earlier(row, arrays) + (arrays[last][row],))
    return jit(lambda row, arrays: earlier(row, arrays) + (arrays[last],))


BODIES: dict[type, Callable[[Any, Toolkit], Function]] = {
    type(None): elementwise,
    p.Arange: arange,
    p.MatMul: matmul,
    p.Conv: conv,
    p.Reduce: reduce,
    p.Gather: gather,
    p.SearchSorted: search,
    p.Softmax: softmax,
    p.Standardize: standardize,
    p.CumSum: cumsum,
    p.Argsort: argsort,
    p.UserKernel: user_kernel,
}
