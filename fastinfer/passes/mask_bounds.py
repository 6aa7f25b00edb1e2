"""Proves what an attention's mask does to the keys at or after a query, whatever the data and the length.

It is interval arithmetic. Positions are followed exactly, as linear in the query's position and in how far
the key lies after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, isnan

from fastinfer.graph import primitives as p
from fastinfer.graph.formula import Formula, Term
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.simplify import permutation, scalar_value
from fastinfer.util.record import Record

_HOLD_POSITIONS = ("int32", "int64", "float32", "float64")


class _Bounds(Record):
    """A number from `low` to `high`, plus these multiples of two unknowns that are 0 or more."""

    low: float = -inf
    high: float = inf
    per_query: float = 0
    per_gap: float = 0

    def plain(self) -> _Bounds:
        slopes = (self.per_query, self.per_gap)
        return _Bounds(-inf if min(slopes) < 0 else self.low, inf if max(slopes) > 0 else self.high)

    def __add__(self, other: _Bounds) -> _Bounds:
        ends = self.low + other.low, self.high + other.high
        slopes = self.per_query + other.per_query, self.per_gap + other.per_gap
        return _Bounds() if any(map(isnan, ends)) else _Bounds(*ends, *slopes)

    def __neg__(self) -> _Bounds:
        return _Bounds(-self.high, -self.low, -self.per_query, -self.per_gap)


def is_always(hidden: Formula, terms: Sequence[Tensor], answer: bool, for_later_keys: bool) -> bool:
    """Whether `hidden` surely gives that answer: for all keys after a query, or else for its own."""
    operands = [_Bounds(), *(_of_term(x, for_later_keys) for x in terms)]
    return hidden.evaluate(operands, _apply) == _Bounds(answer, answer)


def _of_term(term: Tensor, for_later_keys: bool) -> _Bounds:
    if (first := _first_position(term)) is None:
        while isinstance(term.op, p.View | p.Reshape) or term.op == p.Elementwise("cast"):
            if term.dtype == "bool":
                break
            term = term.inputs[0]
        return _Bounds(0, 1) if term.dtype == "bool" else _Bounds()
    is_later = for_later_keys and term.shape[-1] != 1
    return _Bounds(first + is_later, first + is_later, 1, is_later)


def _first_position(x: Tensor) -> float | None:
    """c, if `x` is c, c + 1, ... along one of its last two axes."""
    if [size != 1 for size in x.shape[-2:]].count(True) != 1 or set(x.shape[:-2]) - {1}:
        return None
    first = 0.0
    while x.dtype in _HOLD_POSITIONS:
        number = scalar_value(x.inputs[-1]) if x.inputs else None
        if isinstance(x.op, p.Arange) and isinstance(x.op.start, int):
            return first + x.op.start
        if x.op == p.Elementwise("add") and number is not None and number % 1 == 0:
            first += number
        elif not (
            x.op in (p.Elementwise("cast"), p.Reshape())
            or (x.op == p.Elementwise("multiply") and number == 1)
            or (isinstance(x.op, p.View) and _only_adds_axes(x))
        ):
            break
        x = x.inputs[0]
    return None


def _only_adds_axes(x: Tensor) -> bool:
    assert isinstance(x.op, p.View)
    moves = zip(x.op.axes, x.op.steps, x.shape, strict=True)
    is_plain = all(size == 1 or (axis is not None and step == 1) for axis, step, size in moves)
    return permutation(x) is not None or (is_plain and set(x.op.start) <= {0})


def _truth(is_surely_true: bool, is_surely_false: bool) -> _Bounds:
    return _Bounds(is_surely_true, not is_surely_false)


def _apply(term: Term, arguments: list[_Bounds]) -> _Bounds:
    function, plain = term.function, [x.plain() for x in arguments]
    if function == "constant":
        return _Bounds() if isnan(term.value) else _Bounds(term.value, term.value)
    a, b = plain[0], plain[-1]
    gap = (arguments[-1] + -arguments[0]).plain()  # b - a
    match function, term.dtype:
        case "cast", "bool":
            return _truth(a.low > 0 or a.high < 0, a.low == a.high == 0)
        case "cast", _ if {a.low, a.high} <= {0, 1} or (
            term.dtype in _HOLD_POSITIONS and _is_whole(arguments[0])
        ):
            return arguments[0]
        case "less", _:
            return _truth(gap.low > 0, gap.high <= 0)
        case "less_equal", _:
            return _truth(gap.low >= 0, gap.high < 0)
        case "equal", _:
            return _truth(gap.low == gap.high == 0, gap.low > 0 or gap.high < 0)
        case (("not_equal" | "xor"), "bool"):
            return _truth(gap.low > 0 or gap.high < 0, gap.low == gap.high == 0)
        case ("minimum", _) | ("and", "bool"):
            return _Bounds(min(a.low, b.low), min(a.high, b.high))
        case ("maximum", _) | ("or", "bool"):
            return _Bounds(max(a.low, b.low), max(a.high, b.high))
        case "where", _:
            chosen = plain[1 + (not a.high) : 3 - bool(a.low)]
            return _Bounds(min(x.low for x in chosen), max(x.high for x in chosen))
        case "add", dtype if dtype in _HOLD_POSITIONS:
            return arguments[0] + arguments[1]
        case "subtract", dtype if dtype in _HOLD_POSITIONS:
            return arguments[0] + -arguments[1]
        case "abs", _:
            return _Bounds(max(a.low, -a.high, 0), max(a.high, -a.low))
        case "multiply", dtype if dtype in _HOLD_POSITIONS:
            ends = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
            return _Bounds(min(ends), max(ends))
    return _Bounds(0, 1) if term.dtype == "bool" else _Bounds()


def _is_whole(x: _Bounds) -> bool:
    """Whether it is one position, or one difference of positions."""
    return x.low == x.high and x.low % 1 == 0
