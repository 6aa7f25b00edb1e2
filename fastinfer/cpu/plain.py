"""Compiles a plain kernel with Numba, to LLVM IR that links like a tuned kernel and needs no Python."""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.core.errors import NumbaError
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from fastinfer.cpu.llvm import isolate
from fastinfer.cpu.tuned.context import FRACTION_BITS
from fastinfer.errors import UnsupportedError
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.kernels import Arrays, assemble, identity, layouts, toolkit
from fastinfer.kernels.bodies import unraveller
from fastinfer.kernels.tiles import HEIGHT, tile_width, tiled
from fastinfer.schedule.program import Kernel

# No exceptions and no reference counts: either would need Numba's run-time library.
# Inlining shows LLVM that no call fails, so that it drops the code that would report a failure to Python.
_OPTIONS = {"error_model": "numpy", "boundscheck": False, "_nrt": False, "forceinline": True}
_JIT = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
types: Any = numba.types
_NUMBERS = itertools.count()

Steps = tuple[
    int | None, ...
]  # each array's last stride in elements, if that is 0 or 1: loops along it vectorise


def geometry(kernel: Kernel) -> list[Dim]:
    """The integers that follow the pointers: every shape and byte stride, then an `Arange`'s start."""
    integers = [n for x in layouts(kernel) for n in (*x.shape, *(s * x.itemsize for s in x.strides))]
    return [*integers, kernel.op.core.start] if isinstance(kernel.op.core, p.Arange) else integers


def compile_kernel(kernel: Kernel) -> tuple[str, str]:
    """The function's name, and its module. Kernels that differ only in their sizes get the same one."""
    op = replace(kernel.op, core=p.Arange(0)) if isinstance(kernel.op.core, p.Arange) else kernel.op
    _require_usual_numba()
    try:
        steps = tuple(
            x.strides[-1] if x.strides and x.strides[-1] in (0, 1) else None for x in layouts(kernel)
        )
        return _compile(*identity(replace(kernel, op=op)), steps, tile_width(kernel))
    except (NumbaError, RuntimeError) as error:
        if not isinstance(op.core, p.UserKernel):
            raise
        raise UnsupportedError(
            f"the kernel {op.core.function.__name__} did not compile. It must take its operands and then its "
            f"result, and may not make arrays: {error}"
        ) from error


def _require_usual_numba() -> None:
    """Refuses the settings that override `_OPTIONS`, or leave in the code that reports failures."""
    config: Any = numba.config
    unusual = {"DISABLE_JIT": config.DISABLE_JIT, "BOUNDSCHECK": config.BOUNDSCHECK, "OPT": config.OPT == 0}
    if names := [f"NUMBA_{name}" for name, is_set in unusual.items() if is_set]:
        raise UnsupportedError(f"this model has kernels that Numba compiles: unset {' and '.join(names)}")


@lru_cache(maxsize=1024)
def _compile(op: p.Fused, arrays: Arrays, text: str, steps: Steps, width: int) -> tuple[str, str]:
    unpack = _unpacker(arrays, steps, with_start=isinstance(op.core, p.Arange))
    if width:
        body = _JIT(tiled(op.core, toolkit(op, arrays, _JIT), width, [step == 1 for step in steps]))
        axes = arrays[-1][1]
    else:
        kernel = assemble(op, arrays, _JIT)
        body, axes = kernel.body, kernel.axes
    unravel = unraveller(_JIT, max(axes - 1, 0))

    def run_once(arguments: Any, begin: int, end: int) -> None:
        if end >> FRACTION_BITS and begin < end:
            body((), unpack(arguments))

    def run_lines(arguments: Any, begin: int, end: int) -> None:
        operands = unpack(arguments)
        domain, count = operands[-1].shape[:axes], 1
        for size in domain:
            count *= size
        position, stop = count * begin >> FRACTION_BITS, count * end >> FRACTION_BITS
        while position < stop:
            line, first = unravel(position // domain[-1], domain[:-1]), position % domain[-1]
            for i in range(first, min(domain[-1], first + stop - position)):
                body(line + (i,), operands)
            position += domain[-1] - first

    def run_tiles(arguments: Any, begin: int, end: int) -> None:
        """All rows meet one strip of the weights while that is in cache."""
        operands = unpack(arguments)
        shape = operands[-1].shape
        domain, count = ((shape[-1] + width - 1) // width,) + shape[:-2], 1
        for size in domain:
            count *= size
        for number in range(count * begin >> FRACTION_BITS, count * end >> FRACTION_BITS):
            index = unravel(number, domain)
            for tile in range((shape[-2] + HEIGHT - 1) // HEIGHT):
                body(index[1:] + (tile, index[0]), operands)

    run = run_tiles if width else run_lines if axes else run_once
    compiled = numba.cfunc(types.void(types.CPointer(types.int64), types.int64, types.int64), **_OPTIONS)(run)
    name = f"plain_{type(op.core).__name__.lower()}.{next(_NUMBERS)}"
    return name, isolate(compiled.inspect_llvm(), compiled.native_name, name)


@lru_cache(maxsize=1024)
def _unpacker(arrays: Arrays, steps: Steps, with_start: bool) -> Any:
    """A function from a kernel's arguments to a tuple of arrays that own no memory."""
    kinds = [types.Array(numba.from_dtype(np.dtype(dtype)), rank, "A") for dtype, rank in arrays]
    result = types.Tuple([types.int64] * with_start + kinds)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count = len(arrays) + sum(2 * rank for _, rank in arrays) + with_start
        words = iter([builder.load(cgutils.gep(builder, arguments[0], i)) for i in range(count)])
        values = []
        for kind, step, address in [(*each, next(words)) for each in zip(kinds, steps, strict=True)]:
            array, element = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
            shape, strides = ([next(words) for _ in range(kind.ndim)] for _ in range(2))
            if step is not None:
                strides[-1] = context.get_constant(types.intp, step * context.get_abi_sizeof(element))
            data = builder.inttoptr(address, element.as_pointer())
            populate_array(array, data, shape, strides, context.get_abi_sizeof(element), meminfo=None)
            values.append(array._getvalue())
        return context.make_tuple(builder, result, [*words, *values])

    return intrinsic(lambda typing_context, arguments: (result(arguments), generate))
