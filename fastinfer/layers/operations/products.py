"""Matrix products."""

from __future__ import annotations

from string import ascii_letters, ascii_lowercase, ascii_uppercase
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.spatial import cut
from fastinfer.layers.operations.operands import promoted, promoted_to_floats, tensor
from fastinfer.layers.operations.sizes import as_integers
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall, axis_list


@operation(
    "matmul batch_matmul batch_matmul_v2 batch_matmul_v3",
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
    if call.writer.einsum_renames_letters:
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
    factors = [ops.cast(x, "int32") if x.dtype == "bool" else x for x in (a, b)]
    return ops.cast(ops.einsum(f"{of_a},{''.join(of_b)}->{kept}", *factors), a.dtype)


@operation("dot")
def dot(call: LayerCall, a: Any, b: Any) -> Tensor:
    a, b = promoted(call, a, b)
    return tensordot(call, a, b, [-1, max(b.rank - 2, 0)] if a.rank and b.rank else 0)


@operation("matvec", adjoint_a="transpose_a")
def matvec(call: LayerCall, a: Any, b: Any, transpose_a: bool = False) -> Tensor:
    a, b = promoted(call, a, b)
    return ops.squeeze(matmul(call, a, ops.expand_dims(b, -1), transpose_a), -1)


@operation("xw_plus_b")
def affine(call: LayerCall, x: Any, weights: Any, biases: Any) -> Tensor:
    rows, matrix, offsets = promoted(call, x, weights, biases)
    return ops.matmul(rows, matrix) + offsets


@operation("inner")
def inner(call: LayerCall, a: Tensor, b: Tensor) -> Tensor:
    return tensordot(call, a, b, [-1, -1] if a.rank and b.rank else 0)


@operation("vdot")
def flat_dot(call: LayerCall, a: Tensor, b: Tensor) -> Tensor:
    return inner(call, ops.reshape(a, [-1]), ops.reshape(b, [-1]))


@operation("outer")
def outer(call: LayerCall, a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(call, a, b)
    return ops.reshape(a, (-1, 1)) * ops.reshape(b, [-1])


@operation("kron")
def kronecker(call: LayerCall, a: Any, b: Any) -> Tensor:
    a, b = promoted(call, a, b)
    of_a, of_b = ((1,) * (max(a.rank, b.rank) - x.rank) + x.shape for x in (a, b))
    y = ops.reshape(a, [n for size in of_a for n in (size, 1)]) * ops.reshape(
        b, [n for size in of_b for n in (1, size)]
    )
    return ops.reshape(y, [m * n for m, n in zip(of_a, of_b, strict=True)])


@operation("cross")
def cross(
    call: LayerCall,
    a: Any,
    b: Any,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Tensor:
    """A vector of two lies in the plane, and two of those give only the third component."""
    axes = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = (ops.move_axis(x, each, -1) for x, each in zip(promoted(call, a, b), axes, strict=False))
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise call.unsupported("it takes vectors of a fixed size of 2 or 3")
    u, v = (
        [ops.index(x, [..., i]) if i < 2 or x.shape[-1] == 3 else tensor(0, x.dtype) for i in range(3)]
        for x in (a, b)
    )
    components = [u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)]
    return components[2] if a.shape[-1] == b.shape[-1] == 2 else ops.stack(components, axes[2])


@operation("cdist")
def distances(call: LayerCall, a: Any, b: Any) -> Tensor:
    a, b = promoted_to_floats(call, a, b)
    differences = ops.expand_dims(a, -2) - ops.expand_dims(b, -3)
    return ops.sqrt(ops.reduce("sum", differences * differences, [-1]))


@operation("correlate")
def correlate(call: LayerCall, a: Any, b: Any, mode: str = "valid") -> Tensor:
    a, b = promoted_to_floats(call, a, b)
    [length], [taps] = a.shape, as_integers(call, b.shape)
    full = ops.matmul(ops.frames(ops.pad(a, [(taps - 1, taps - 1)]), 0, taps, 1), b)
    shorter, longer = dims.minimum(length, taps), dims.maximum(length, taps)
    if mode == "same":
        start = (shorter - 1 + dims.minimum(longer - length, 1)) // 2
        return cut(full, 0, start, longer)
    return {"full": full, "valid": cut(full, 0, shorter - 1, longer - shorter + 1)}[mode]
