"""Gets the machine code for a plan, from the cache or from LLVM, and loads it.

The emitters and LLVM are imported only when they are needed.
"""

from __future__ import annotations

from fastinfer.cpu.cache import cached
from fastinfer.cpu.plan import Plan
from fastinfer.graph.primitives import UserKernel
from fastinfer.runtime.compiled import Code
from fastinfer.runtime.loader import load_object
from fastinfer.util import debug


def load(plan: Plan, timed: bool = False) -> Code:
    """The plan's code, ready to call. With `timed`, each launch counts its clock ticks."""
    # No key could tell whether a user's function, or anything that it calls, has changed. And only LLVM
    # knows the symbols that it may have registered with Numba.
    has_user_code = any(isinstance(x.kernel.op.core, UserKernel) for x in plan.launches())
    if has_user_code or debug.wants("ir") or debug.wants("asm"):
        code = _code_to_run(plan, timed)
    else:
        code = cached(f"{timed} {plan.describe()}", lambda: _code_to_run(plan, timed))
    if not has_user_code and (library := load_object(code)):
        return library
    from fastinfer.cpu.llvm import Library

    return Library(code, plan.target)


def _code_to_run(plan: Plan, timed: bool) -> bytes:
    from fastinfer.cpu.llvm import require_executable_memory

    require_executable_memory()
    return object_code(plan, timed)


def object_code(plan: Plan, timed: bool = False) -> bytes:
    from fastinfer.cpu.emit import emit
    from fastinfer.cpu.llvm import build_object

    module, libraries = emit(plan, timed)
    return build_object(str(module), libraries, plan.target)
