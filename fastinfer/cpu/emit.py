"""Writes a plan as LLVM IR."""

from __future__ import annotations

from fastinfer.cpu import work
from fastinfer.cpu.entry import Callee, emit_run, emit_sizes
from fastinfer.cpu.plan import Plan
from fastinfer.cpu.tuned import EMITTERS
from fastinfer.cpu.tuned.context import KernelContext
from fastinfer.cpu.vector import Module
from fastinfer.graph import dims
from fastinfer.schedule.program import Kernel
from fastinfer.util import debug


def emit(plan: Plan, timed: bool = False, prefix: str = "") -> tuple[Module, list[str]]:
    """The model's own module, and those of the plain kernels that it calls. `prefix` starts each name."""
    module = Module(plan.target)
    libraries: dict[str, str] = {}
    callees: dict[Kernel, Callee] = {}
    for kernel in dict.fromkeys(launch.kernel for launch in plan.launches()):
        emitter = EMITTERS.get(type(kernel.op.core)) if plan.tuned else None
        if emitter is None:
            from fastinfer.cpu import plain  # importing Numba takes longer than most models take to load

            own_name, source = plain.compile_kernel(kernel)
            name = prefix + own_name
            libraries[name] = source.replace(f"@{own_name}(", f"@{name}(")
            module.declare(name, "void", ["ptr", "i64", "i64"])
            callees[kernel] = Callee(name, plain.geometry(kernel))
        else:
            name = f"{prefix}{kernel.name}.{len(callees)}"
            code = module.function(name, ["int64*", "int64", "int64"], private=True)
            emitter(KernelContext.of(code, kernel, work.may_run_in_parallel(kernel)), kernel.op.core)
            callees[kernel] = Callee(name, [dims.symbol(each) for each in kernel.symbols])
    emit_sizes(module, plan, prefix)
    emit_run(module, plan, callees, timed, prefix)
    debug.dump("ir", "as emitted", module)
    return module, list(libraries.values())
