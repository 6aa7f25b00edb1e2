"""The tuned kernels' polynomials for `exp`, `tanh` and the like, as functions that Numba can call.

A call of the C library would keep LLVM from vectorising the loop around it.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from fastinfer.cpu.target import TARGETS
from fastinfer.cpu.vector import Module, math


@cache
def _library(codegen: Any, name: str, function: str, dtype: str) -> Any:
    # An export may take a plain kernel to any CPU. The version for SSE asks for no special instruction.
    code = Module(TARGETS["sse"]).function(name, [dtype])
    library = codegen.create_library(name)
    library.add_llvm_module(llvm.parse_assembly(code.inlinable(math.apply(function, *code.scalars))))
    return library


def _polynomial(function: str) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        dtype, kind = signature.return_type.name, arguments[0].type
        name = f"fastinfer_{function}_{dtype}"
        context.add_linking_libs([_library(context.codegen(), name, function, dtype)])
        callee = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind]), name)
        return builder.call(callee, arguments)

    return intrinsic(lambda typing_context, x: (x(x), generate))


POLYNOMIALS = {name: _polynomial(name) for name in ("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf")}
