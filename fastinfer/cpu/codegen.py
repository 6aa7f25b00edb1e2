"""Gets the machine code for a plan, from the cache or from LLVM, and loads it."""

from __future__ import annotations

from fastinfer.cpu.cache import cached
from fastinfer.cpu.llvm import Library, build_object
from fastinfer.cpu.plan import Plan
from fastinfer.graph.primitives import UserKernel
from fastinfer.util import debug


def load(plan: Plan, timed: bool = False) -> Library:
    """With `timed`, each launch counts its clock ticks."""
    # No key could tell whether a user's function, or anything that it calls, has changed.
    has_user_code = any(isinstance(x.kernel.op.core, UserKernel) for x in plan.launches())
    if has_user_code or debug.wants("ir") or debug.wants("asm"):
        return Library(object_code(plan, timed), plan.target)
    return Library(cached(f"{timed} {plan.describe()}", lambda: object_code(plan, timed)), plan.target)


def object_code(plan: Plan, timed: bool = False) -> bytes:
    from fastinfer.cpu.emit import emit

    module, libraries = emit(plan, timed)
    return build_object(str(module), libraries, plan.target)
