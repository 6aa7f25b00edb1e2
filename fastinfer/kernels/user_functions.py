"""Calls a user's Numba function from a kernel, which cannot raise: an error becomes a flag."""

from __future__ import annotations

from typing import Any

import numba
from numba.core import callconv, cgutils
from numba.extending import intrinsic

from fastinfer.graph.primitives import UserKernel


class _LikeTensorFlow(callconv.PythonErrorModel):  # type: ignore[misc]
    """An error model in which only integers cannot be divided by zero. Floats give an infinity or NaN."""

    def fp_zero_division(self, builder: Any, exc_args: Any = None, loc: Any = None) -> bool:
        return "integer" in str(exc_args) and bool(super().fp_zero_division(builder, exc_args, loc))


callconv.error_models["fastinfer"] = _LikeTensorFlow


def fails(op: UserKernel) -> Any:
    """A compiled function that calls the user's with a tuple of arguments, and tells whether it raised."""
    function = numba.njit(
        op.function,
        boundscheck=op.checks_bounds,
        error_model=op.error_model or "fastinfer",
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        forceinline=True,
        _nrt=False,
    )

    def typed(typing_context: Any, arguments: Any) -> Any:
        function.compile(tuple(arguments))
        compiled = function.overloads[tuple(arguments)]

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            operands = cgutils.unpack_tuple(builder, values[0])
            status, _ = context.call_internal_no_propagate(
                builder, compiled.fndesc, compiled.signature, operands
            )
            return status.is_error

        return numba.types.boolean(arguments), generate

    return intrinsic(typed)
