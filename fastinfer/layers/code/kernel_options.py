"""The options that a user gave to `numba.njit`. Each is kept, cannot make a result wrong, or is refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastinfer.graph.primitives import UserKernel
from fastinfer.lowering.call import LayerCall

_KEPT = {"boundscheck", "debug", "error_model"}
# Without fastmath, arithmetic is exact to the standard. Without parallel, `prange` is `range`.
_HARMLESS = {
    "fastmath", "parallel", "nopython", "nogil", "inline", "forceinline", "looplift", "no_rewrites",
    "no_cpython_wrapper", "no_cfunc_wrapper", "_nrt",
}  # fmt: skip


def kernel_primitive(
    call: LayerCall, function: Any, has_rows: tuple[bool, ...], arrays: Sequence[tuple[str, int]]
) -> UserKernel:
    """`arrays` has the dtype and rank of each argument that `function` is to get."""
    from numba.core.compiler import Compiler

    options = function.targetoptions
    if getattr(function, "locals", None):
        raise call.unsupported("a kernel cannot have the option locals: cast those values in its body")
    if unknown := sorted(set(options) - _KEPT - _HARMLESS):
        raise call.unsupported(f"a kernel cannot have the option {unknown[0]}")
    if function._compiler.pipeline_class is not Compiler:
        raise call.unsupported("a kernel cannot have the option pipeline_class")
    declared = [[_dtype_and_rank(kind) for kind in each] for each in function.signatures]
    if not function._can_compile and list(arrays) not in declared:
        given = ", ".join(f"{dtype}[{', '.join(':' * rank)}]" for dtype, rank in arrays)
        raise call.unsupported(f"the kernel {function.__name__} has no signature for ({given})")
    checks_bounds = options.get("debug") if options.get("boundscheck") is None else options["boundscheck"]
    return UserKernel(function.py_func, has_rows, bool(checks_bounds), options.get("error_model"))


def _dtype_and_rank(kind: Any) -> tuple[str, int] | None:
    return (str(kind.dtype), kind.ndim) if hasattr(kind, "ndim") else None
