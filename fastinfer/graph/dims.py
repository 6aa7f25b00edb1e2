"""Dimensions: integers, or integer expressions of sizes that are known only at run time.

An expression is kept as a polynomial in one canonical form, so that `==` recognises most equal sizes.
Every symbol that stands for a size is at least 1.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

from fastinfer.util.record import Record


class _Apply(Record):
    """A part of an expression that is no polynomial."""

    function: Literal["floordiv", "min", "max"]
    left: Dim
    right: Dim

    def __repr__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


_Product: TypeAlias = tuple[str | _Apply, ...]  # the empty product is 1


class Symbolic(Record):
    """A sum of products, each with its coefficient. Never a plain constant: that is an `int`."""

    terms: tuple[tuple[_Product, int], ...]

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        return _polynomial([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        return _polynomial((p + q, a * b) for p, a in self.terms for q, b in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def at(self, symbols: Mapping[str, int]) -> int:
        return int(evaluate(self, symbols))

    def __repr__(self) -> str:
        products = ([str(c)] * (c != 1 or not p) + [str(factor) for factor in p] for p, c in self.terms)
        return " + ".join("*".join(product) for product in products).replace("+ -", "- ")


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Symbolic:
    return _single(name)


def _single(factor: str | _Apply) -> Symbolic:
    return Symbolic((((factor,), 1),))


BATCH = symbol("n")
DRAW = symbol("draw")  # not a size: a fresh random number for each call, below 2**62


def size(shape: Iterable[Dim]) -> Dim:
    return math.prod(shape)


def fixed(dim: Dim) -> int:
    """A size that is known not to depend on the input."""
    assert isinstance(dim, int), f"{dim} is known only at run time"
    return dim


def ceil_div(dim: Dim, divisor: Dim) -> Dim:
    return (dim + divisor - 1) // divisor


def round_up(dim: Dim, multiple: int) -> Dim:
    return ceil_div(dim, multiple) * multiple


def maximum(a: Dim, b: Dim) -> Dim:
    return a if surely_at_least(a, b) else b if surely_at_least(b, a) else _single(_Apply("max", a, b))


def minimum(a: Dim, b: Dim) -> Dim:
    return b if surely_at_least(a, b) else a if surely_at_least(b, a) else _single(_Apply("min", a, b))


def surely_at_least(dim: Dim, bound: Dim) -> bool:
    """Whether `dim >= bound` for all values of the symbols. False also means "cannot tell"."""
    return _lower_bound(dim - bound) >= 0


def symbols_in(*dims: Dim) -> set[str]:
    found: set[str] = set()
    for factor in (factor for dim in dims for product, _ in _terms(dim) for factor in product):
        found |= {factor} if isinstance(factor, str) else symbols_in(factor.left, factor.right)
    return found


def evaluate(
    dim: Dim,
    values: Mapping[str, Any],
    smaller: Callable[[Any, Any], Any] = min,
    larger: Callable[[Any, Any], Any] = max,
) -> Any:
    """The value of `dim`, in any number type with `+`, `*` and a flooring `//`: also one that emits code."""
    total: Any = 0
    for product, term in _terms(dim):
        for factor in product:
            if isinstance(factor, str):
                term = values[factor] * term
                continue
            left, right = (evaluate(side, values, smaller, larger) for side in (factor.left, factor.right))
            if factor.function == "floordiv":
                term = left // larger(right, 1) * term  # an empty axis must not divide by zero
            else:
                term = (smaller if factor.function == "min" else larger)(left, right) * term
        total = term + total
    return total


def concrete(shape: Shape, values: Mapping[str, int]) -> list[int]:
    """The sizes for these values. With no rows they go untested, so any that comes out negative is 0."""
    return [max(evaluate(dim, values), 0) for dim in shape]


def substitute(dim: Dim, old: Symbolic, new: Dim) -> Dim:
    values = {name: new if name == str(old) else symbol(name) for name in symbols_in(dim)}
    result: Dim = evaluate(dim, values, minimum, maximum)
    return result


def _terms(dim: Dim) -> tuple[tuple[_Product, int], ...]:
    if isinstance(dim, Symbolic):
        return dim.terms
    return (((), dim),) if dim else ()


def _polynomial(terms: Iterable[tuple[_Product, int]]) -> Dim:
    sums: Counter[_Product] = Counter()
    for product, coefficient in terms:
        sums[tuple(sorted(product, key=str)) if len(product) > 1 else product] += coefficient
    kept = [(product, coefficient) for product, coefficient in sums.items() if coefficient]
    if not any(product for product, _ in kept):
        return sums[()]
    return Symbolic(tuple(sorted(kept, key=lambda term: (not term[0], str(term[0])))))


def _floordiv(dividend: Dim, divisor: Dim) -> Dim:
    if (quotient := _exact_quotient(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, Symbolic):
        return _single(_Apply("floordiv", dividend, divisor))
    if divisor < 0:
        return _floordiv(-dividend, -divisor)
    whole = _polynomial((product, c // divisor) for product, c in _terms(dividend))
    rest = dividend - whole * divisor
    match _terms(rest):
        case () | (((), _),):
            return whole
        case (((_Apply("floordiv", inner, int(by)),), 1), *others) if not any(p for p, _ in others):
            # (a // b + c) // d = (a + b c) // (b d) keeps a chain of strided layers one level deep.
            return whole + (inner + by * sum(c for _, c in others)) // (by * divisor)
    return whole + _single(_Apply("floordiv", rest, divisor))


def _exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Polynomial long division, or None if it leaves a remainder."""
    if divisor == 0:
        raise ZeroDivisionError("a size is divided by zero")

    def leading(dim: Dim) -> tuple[_Product, int]:
        return max(_terms(dim), key=lambda term: (len(term[0]), [str(factor) for factor in term[0]]))

    factors, scale = leading(divisor)
    quotient: Dim = 0
    while dividend != 0:
        product, coefficient = leading(dividend)
        if coefficient % scale or Counter(factors) - Counter(product):
            return None
        step = _polynomial([(tuple((Counter(product) - Counter(factors)).elements()), coefficient // scale)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _lower_bound(dim: Dim) -> float:
    total: float = 0
    for product, coefficient in _terms(dim):
        bounds = [_factor_bound(factor) for factor in product]
        if product and (coefficient < 0 or min(bounds) < 0):
            return -math.inf
        total += coefficient * math.prod(bounds)
    return total


def _factor_bound(factor: str | _Apply) -> float:
    if isinstance(factor, str):
        return 1
    left, right = _lower_bound(factor.left), _lower_bound(factor.right)
    if factor.function != "floordiv":
        return min(left, right) if factor.function == "min" else max(left, right)
    if left < 0:
        return -math.inf
    return left // factor.right if isinstance(factor.right, int) else 0
