"""Matrix products."""

from __future__ import annotations

import re
from collections.abc import Callable

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.ops.layout import broadcast_to, expand_dims, reshape, squeeze, transpose, with_last_size
from fastinfer.graph.ops.reductions import reduce
from fastinfer.graph.tensor import ShapeError, Tensor, broadcast_shape

Product = Callable[[Tensor, Tensor], Tensor]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`np.matmul`"""
    if a.dtype != b.dtype or a.dtype == "bool" or not (a.rank and b.rank):
        raise ShapeError(f"cannot multiply {a} by {b}")
    if b.rank == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if a.rank == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    a = with_last_size(a, b.shape[-2], "the inner sizes of a matrix product differ")
    if b.rank > 2:
        rank = max(a.rank, b.rank)
        a, b = (reshape(x, (1,) * (rank - x.rank) + x.shape) for x in (a, b))
    batch, operands = broadcast_shape([a, b], [a.shape[:-2], b.shape[:-2]])
    return Tensor(p.MatMul(), tuple(operands), (*batch, a.shape[-2], b.shape[-1]), a.dtype)


def byte_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Rows of bytes times a static int8 matrix, as int32."""
    a = with_last_size(a, b.shape[0], "the inner sizes of a matrix product differ")
    return Tensor(p.MatMul(), (a, b), (*a.shape[:-1], b.shape[1]), "int32")


def einsum(equation: str, *operands: Tensor, product: Product = matmul) -> Tensor:
    """`np.einsum` as matrix products from left to right. No operand may repeat a letter."""
    subscripts, result = _parse(equation, operands)
    x, letters = operands[0], subscripts[0]
    for i in range(1, len(operands)):
        needed = result + "".join(subscripts[i + 1 :])
        x, letters = _contract(x, letters, operands[i], subscripts[i], needed, product)
    x, letters = _sum_others(x, letters, result)
    return transpose(x, [letters.index(letter) for letter in result])


def _parse(equation: str, operands: tuple[Tensor, ...]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with "..." spelled out in Greek ones."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    subscripts = left.split(",")
    well_formed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", each) for each in (*subscripts, result))
    if not well_formed or len(subscripts) != len(operands):
        raise ShapeError(f"cannot read the equation {equation!r} for {len(operands)} operands")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    hidden = [x.rank - len(s) + 3 if "..." in s else 0 for s, x in zip(subscripts, operands, strict=True)]
    greek = "".join(chr(0x3B1 + i) for i in range(max(hidden)))
    subscripts = [s.replace("...", greek[len(greek) - n :]) for s, n in zip(subscripts, hidden, strict=True)]
    result = result.replace("...", greek)
    fits = all(len(set(s)) == len(s) == x.rank for s, x in zip(subscripts, operands, strict=True))
    if not fits or len(set(result)) != len(result) or not set(result) <= set("".join(subscripts)):
        raise ShapeError(f"the equation {equation!r} does not fit {list(operands)}, or takes a diagonal")
    return subscripts, result


def _sum_others(x: Tensor, letters: str, kept: str) -> tuple[Tensor, str]:
    summed = reduce("sum", x, [axis for axis, letter in enumerate(letters) if letter not in kept])
    return summed, "".join(letter for letter in letters if letter in kept)


def _contract(
    a: Tensor, of_a: str, b: Tensor, of_b: str, needed: str, multiply: Product
) -> tuple[Tensor, str]:
    a, of_a = _sum_others(a, of_a, needed + of_b)
    b, of_b = _sum_others(b, of_b, needed + of_a)
    batch = [c for c in of_a if c in of_b and c in needed]
    inner = [c for c in of_a if c in of_b and c not in needed]
    rows, columns = [c for c in of_a if c not in of_b], [c for c in of_b if c not in of_a]
    size = dict(zip(of_b, b.shape, strict=True))
    size |= {c: dim for c, dim in zip(of_a, a.shape, strict=True) if dim != 1 or c not in size}

    def arranged(x: Tensor, letters: str, *groups: list[str]) -> Tensor:
        """`x` with the batch axes first, and then one axis for each group."""
        order = [c for group in groups for c in group]
        x = transpose(x, [letters.index(c) for c in batch + order])
        x = broadcast_to(x, (*x.shape[: len(batch)], *(size[c] for c in order)))
        return reshape(x, (*x.shape[: len(batch)], *(dims.size(size[c] for c in group) for group in groups)))

    # Without batch axes the rows need not be merged, which could cost a copy.
    row_groups = [[c] for c in rows] if rows and not batch else [rows]
    product = multiply(arranged(a, of_a, *row_groups, inner), arranged(b, of_b, inner, columns))
    shape = (*product.shape[: len(batch)], *(size[c] for c in rows + columns))
    return reshape(product, shape), "".join(batch + rows + columns)
