"""Joins a primitive's body with its fused formula."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fastinfer.graph import primitives as p
from fastinfer.kernels.bodies import BODIES, Function, Jit, Toolkit
from fastinfer.kernels.epilogue import epilogue_function
from fastinfer.schedule.places import Layout
from fastinfer.schedule.program import Kernel

Arrays = tuple[tuple[str, int], ...]  # the dtype and rank of each


def assemble(op: p.Fused, kit: Toolkit) -> Function:
    """A kernel's `body(index, arrays)`, still to be compiled."""
    return BODIES[type(op.core)](op.core, kit)


def domain_rank(op: p.Fused, rank: int) -> int:
    """How many leading axes of a result of `rank` a body's index has. A GPU has a thread for each index."""
    return 1 if isinstance(op.core, p.UserKernel) else rank - isinstance(op.core, p.RowWise)


def toolkit(
    op: p.Fused, arrays: Sequence[tuple[str, int]], jit: Jit, own: Mapping[str, Function] | None = None
) -> Toolkit:
    """`own` has the device's own versions of scalar functions, to be used in place of those of `math`."""
    epilogue, number = jit(epilogue_function(op, own)), np.dtype(arrays[0][0]).type
    return Toolkit(jit, epilogue, number, op.arity, own["exp"] if own else math.exp)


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
