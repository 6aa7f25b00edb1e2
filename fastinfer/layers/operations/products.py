"""Matrix products."""

from __future__ import annotations

from string import ascii_letters, ascii_lowercase, ascii_uppercase
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.call import LayerCall, axis_list
from fastinfer.layers.operations.operands import promoted
from fastinfer.layers.operations.sizes import as_integers
from fastinfer.layers.operations.table import operation


@operation(
    "matmul batch_matmul batch_matmul_v2",
    adj_x="transpose_a",
    adj_y="transpose_b",
    adjoint_a="transpose_a",
    adjoint_b="transpose_b",
)
def matmul(call: LayerCall, a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    a, b = promoted(call, a, b)
    if a.dtype == "int8" and min(a.rank, b.rank) > 1:
        a, b = ops.cast(a, "int32"), ops.cast(b, "int32")
    return ops.matmul(
        ops.move_axis(a, -1, -2) if transpose_a else a, ops.move_axis(b, -1, -2) if transpose_b else b
    )


@operation("einsum")
def einsum(call: LayerCall, equation: str, *operands: Any, optimize: Any = None) -> Tensor:
    factors = promoted(call, *operands)
    if call.writer.version >= (3, 1):
        # It renames the letters in order of appearance, which is then the order of an implicit result.
        letters = dict.fromkeys(filter(str.isalpha, equation))
        equation = equation.translate(str.maketrans(dict(zip(letters, ascii_letters, strict=False))))
        factors = [ops.cast(x, "int32") if x.dtype == "int8" else x for x in factors]
    return ops.einsum(equation, *factors)


@operation("tensordot")
def tensordot(call: LayerCall, a: Any, b: Any, axes: Any = 2) -> Tensor:
    a, b = promoted(call, a, b)
    axes = as_integers(call, axes)
    summed_a, summed_b = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(axis_list, axes)
    of_a, of_b = ascii_lowercase[: a.rank], list(ascii_uppercase[: b.rank])
    for i, j in zip(summed_a, summed_b, strict=True):
        of_b[j] = of_a[i]
    kept = "".join(letter for letter in (*of_a, *of_b) if (letter in of_a) != (letter in of_b))
    return ops.einsum(f"{of_a},{''.join(of_b)}->{kept}", a, b)


@operation("dot")
def dot(call: LayerCall, a: Any, b: Any) -> Tensor:
    a, b = promoted(call, a, b)
    return tensordot(call, a, b, [-1, max(b.rank - 2, 0)] if a.rank and b.rank else 0)
