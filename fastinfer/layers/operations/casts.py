"""Operations that change a dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.fourier import COMPLEX_DTYPES, Complex
from fastinfer.layers.operations.operands import (
    result_dtype,
    tensor,
    untouched,
)
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall, Masked


@operation("cast convert_to_tensor array", DstT="dtype")
def cast(
    call: LayerCall, x: Any, dtype: str | None = None, dtype_hint: str | None = None
) -> Tensor | Masked | Complex:
    """The hint is for constants alone."""
    if dtype in COMPLEX_DTYPES:
        return Complex.of(tensor(x, COMPLEX_DTYPES[dtype]))
    if dtype_hint and not isinstance(x, Tensor):
        raise call.unsupported("a dtype_hint for a constant is not implemented")
    x, half = tensor(x), call.half
    y = ops.cast(x, result_dtype(call, dtype, x.dtype))
    return untouched(call, x) if y is x and half == call.half else y


@operation("tf.keras.backend.cast_to_floatx")
def cast_to_floatx(call: LayerCall, x: Tensor) -> Tensor | Masked | Complex:
    """The node does not record that dtype, but Keras 2 gives it to every layer by default."""
    return cast(call, x, call.policy)


@operation("saturate_cast")
def saturate_cast(call: LayerCall, x: Tensor, dtype: str) -> Tensor:
    """A cast that stops at the ends of the dtype's range."""
    target = result_dtype(call, dtype, dtype)
    if target == "bool" or x.dtype == "bool":
        return ops.cast(x, target)
    ranges = [
        np.finfo(each) if each.startswith("float") else np.iinfo(each)
        for each in (x.dtype, dtype if dtype == "float16" else target)
    ]
    number = float if x.is_float else int
    low, high = max(number(each.min) for each in ranges), min(number(each.max) for each in ranges)
    if x.is_float and not target.startswith("float") and int(np.array(high, x.dtype)) > int(ranges[1].max):
        high = float(np.nextafter(np.array(high, x.dtype), np.array(0, x.dtype)))  # it was rounded up
    is_narrower = low > number(ranges[0].min) or high < number(ranges[0].max)
    return ops.cast(ops.clip(x, low, high) if is_narrower else x, target)
