"""What Numba lacks for a CPU's vectors: an array on the stack, a loop over lanes, and two ways to add."""

from __future__ import annotations

from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

types: Any = numba.types


def _stack_zeros(typing_context: Any, size: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = context.get_data_type(number.dtype)
        start = cgutils.alloca_once(builder, element, size.literal_value)
        start.align = 64
        cgutils.memset(
            builder, start, cgutils.intp_t(size.literal_value * context.get_abi_sizeof(element)), 0
        )
        return start

    return types.CPointer(number.dtype)(size, number), generate


stack_zeros: Any = intrinsic(prefer_literal=True)(_stack_zeros)


def _add_in_any_order(typing_context: Any, total: Any, term: Any) -> Any:
    """With it, each lane of a vector may keep its own part of a running sum."""
    return total(total, total), lambda context, builder, _, both: builder.fadd(*both, flags=["reassoc"])


add_in_any_order: Any = intrinsic(_add_in_any_order)


class _Distinct(ir.MDValue):  # type: ignore[misc]
    """Metadata that stands for one loop alone."""

    def __init__(self, module: Any, *operands: Any) -> None:
        super().__init__(module, operands, str(len(module.metadata)))

    def descr(self, text: list[str]) -> None:
        text.append("distinct ")
        super().descr(text)


def in_lanes(body: Any) -> Any:
    """`f(line, first, count, arrays)`: `for i in range(first, first + count): body(line + (i,), arrays)`.

    Unlike that loop, it tells LLVM what it needs to give each call a lane of a vector: that i is not
    negative, that no call reads what another writes, and not to unroll first. The strides of the arrays
    must be known in the function that calls it.
    """

    def typed(typing_context: Any, line: Any, first: Any, count: Any, arrays: Any) -> Any:
        index_type = types.UniTuple(types.intp, len(line) + 1)
        body.compile((index_type, arrays))
        compiled = body.overloads[index_type, arrays]

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            line, first, count, arrays = arguments
            module, accesses = builder.module, _Distinct(builder.module)
            context.add_linking_libs([compiled.library])
            builder.assume(builder.icmp_signed(">=", first, first.type(0)))
            with cgutils.for_range(builder, count) as loop:
                i = builder.add(first, loop.index, flags=["nsw"])
                index = context.make_tuple(builder, index_type, [*cgutils.unpack_tuple(builder, line), i])
                context.call_internal_no_propagate(
                    builder, compiled.fndesc, compiled.signature, [index, arrays]
                )
                block = builder.block
            for call in (x for x in block.instructions if isinstance(x, ir.CallInstr)):
                call.set_metadata("llvm.access.group", accesses)
            hints = [["llvm.loop.parallel_accesses", accesses], ["llvm.loop.unroll.disable"]]
            name = _Distinct(module)
            name.operands = (name, *map(module.add_metadata, hints))
            block.terminator.set_metadata("llvm.loop", name)

        return types.void(line, types.intp, types.intp, arrays), generate

    return intrinsic(typed)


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
