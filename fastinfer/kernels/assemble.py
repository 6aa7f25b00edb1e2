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
    kit, kind = toolkit(op, arrays, jit), type(op.core)
    axes = 1 if kind is p.UserKernel else arrays[-1][1] - issubclass(kind, p.RowWise)
    return PlainKernel(jit(BODIES[kind](op.core, kit)), axes, unraveller(jit, axes))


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
