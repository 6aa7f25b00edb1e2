"""Operations on the bits of numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.arithmetic import has_sign_bit
from fastinfer.layers.operations.operands import promoted
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall


def _width(dtype: str) -> int:
    return 8 * np.dtype(dtype).itemsize


@operation("left_shift bitwise_left_shift")
def left_shift(call: LayerCall, x: Any, y: Any) -> Tensor:
    """In both shifts, TensorFlow keeps the distance within the dtype's width."""
    bits, distance = promoted(call, x, y)
    powers = ops.constant(np.left_shift(1, np.arange(_width(bits.dtype))), bits.dtype)
    return bits * ops.gather(powers, distance)


@operation("right_shift bitwise_right_shift")
def right_shift(call: LayerCall, x: Any, y: Any) -> Tensor:
    x, y = promoted(call, x, y)
    distance = ops.clip(ops.cast(y, "int64"), 0, _width(x.dtype) - 1)
    return ops.cast(ops.elementwise("shift_right", ops.cast(x, "int64"), distance), x.dtype)


@operation("bitcast view", type="dtype")
def bitcast(call: LayerCall, x: Tensor, dtype: str | None = None) -> Tensor:
    if dtype in (None, x.dtype) and not call.half:
        return x
    if x.dtype == "float32" and dtype in ("int32", "uint32") and not call.half:
        return ops.cast(_float_bits(x), dtype)
    if dtype is None or "int" not in dtype or "int" not in x.dtype or _width(dtype) != _width(x.dtype):
        raise call.unsupported(f"reading the bits of {call.half or x.dtype} as {dtype} is not implemented")
    return ops.cast(x, dtype)


def _float_bits(x: Tensor) -> Tensor:
    """The bits of a float32, worked out from its value. Every NaN gets those of the usual one."""
    size = abs(ops.cast(x, "float64"))
    # The margin is above the logarithm's error, and below the distance to the next float32.
    exponent = ops.maximum(ops.floor(ops.log(size) / math.log(2) + 1e-9), -126)
    bits = (exponent + 126) * 2**23 + ops.rint(size * ops.power(2, 23 - exponent))
    bits = ops.where(
        size < math.inf, bits, ops.where(size > 0, ops.constant(0x7F800000, "float64"), 0x7FC00000)
    )
    return ops.cast(ops.where(has_sign_bit(x), bits + 2**31, bits), "int64")
