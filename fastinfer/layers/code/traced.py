"""The tensor that a user's function sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from fastinfer.formats.writer import KERAS_3
from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Dim, Symbolic
from fastinfer.graph.tensor import DTYPES, Tensor
from fastinfer.layers.code.applying import apply
from fastinfer.layers.code.kernel_options import kernel_primitive
from fastinfer.lowering.call import LayerCall
from fastinfer.util.nest import flatten, map_structure

_CALL: ContextVar[LayerCall] = ContextVar("call")


@contextmanager
def tracing(call: LayerCall) -> Iterator[None]:
    """Meanwhile, this thread's operations are the work of `call`."""
    token = _CALL.set(call)
    try:
        yield
    finally:
        _CALL.reset(token)


def current_call() -> LayerCall:
    if (call := _CALL.get(None)) is None:
        raise TypeError("fastinfer.ops works only in a function of custom_objects, while its model loads")
    return call


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Traced]:
    def method(self: Traced, *others: Any) -> Traced:
        if self._tensor.is_float and name != "getitem":  # as in TensorFlow, NumPy's float64 widens nothing
            others = tuple(x.astype(self.dtype) if _is_float_array(x) else x for x in others)
        if name != "getitem":  # as in NumPy, and unlike in some of `keras.ops`, nor does a Python number
            others = tuple(np.array(x, self.dtype) if _fits(x, self.dtype) else x for x in others)
        result: Traced = run(name, *((*others, self) if is_reflected else (self, *others)))
        return result

    return method


def _is_float_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def _fits(x: Any, dtype: str) -> bool:
    """Whether `x` is a Python number of the kind and in the range of `dtype`."""
    if dtype.startswith("float"):
        return type(x) in (int, float)
    return type(x) is int and dtype != "bool" and np.iinfo(dtype).min <= x <= np.iinfo(dtype).max


class Traced:
    """It has NumPy's operators and basic indexing, but no values: they record what is to be computed."""

    __array_ufunc__ = None  # so that `array * tensor` comes here

    def __init__(self, tensor: Tensor, mask: Tensor | None = None) -> None:
        self._tensor, self._mask = tensor, mask

    @property
    def shape(self) -> tuple[Any, ...]:
        """A size that the model leaves open, such as the batch's, is a symbol with integer arithmetic."""
        return self._tensor.shape

    @property
    def ndim(self) -> int:
        return self._tensor.rank

    @property
    def dtype(self) -> str:
        return self._tensor.dtype

    def __repr__(self) -> str:
        return f"<fastinfer tensor {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value yet, so it cannot decide an `if`: use ops.where")

    def __array__(self, *_: object, **__: object) -> Any:
        raise TypeError("a tensor has no value yet, so NumPy and Keras cannot take it")

    __iter__ = None  # or Python would index it until it fails
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __or__, __xor__, __invert__ = map(_operator, ("and", "or", "xor", "invert"))
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __pos__, __neg__, __abs__, __getitem__ = map(_operator, ("identity", "negative", "abs", "getitem"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__


def wrapped(structure: Any) -> Any:
    return map_structure(lambda x: Traced(x) if isinstance(x, Tensor) else x, structure)


def unwrapped(structure: Any) -> Any:
    return map_structure(lambda x: x._tensor if isinstance(x, Traced) else x, structure)


def run(name: str, *operands: Any, **settings: Any) -> Any:
    """An operation, with the meaning that it has in `keras.ops`."""
    plain = map_structure(lambda x: x.item() if isinstance(x, np.generic) else x, unwrapped(operands))
    if name not in ("getitem", "expand_dims"):  # a size may serve as a number
        plain = [ops.cast(x, "int32") if isinstance(x, Symbolic) else x for x in plain]
    if name == "getitem" and isinstance(plain[1], list):
        raise TypeError("a list cannot index a tensor: use ops.take")
    if name == "getitem" and any(type(x) is bool for x in flatten(plain[1])):
        raise TypeError("True and False cannot index a tensor")
    return wrapped(apply(current_call(), KERAS_3, name, *plain, **settings))


def run_kernel(
    call: LayerCall, function: Any, operands: Sequence[Any], shape: Sequence[Dim], dtype: str
) -> Tensor:
    if not (
        hasattr(function, "py_func") and all(isinstance(x, Tensor) for x in operands) and dtype in DTYPES
    ):
        raise call.unsupported("a kernel is a numba.njit function of tensors, with a result of a plain dtype")
    has_rows = tuple(x.shape[:1] == (dims.BATCH,) for x in operands)
    if not (any(has_rows) and shape) or not all(
        x.rank > is_batch for x, is_batch in zip(operands, has_rows, strict=True)
    ):
        raise call.unsupported(
            "a kernel needs an input with the batch axis, and each row must have an axis too"
        )
    if any(x.loop for x in operands):
        raise call.unsupported("a kernel cannot run within a recurrent layer")
    arrays = [(x.dtype, x.rank - is_batch) for x, is_batch in zip(operands, has_rows, strict=True)]
    op = kernel_primitive(call, function, has_rows, [*arrays, (dtype, len(shape))])
    flagged = Tensor(op, tuple(operands), (dims.BATCH, shape[0] + 1, *shape[1:]), dtype)
    result, flags = ops.slice_axis(flagged, 1, 0, shape[0]), ops.slice_axis(flagged, 1, shape[0], None)
    causes = "an index was out of bounds, it divided by zero, or it raised an error"
    return ops.check(result, ops.cast(flags, "bool"), f"the kernel {op.function.__name__} failed: {causes}")
