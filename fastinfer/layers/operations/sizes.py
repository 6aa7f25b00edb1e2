"""Run-time sizes as values, as in `tf.reshape(x, [tf.shape(x)[0], -1])`.

`tf.shape` gives an ordinary small tensor, so every operation works on it. Where sizes are needed, the
few steps that led to such a tensor are replayed on symbolic dimensions.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Symbolic
from fastinfer.graph.graph import toposort
from fastinfer.graph.oracle import Oracle
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.call import LayerCall
from fastinfer.util.nest import flatten

_Values: TypeAlias = NDArray[np.object_]  # of `Dim`s, or of any numbers if none is symbolic

_MOST_SIZES = 64  # a longer tensor is data, and not worth replaying
_SIZE_DTYPES = ("int32", "int64")
_ON_DIMS: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "cast": lambda size: size,
    "floor_divide": operator.floordiv,
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "multiply": operator.mul,
    "negative": operator.neg,
    "remainder": operator.mod,
    "subtract": operator.sub,
}


@dataclass(frozen=True)
class _Ratio:
    """A float that is an exact fraction of open sizes, as in `tf.cast(height, "float32") * 0.5`."""

    numerator: Dim
    denominator: int


_OPEN = (Symbolic, _Ratio)


def from_sizes(sizes: Sequence[Dim], dtype: str) -> Tensor:
    if not dims.symbols_in(*sizes):
        return ops.constant(sizes, dtype)
    return ops.stack([ops.cast(size, dtype) for size in sizes], 0)


def as_sizes(call: LayerCall, operand: Any) -> Any:
    """`operand` as a `Dim` or nested lists of them, whichever mix of numbers and tensors it is."""
    if isinstance(operand, Tensor):
        if (values := _replay(operand)) is None:
            raise call.unsupported("a size, axis or position depends on the values of a tensor")
        operand = values
    if isinstance(operand, np.ndarray):
        operand = operand.tolist()
    if isinstance(operand, list | tuple):
        return [as_sizes(call, item) for item in operand]
    return operand if operand is None or isinstance(operand, Symbolic) else operator.index(operand)


def as_integers(call: LayerCall, operand: Any) -> Any:
    """Like `as_sizes`, for what must be known when the model is loaded."""
    sizes = as_sizes(call, operand)
    if any(isinstance(size, Symbolic) for size in np.array(sizes, object).flat):
        raise call.unsupported("an axis, step or count depends on a size that the model leaves open")
    return sizes


def known_values(x: Tensor) -> Any:
    """The values of a small tensor as nested lists, or None unless the config alone settles them."""
    values = _replay(x)
    return None if values is None or any(isinstance(each, _OPEN) for each in values.flat) else values.tolist()


def whole_size(operand: Any) -> Dim | None:
    """The size that a scalar stands for, even if it has been cast to a float. None if it is no size."""
    values = _replay(operand) if isinstance(operand, Tensor) else np.array(operand, object)
    size = None if values is None else values.item()
    if isinstance(size, _Ratio):
        return size.numerator if size.denominator == 1 else None
    return size if isinstance(size, Symbolic) else int(size) if size is not None and size % 1 == 0 else None


def depends_on_values(operand: Any) -> bool:
    """Whether `as_sizes` would refuse it."""
    return any(isinstance(x, Tensor) and _replay(x) is None for x in flatten(operand))


def simplified(x: Any) -> Any:
    """A tensor of sizes, rebuilt so that it depends only on those in it. Anything else is kept."""
    if not isinstance(x, Tensor) or x.dtype not in _SIZE_DTYPES or (values := _replay(x)) is None:
        return x
    return ops.reshape(from_sizes(values.ravel().tolist(), x.dtype), x.shape)


def _replay(x: Tensor) -> _Values | None:
    known: dict[Tensor, _Values] = {}
    for tensor in toposort([x], descend=_is_small):
        values = _step(tensor, [known[each] for each in tensor.inputs]) if _is_small(tensor) else None
        if values is None:
            return None
        known[tensor] = np.array(values, object)
    return known[x]


def _is_small(x: Tensor) -> bool:
    size = dims.size(x.shape)
    return isinstance(size, int) and size <= _MOST_SIZES and not isinstance(x.op, p.Weight | p.State | p.Scan)


def _step(x: Tensor, operands: list[_Values]) -> Any:
    """The values of `x`, or None where they are not a function of sizes."""
    shape = [dims.fixed(size) for size in x.shape]
    match x.op:
        case p.Arange(start):
            return [start + i for i in range(shape[0])]
        case p.Reshape():
            return operands[0].reshape(shape)
        case p.Concat(axis):
            return np.concatenate(operands, axis)
        case p.Pad(before, value) if not dims.symbols_in(*before):
            padded = np.full(shape, np.array(value, x.dtype).item(), object)
            corners = zip(map(dims.fixed, before), operands[0].shape, strict=True)
            padded[tuple(slice(start, start + size) for start, size in corners)] = operands[0]
            return padded
        case p.Check():
            return None if operands[1].any() else operands[0]
        case p.Require():
            return None
    if not any(isinstance(value, _OPEN) for values in operands for value in values.flat):
        return _compute(x, operands)
    match x.op:
        case p.Elementwise("where") if not any(isinstance(each, _OPEN) for each in operands[0].flat):
            return np.where(operands[0].astype(bool), *operands[1:])
        case p.Elementwise(function) if x.is_float or x.inputs[0].is_float:
            values = np.array(
                np.frompyfunc(partial(_on_ratios, function, x.dtype), len(operands), 1)(*operands)
            )
            return None if any(each is None for each in values.flat) else values
        case p.Elementwise(function) if function in _ON_DIMS and x.dtype in _SIZE_DTYPES:
            return np.frompyfunc(_ON_DIMS[function], len(operands), 1)(*operands)
        case p.Reduce("sum" | "prod" as kind, count):
            return (np.sum if kind == "sum" else np.prod)(operands[0], tuple(range(-count, 0)))
        case p.Reduce("max" | "min" as kind, 1) if x.dtype in _SIZE_DTYPES:
            return np.frompyfunc(dims.maximum if kind == "max" else dims.minimum, 2, 1).reduce(
                operands[0], -1
            )
        case p.View() | p.Gather() if not any(
            isinstance(i, Symbolic) for each in operands[1:] for i in each.flat
        ):
            positions = np.arange(operands[0].size).reshape(operands[0].shape)
            moved = _compute(x, [positions, *operands[1:]])
            return None if moved is None else operands[0].ravel()[moved]
    return None


def _on_ratios(function: str, dtype: str, value: Any, factor: Any = 1) -> _Ratio | Dim | None:
    """One step on floats, or None unless rounding cannot change the whole number that comes of it."""
    if function == "multiply" and isinstance(factor, _OPEN):
        value, factor = factor, value
    x, by = _exactly(value), _exactly(factor)
    if x is None or by is None or not isinstance(by.numerator, int) or by.numerator < 1:
        return None
    match function:
        case "cast" if dtype.startswith("float"):
            return x
        case "cast" if dtype in _SIZE_DTYPES and (x.denominator == 1 or dims.surely_at_least(x.numerator, 0)):
            return x.numerator // x.denominator
        case "floor" | "ceil":
            return _Ratio((x.numerator + (x.denominator - 1) * (function == "ceil")) // x.denominator, 1)
        # A float holds a fraction exactly only if its denominator is a power of two.
        case "multiply" if x.denominator.bit_count() == 1:
            return _Ratio(x.numerator * by.numerator, x.denominator * by.denominator)
        case "divide" if x.denominator.bit_count() == 1:
            return _Ratio(x.numerator * by.denominator, x.denominator * by.numerator)
    return None


def _exactly(value: Any) -> _Ratio | None:
    """None for a float with many digits, such as 0.1, whose products are rounded."""
    if isinstance(value, _OPEN):
        return value if isinstance(value, _Ratio) else _Ratio(value, 1)
    return _Ratio(*float(value).as_integer_ratio()) if value * 64 % 1 == 0 else None


def _compute(x: Tensor, operands: Sequence[NDArray[Any]]) -> NDArray[Any] | None:
    constants = (ops.constant(values, each.dtype) for values, each in zip(operands, x.inputs, strict=True))
    alone = Tensor(x.op, tuple(constants), x.shape, x.dtype)
    return next(Oracle().values([alone])) if alone.is_static else None
