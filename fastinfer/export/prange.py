"""Carries an error out of a `prange` loop that calls a model.

Numba raises it on the worker's thread, where it is lost, and skips the rest of that worker's rows. It has
no hook for this, so two steps of its compiler are wrapped. The workers leave the error in a slot of the
caller's frame, and the caller raises it after the loop. The slot's address travels as `data`, the last
argument of NumPy's loops, which Numba passes along unused.
"""

from __future__ import annotations

from functools import cache, partial, partialmethod
from typing import Any

from llvmlite import ir
from numba.core import callconv, cgutils
from numba.np.ufunc.wrappers import _GufuncWrapper
from numba.parfors import parfor_lowering


@cache
def pass_errors_on() -> None:
    """Makes `prange` loops raise their workers' errors, in all that Numba compiles from now on."""
    wrapper: Any = _GufuncWrapper
    lowering: Any = parfor_lowering
    wrapper.gen_loop_body = partialmethod(_worker, wrapper.gen_loop_body)
    lowering.call_parallel_gufunc = partial(_caller, lowering.call_parallel_gufunc)


def _may_call_a_model(body: Any) -> bool:
    """Whether the code holds an address of this process. All other code is left to Numba."""
    return bool(body.library.has_dynamic_globals)


def _worker(wrapper: Any, usual: Any, builder: Any, python: Any, function: Any, arguments: Any) -> Any:
    if not (wrapper.is_parfors and _may_call_a_model(wrapper.cres)):
        return usual(wrapper, builder, python, function, arguments)
    convention, signature = wrapper.call_conv, wrapper.signature
    status, _ = convention.call_function(builder, function, signature.return_type, signature.args, arguments)
    with builder.if_then(status.is_user_exc, likely=False):
        slot = builder.bitcast(builder.function.args[-1], callconv.excinfo_ptr_t.as_pointer())
        builder.store(status.excinfoptr, slot)
    return status.code, status.is_error


def _caller(usual: Any, lowerer: Any, body: Any, *arguments: Any, **settings: Any) -> None:
    usual(lowerer, body, *arguments, **settings)
    if not _may_call_a_model(body):
        return
    builder, convention = lowerer.builder, lowerer.context.call_conv
    calls = [step for step in builder.block.instructions if isinstance(step, ir.CallInstr)]
    launch = [call for call in calls if call.callee.name.startswith(".kernel.")][-1]
    slot = cgutils.alloca_once(builder, callconv.excinfo_ptr_t)
    builder.position_before(launch)
    builder.store(callconv.excinfo_ptr_t(None), slot)
    launch.replace_usage(launch.args[-1], builder.bitcast(slot, cgutils.voidptr_t))
    builder.position_at_end(launch.parent)
    error = builder.load(slot)
    with builder.if_then(cgutils.is_not_null(builder, error), likely=False):
        status = convention._get_return_status(builder, callconv.RETCODE_USEREXC, error)
        convention.return_status_propagate(builder, status)
