"""Two things that Numba lacks: an array on the stack, and a multiply-add that is sure to use vectors."""

from __future__ import annotations

from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

types: Any = numba.types


def _stack_array(typing_context: Any, size: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(number.dtype), size.literal_value)

    return types.CPointer(number.dtype)(size, number), generate


stack_array: Any = intrinsic(prefer_literal=True)(_stack_array)


@cache
def multiply_adder(width: int, x_varies: bool, x_is_dense: bool, w_is_dense: bool) -> Any:
    """`f(sums, i, x, k, w, j)`, which adds `x[k] * w[j : j + width]` to row i of `sums`.

    If `x_varies`, the factor is `x[k : k + width]`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, i = arguments[:2]
        element, size = context.get_data_type(signature.args[0].dtype), signature.args[0].dtype.bitwidth
        vector = ir.VectorType(element, width)

        def read(place: int, step: int, is_dense: bool) -> Any:
            kind, result = signature.args[place], vector(None)
            array = context.make_array(kind)(context, builder, arguments[place])
            for lane in range(1 if is_dense else width):
                index = builder.add(arguments[place + 1], i.type(lane * step))
                pointer = cgutils.get_item_pointer(context, builder, kind, array, [index])
                result = builder.insert_element(result, builder.load(pointer), i.type(lane))
            return (
                builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1) if is_dense else result
            )

        row = builder.gep(builder.bitcast(sums, vector.as_pointer()), [i])
        operands = [
            read(2, x_varies, x_varies and x_is_dense),
            read(4, 1, w_is_dense),
            builder.load(row, align=1),
        ]
        kind = ir.FunctionType(vector, [vector] * 3)
        fma = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{width}f{size}")
        builder.store(builder.call(fma, operands), row, align=1)

    def typed(typing_context: Any, sums: Any, i: Any, x: Any, k: Any, w: Any, j: Any) -> Any:
        return types.void(sums, types.intp, x, types.intp, w, types.intp), generate

    return intrinsic(typed)
