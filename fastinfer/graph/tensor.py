"""The node of a graph, with NumPy's operators."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape, Symbolic, surely_at_least
from fastinfer.graph.formula import COMPARISONS

DTYPES = ("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "float32", "float64")


class ShapeError(ValueError):
    """Operands that cannot fit together, whatever the run-time sizes."""


_WATCH: ContextVar[Callable[[Tensor], None] | None] = ContextVar("watch", default=None)


@contextmanager
def watching(watch: Callable[[Tensor], None]) -> Iterator[None]:
    """Shows `watch` each tensor that this thread makes meanwhile."""
    token = _WATCH.set(watch)
    try:
        yield
    finally:
        _WATCH.reset(token)


@dataclass(eq=False, repr=False)
class Tensor:
    """The result of one primitive. `==` is identity; for the elementwise test there is `ops.equal`."""

    op: p.Primitive
    inputs: tuple[Tensor, ...]
    shape: Shape
    dtype: str
    layers: tuple[str, ...] = ()  # the names of the layers whose work this is, for messages and profiles
    is_static: bool = field(init=False)  # known once the weights are, so computed at load time
    loop: p.Loop | None = field(init=False)  # the loop whose body it belongs to

    __array_ufunc__ = None  # so that `array * tensor` comes here

    def __post_init__(self) -> None:
        loop, is_static = None, True
        for x in self.inputs:
            loop, is_static = loop or x.loop, is_static and x.is_static
        if isinstance(self.op, p.Current | p.Carry):
            loop = self.op.loop
        self.loop = None if isinstance(self.op, p.Scan) else loop
        self.is_static = is_static and self.op.may_be_static and not self._has_open_sizes()
        if watch := _WATCH.get():
            watch(self)

    def _has_open_sizes(self) -> bool:
        return any(isinstance(dim, Symbolic) for dim in (*self.shape, *self.op.sizes()))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def with_inputs(self, inputs: Iterable[Tensor]) -> Tensor:
        inputs = tuple(inputs)
        return self if inputs == self.inputs else Tensor(self.op, inputs, self.shape, self.dtype, self.layers)

    def carries(self) -> list[tuple[Tensor, Tensor]]:
        """Each carry of a `Scan`, with its next value."""
        half = len(self.inputs) // 2
        return list(zip(self.inputs[:half], self.inputs[half:], strict=True))

    def __repr__(self) -> str:
        return f"{type(self.op).__name__} {self.dtype}{list(self.shape)}"

    def __bool__(self) -> bool:
        raise TypeError("a graph tensor has no truth value")

    def __add__(self, other: Operand) -> Tensor:
        return elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise("subtract", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise("multiply", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return elementwise("multiply", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return elementwise("divide", other, self)

    def __neg__(self) -> Tensor:
        return elementwise("negative", self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return elementwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise("less_equal", other, self)

    def __and__(self, other: Operand) -> Tensor:
        return elementwise("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return elementwise("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return elementwise("xor", self, other)

    def __invert__(self) -> Tensor:
        return elementwise("xor", self, True if self.dtype == "bool" else -1)


Operand: TypeAlias = "Tensor | Symbolic | float | np.ndarray[Any, Any]"

_TAKE_ANY_NUMBER = {"add", "subtract", "multiply", "remainder", "negative", "abs", "maximum", "minimum"}
_TAKE_INTEGERS = {"and", "or", "xor", "shift_right", "floor_divide"}
_TAKE_BOOLEANS = {"and", "or", "xor", "equal", "not_equal", "where"}


def constant(value: Any, dtype: str) -> Tensor:
    given = np.asarray(value)
    array = given.astype(_known(dtype))
    is_rounded = dtype == "float32" and given.dtype == "float64"
    return Tensor(p.Constant(array, given if is_rounded else None), (), array.shape, dtype)


def precompute(
    function: Callable[..., Any], operands: Sequence[Tensor], shape: Shape, dtype: str, *settings: Hashable
) -> Tensor:
    assert all(x.is_static for x in operands)
    return Tensor(p.Precompute(function, settings), tuple(operands), shape, dtype)


def cast(x: Operand, dtype: str) -> Tensor:
    """`x` as a tensor of `dtype`. Floats become integers by truncation."""
    if isinstance(x, Symbolic):
        x = Tensor(p.Reshape(), (Tensor(p.Arange(x), (), (1,), "int64"),), (), "int64")
    if not isinstance(x, Tensor):
        return constant(x, dtype)
    return x if x.dtype == dtype else Tensor(p.Elementwise("cast"), (x,), x.shape, _known(dtype))


def elementwise(function: str, *operands: Operand) -> Tensor:
    """Applies a scalar function. Tensors must agree in dtype; numbers, arrays and sizes take theirs."""
    conditions = [cast(operands[0], "bool")] if function == "where" else []
    values = operands[len(conditions) :]
    dtypes = {x.dtype for x in values if isinstance(x, Tensor)}
    if len(dtypes) != 1:
        raise ShapeError(f"{function} needs operands of one dtype, not {sorted(dtypes)}")
    dtype = dtypes.pop()
    if not _accepts(function, dtype):
        raise ShapeError(f"{function} does not take {dtype}")
    inputs = [*conditions, *(cast(x, dtype) for x in values)]
    shape, inputs = broadcast_shape(inputs, [x.shape for x in inputs])
    return Tensor(p.Elementwise(function), tuple(inputs), shape, "bool" if function in COMPARISONS else dtype)


def broadcast_shape(tensors: Sequence[Tensor], shapes: Sequence[Shape]) -> tuple[Shape, list[Tensor]]:
    """The shape that `shapes` broadcast to, and `tensors` with the run-time conditions which that needs."""
    whole, *rest = [shape for shape in shapes if shape] or [()]
    if all(shape == whole for shape in rest):  # the usual case, and a large part of the time to load
        return whole, list(tensors)
    first, *others = tensors
    shape: list[Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        dims = [each[axis] for each in shapes if len(each) >= -axis and each[axis] != 1] or [1]
        shape.append(min(dims, key=lambda dim: isinstance(dim, Symbolic)))
        for dim in dims:
            first = require(first, dim, "==", shape[-1], "the sizes of its operands differ")
    return tuple(shape), [first, *others]


def require(x: Tensor, left: Dim, relation: Literal["==", ">="], right: Dim, message: str) -> Tensor:
    """`x`, on a condition between sizes: tested now if it can be, and otherwise at each call."""
    if left == right or (relation == ">=" and surely_at_least(left, right)):
        return x
    if isinstance(left - right, int):
        raise ShapeError(f"{message} (needs {left} {relation} {right})")
    return Tensor(p.Require(left, relation, right, message), (x,), x.shape, x.dtype)


def _accepts(function: str, dtype: str) -> bool:
    if dtype == "bool":
        return function in _TAKE_BOOLEANS
    if function in _TAKE_ANY_NUMBER or function in COMPARISONS or function == "where":
        return True
    return dtype.startswith("float") != (function in _TAKE_INTEGERS)


def _known(dtype: str) -> str:
    if dtype not in DTYPES:
        raise ShapeError(f"tensors of dtype {dtype} cannot be computed with")
    return dtype
