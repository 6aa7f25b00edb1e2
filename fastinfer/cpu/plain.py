"""Compiles a plain kernel with Numba, to LLVM IR that links like a tuned kernel and needs no Python."""

from __future__ import annotations

import itertools
import math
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
from fastinfer.cpu.plain_loops import JIT, OPTIONS, by_lines, by_tiles, once
from fastinfer.cpu.plain_math import POLYNOMIALS
from fastinfer.errors import UnsupportedError
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.kernels import Arrays, assemble, domain_rank, identity, layouts, toolkit
from fastinfer.kernels.bodies import Index
from fastinfer.kernels.numba_vectors import add_in_any_order
from fastinfer.kernels.tiles import tile_width, tiled
from fastinfer.schedule.places import Layout, merge_axes
from fastinfer.schedule.program import Kernel

_LARGEST_WINDOW = 16  # elements
types: Any = numba.types
_NUMBERS = itertools.count()

# Each array's strides in elements, or None for those that come at run time. Known ones let loops vectorise.
Steps = tuple[tuple[int | None, ...], ...]


def geometry(kernel: Kernel) -> list[Dim]:
    """The integers that follow the pointers: every shape and byte stride, then an `Arange`'s start."""
    arrays = layouts(_with_long_lines(kernel))
    integers = [n for x in arrays for n in (*x.shape, *(s * x.itemsize for s in x.strides))]
    return [*integers, kernel.op.core.start] if isinstance(kernel.op.core, p.Arange) else integers


def compile_kernel(kernel: Kernel) -> tuple[str, str]:
    """The function's name, and its module. Kernels that differ only in their sizes get the same one."""
    op = replace(kernel.op, core=p.Arange(0)) if isinstance(kernel.op.core, p.Arange) else kernel.op
    kernel = _with_long_lines(replace(kernel, op=op))
    _require_usual_numba()
    try:
        return _compile(*identity(kernel), _steps(kernel), tile_width(kernel), _window(kernel))
    except (NumbaError, RuntimeError) as error:
        if not isinstance(op.core, p.UserKernel):
            raise
        raise UnsupportedError(
            f"the kernel {op.core.function.__name__} did not compile. It must take its operands and then its "
            f"result, and may not make arrays: {error}"
        ) from error


def _with_long_lines(kernel: Kernel) -> Kernel:
    """The same work on as few axes as possible, if it is elementwise."""
    if kernel.op.core is not None:
        return kernel
    arrays = layouts(kernel)
    shape, strides = merge_axes(kernel.result.shape, [x.strides for x in arrays])
    *operands, result = (Layout(x.dtype, shape, own) for x, own in zip(arrays, strides, strict=True))
    return Kernel(kernel.op, tuple(operands), result)


def _window(kernel: Kernel) -> Index:
    """The shape of a small pooling window. Once its loops are unrolled, that over channels vectorises."""
    if not isinstance(core := kernel.op.core, p.Reduce) or "arg" in core.kind or not kernel.result.shape:
        return ()
    x = kernel.operands[0]
    window = tuple(n for n in x.shape[-core.count :] if isinstance(n, int))
    is_small = len(window) == core.count and 0 < math.prod(window) <= _LARGEST_WINDOW
    return window if is_small and x.strides[-core.count - 1] == 1 else ()


def _steps(kernel: Kernel) -> Steps:
    def known(x: Layout, axis: int) -> tuple[int | None, ...]:
        """The stride of that axis, counted from the end, if it is 0 or 1."""
        strides = enumerate(x.strides, -len(x.strides))
        return tuple(n if i == axis and isinstance(n, int) and n in (0, 1) else None for i, n in strides)

    first, *others = layouts(kernel)
    return known(first, -1 - len(_window(kernel))), *(known(x, -1) for x in others)


def _require_usual_numba() -> None:
    """Refuses the settings that override `OPTIONS`, or leave in the code that reports failures."""
    config: Any = numba.config
    unusual = {"DISABLE_JIT": config.DISABLE_JIT, "BOUNDSCHECK": config.BOUNDSCHECK, "OPT": config.OPT == 0}
    if names := [f"NUMBA_{name}" for name, is_set in unusual.items() if is_set]:
        raise UnsupportedError(f"this model has kernels that Numba compiles: unset {' and '.join(names)}")


@lru_cache(maxsize=1024)
def _compile(
    op: p.Fused, arrays: Arrays, text: str, steps: Steps, width: int, window: Index
) -> tuple[str, str]:
    unpack = _unpacker(arrays, steps, with_start=isinstance(op.core, p.Arange))
    kit = replace(toolkit(op, arrays, JIT, POLYNOMIALS), add=add_in_any_order, window=window)
    axes = domain_rank(op, arrays[-1][1])
    if width:
        body = tiled(op.core, kit, width, [x[-1] == 1 for x in steps[:2]])
        run = by_tiles(body, unpack, axes, width)
    elif axes:
        run = by_lines(assemble(op, kit), unpack, axes, isinstance(op.core, p.RowWise | p.UserKernel))
    else:
        run = once(assemble(op, kit), unpack)
    compiled = numba.cfunc(types.void(types.CPointer(types.int64), types.int64, types.int64), **OPTIONS)(run)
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
        for kind, known, address in [(*each, next(words)) for each in zip(kinds, steps, strict=True)]:
            array, element = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
            shape, strides = ([next(words) for _ in range(kind.ndim)] for _ in range(2))
            for axis, step in enumerate(known):
                if step is not None:
                    strides[axis] = context.get_constant(types.intp, step * context.get_abi_sizeof(element))
            data = builder.inttoptr(address, element.as_pointer())
            populate_array(array, data, shape, strides, context.get_abi_sizeof(element), meminfo=None)
            values.append(array._getvalue())
        return context.make_tuple(builder, result, [*words, *values])

    return intrinsic(lambda typing_context, arguments: (result(arguments), generate))
