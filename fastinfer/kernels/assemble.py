"""Joins a primitive's body with its fused formula."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastinfer.graph import primitives as p
from fastinfer.kernels.bodies import BODIES, Function, Jit, Toolkit, unraveller
from fastinfer.kernels.epilogue import epilogue_function
from fastinfer.schedule.places import Layout
from fastinfer.schedule.program import Kernel
from fastinfer.util.record import Record

Arrays = tuple[tuple[str, int], ...]  # the dtype and rank of each


class PlainKernel(Record):
    body: Function
    axes: int  # the domain is this many leading axes of the result
    unravel: Function  # (number, the domain's shape) -> index


def assemble(op: p.Fused, arrays: Sequence[tuple[str, int]], jit: Jit) -> PlainKernel:
    """Compiles a kernel with `jit`, for the dtype and rank of each of its `layouts`."""
    body, axes = BODIES[type(op.core)](op.core, toolkit(op, arrays, jit)), domain_rank(op, arrays[-1][1])
    return PlainKernel(jit(body), axes, unraveller(jit, axes))


def domain_rank(op: p.Fused, rank: int) -> int:
    """How many leading axes of a result of `rank` a body's index has. A GPU has a thread for each index."""
    return 1 if isinstance(op.core, p.UserKernel) else rank - isinstance(op.core, p.RowWise)


def toolkit(op: p.Fused, arrays: Sequence[tuple[str, int]], jit: Jit) -> Toolkit:
    return Toolkit(jit, jit(epilogue_function(op)), np.dtype(arrays[0][0]).type, op.arity)


def identity(kernel: Kernel) -> tuple[p.Fused, Arrays, str]:
    """The key that decides a plain kernel's code. Its text tells -0.0 from 0.0, which compare equal."""
    return kernel.op, tuple((x.dtype, len(x.shape)) for x in layouts(kernel)), repr(kernel.op)


def layouts(kernel: Kernel) -> list[Layout]:
    """The operands and the result as the body expects them, with nothing left to broadcast."""
    arrays, shape = [*kernel.operands, kernel.result], kernel.result.shape
    match kernel.op.core:
        case p.MatMul():
            arrays[:2] = [x.broadcast_to((*shape[:-2], *x.shape[-2:])) for x in arrays[:2]]
        case p.Gather(axis):
            table, indices = arrays[:2]
            beside = [0 if i == axis else stride for i, stride in enumerate(table.strides)]
            choices = Layout.of(table.dtype, (*shape, table.shape[axis]), (*beside, table.strides[axis]))
            arrays[:2] = [choices, indices.broadcast_to(shape)]
    return arrays
