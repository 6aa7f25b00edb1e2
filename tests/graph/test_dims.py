"""Symbolic sizes behave as the integers that they stand for."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from fastinfer.graph import dims

H, W = dims.symbol("h"), dims.symbol("w")
BINARY = [
    (operator.add,) * 2,
    (operator.sub,) * 2,
    (operator.mul,) * 2,
    (dims.maximum, max),
    (dims.minimum, min),
]


@st.composite
def expressions(draw, sizes, depth=4):
    """A dimension and its value."""
    if depth == 0 or draw(st.integers(0, 5)) == 0:
        return draw(st.sampled_from([(H, sizes["h"]), (W, sizes["w"]), *((n, n) for n in (-3, 0, 1, 2, 5))]))
    dim, value = draw(expressions(sizes, depth - 1))
    if draw(st.booleans()):
        divisor, by = draw(
            st.sampled_from([(2, 2), (3, 3), (-2, -2), (W, sizes["w"]), (H + 1, sizes["h"] + 1)])
        )
        function = draw(st.sampled_from([operator.floordiv, operator.mod]))
        return function(dim, divisor), function(value, by)
    (symbolic, plain), (other, its_value) = draw(st.sampled_from(BINARY)), draw(expressions(sizes, depth - 1))
    return symbolic(dim, other), plain(value, its_value)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 20), st.integers(1, 20))
def test_expressions_evaluate_like_integers(data, h, w):
    dim, value = data.draw(expressions({"h": h, "w": w}))
    assert dims.evaluate(dim, {"h": h, "w": w}) == value
    assert not dims.surely_at_least(dim, value + 1)


def test_equal_sizes_compare_equal():
    assert (H + 1) * (W - 1) == H * W - H + W - 1
    assert (H + 2) * W * 6 // ((H + 2) * 2) == 3 * W
    assert dims.ceil_div(dims.ceil_div(H, 2), 2) == dims.ceil_div(H, 4)
    assert dims.maximum(H * 3, H) == H * 3
    assert H - H == 0
