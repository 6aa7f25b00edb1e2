"""Constants to tensors, and tensors to the dtype in which an operation computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastinfer.formats import Writer
from fastinfer.graph import ops
from fastinfer.graph.tensor import DTYPES, Tensor
from fastinfer.layers.operations.sizes import as_integers
from fastinfer.lowering.call import LayerCall, Masked, axis_list
from fastinfer.lowering.dtypes import HALVES, common_dtype, quotient_dtype
from fastinfer.util.nest import flatten

_DEFAULT_DTYPES = {"b": "bool", "i": "int32", "u": "int32", "f": "float32"}  # by NumPy's kind


def tensor(operand: Any, dtype: str | None = None) -> Tensor:
    """`operand` as a tensor. It may be a number, an array, or nested lists of numbers and tensors."""
    if isinstance(operand, Tensor):
        return ops.cast(operand, dtype or operand.dtype)
    if inside := [x for x in flatten(operand) if isinstance(x, Tensor)]:
        return ops.stack([tensor(item, dtype or inside[0].dtype) for item in operand], 0)
    if any(
        x is None or isinstance(x, str | bytes) for x in flatten(operand)
    ):  # NumPy would make numbers of them
        raise TypeError("an operand is not a number")
    return ops.constant(operand, dtype or _dtype_of(operand))


def promoted(call: LayerCall, *operands: Any) -> list[Tensor]:
    """The operands as tensors of one dtype."""
    dtype = _common_dtype(call, operands)
    return [tensor(x, dtype) for x in operands]


def promoted_to_floats(call: LayerCall, *operands: Any) -> list[Tensor]:
    """Like `promoted`, for a function of real numbers."""
    if not call.writer.has_keras_ops:
        return [ops.cast(x, quotient_dtype(x.dtype)) for x in promoted(call, *operands)]
    dtype = _float_dtype(call, _common_dtype(call, operands))
    return [tensor(x, dtype) for x in operands]  # at once, or the 256 of `pixels / 256` would be a uint8


def with_own_dtype(call: LayerCall, operand: Any) -> Any:
    """For where Keras 3 gives a number 32 bits, and not the dtype of the tensor beside it."""
    if not call.writer.has_keras_ops or type(operand) not in (int, float):
        return operand
    if isinstance(operand, float):
        return np.array(operand, "float32")
    return np.array(operand, "int32" if -(2**31) <= operand < 2**31 else "int64")


def _common_dtype(call: LayerCall, operands: Sequence[Any]) -> str:
    if not call.writer.has_keras_ops:  # TensorFlow gives every constant the dtype of the tensors beside it
        deciding = [x for x in flatten(operands) if isinstance(x, Tensor)]
    else:  # Keras 3 does so only for Python's numbers, and not if they are of a higher kind
        deciding = [x for x in operands if not isinstance(x, int | float)]
    dtype = common_dtype(call.writer, map(_dtype_of, deciding or operands))
    if call.writer.has_keras_ops:
        for number in (x for x in operands if type(x) in (int, float)):
            if dtype == "bool" or (isinstance(number, float) and not dtype.startswith("float")):
                dtype = _dtype_of(number)
    if any(isinstance(x, np.ndarray) and x.dtype == np.float32 for x in deciding):
        call.half = None
    return dtype


def floating(call: LayerCall, operand: Any) -> Tensor:
    """`operand` in the dtype in which a function of real numbers takes it."""
    x = tensor(operand)
    return ops.cast(x, _float_dtype(call, x.dtype))


def _float_dtype(call: LayerCall, dtype: str) -> str:
    if dtype.startswith("float"):
        return dtype
    return "float64" if dtype == "int64" and call.writer.int64_promotes_to_float64 else "float32"


def result_dtype(call: LayerCall, name: str | None, default: str) -> str:
    """The graph's dtype for one that the operation is asked to give."""
    if name is None:
        return default
    if name not in (*DTYPES, *HALVES):
        raise call.unsupported(f"the dtype {name!r} is not implemented")
    call.half = name if name in HALVES else None
    return "float32" if call.half else name


def release(call: LayerCall) -> Writer:
    """The Keras whose quirks hold. For a user's function, `call.writer` is always the newest."""
    return min(call.writer, call.walker.saved.writer, key=lambda writer: writer.version)


def axes_of(call: LayerCall, x: Tensor, axis: Any) -> list[int]:
    """The axes that an `axis` argument names. None is all."""
    return list(range(x.rank)) if axis is None else axis_list(as_integers(call, axis))


def along(
    call: LayerCall, operand: Any, axis: Any, tensorflow_default: int | None = None
) -> tuple[Tensor, int]:
    """An operand and one of its axes. With none given, NumPy's convention is to flatten it."""
    x = tensor(operand)
    if axis is None and not call.writer.has_keras_ops:
        axis = tensorflow_default
    if axis is None:
        return ops.reshape(x, [-1]), 0
    [only] = axis_list(as_integers(call, axis))
    return x, ops.normal_axis(only, x.rank)


def _dtype_of(operand: Any) -> str:
    if isinstance(operand, Tensor):
        return operand.dtype
    if isinstance(operand, np.ndarray):
        return operand.dtype.name if operand.dtype.name in DTYPES else _DEFAULT_DTYPES[operand.dtype.kind]
    if inside := [x for x in flatten(operand) if isinstance(x, Tensor)]:
        return inside[0].dtype
    return _DEFAULT_DTYPES[np.asarray(operand).dtype.kind]


def untouched(call: LayerCall, x: Tensor) -> Tensor | Masked:
    """For where Keras sees nothing to do and returns the very same object, with its mask still on it."""
    masks = flatten(call.mask)  # add_n gets its one operand in a list
    return Masked(x, masks[0]) if masks and masks[0] is not None else x
