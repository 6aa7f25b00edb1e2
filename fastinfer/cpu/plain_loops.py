"""The loops that call a plain kernel's body on a CPU.

Each gives a function `run(arguments, begin, end)`, which does the work between two fractions of the whole.
`unpack` turns its arguments into arrays.
"""

from __future__ import annotations

from typing import Any

import numba

from fastinfer.cpu.tuned.context import FRACTION_BITS
from fastinfer.kernels.bodies import Function, Index, unraveller
from fastinfer.kernels.numba_vectors import in_lanes
from fastinfer.kernels.tiles import HEIGHT

# No exceptions and no reference counts: either would need Numba's run-time library.
# Inlining shows LLVM that no call fails, so that it drops the code that would report a failure to Python.
OPTIONS = {"error_model": "numpy", "boundscheck": False, "_nrt": False, "forceinline": True}
JIT = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
_INLINED = numba.njit(inline="always")  # before LLVM sees it, so that its loops know the strides


def once(body: Function, unpack: Function) -> Function:
    body = JIT(body)

    def run(arguments: Any, begin: int, end: int) -> None:
        if end >> FRACTION_BITS and begin < end:
            body((), unpack(arguments))

    return run


def by_lines(body: Function, unpack: Function, axes: int, takes_rows: bool) -> Function:
    """Vectors run along a line of the domain, or along the row if the body takes a whole one."""
    run_line = _one_by_one(_INLINED(body)) if takes_rows else in_lanes(JIT(body))
    unravel = unraveller(JIT, axes - 1)

    def run(arguments: Any, begin: int, end: int) -> None:
        operands = unpack(arguments)
        domain, count = operands[-1].shape[:axes], 1
        for size in domain:
            count *= size
        start, stop, length = count * begin >> FRACTION_BITS, count * end >> FRACTION_BITS, domain[-1]
        if start < stop:
            for line in range(start // length, (stop - 1) // length + 1):
                first, last = max(start - line * length, 0), min(stop - line * length, length)
                run_line(unravel(line, domain[:-1]), first, last - first, operands)

    return run


def _one_by_one(body: Function) -> Any:
    def run_line(line: Index, first: int, count: int, operands: Any) -> None:
        for i in range(first, first + count):
            body(line + (i,), operands)

    return _INLINED(run_line)


def by_tiles(body: Function, unpack: Function, axes: int, width: int) -> Function:
    """All rows meet one strip of the weights while that is in cache."""
    body, unravel = _INLINED(body), unraveller(JIT, axes - 1)

    def run(arguments: Any, begin: int, end: int) -> None:
        operands = unpack(arguments)
        shape = operands[-1].shape
        domain, count = ((shape[-1] + width - 1) // width,) + shape[:-2], 1
        for size in domain:
            count *= size
        for number in range(count * begin >> FRACTION_BITS, count * end >> FRACTION_BITS):
            index = unravel(number, domain)
            for tile in range((shape[-2] + HEIGHT - 1) // HEIGHT):
                body(index[1:] + (tile, index[0]), operands)

    return run
