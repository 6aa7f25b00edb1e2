"""Integers wrap in every back end, as they do in NumPy."""

import numpy as np
from native import Sketch, every_backend

from fastinfer.graph import ops

LOWEST, HIGHEST = -(2**63), 2**63 - 1


@every_backend
def test_int64_wraps_also_where_a_comparison_could_assume_that_it_does_not(backend):
    s = Sketch()
    x, y = s.input(4, dtype="int64"), s.input(4, dtype="int64")
    tests = [x + 1 > x, x - 1 < x, x * x < 0, abs(x) < 0, ops.equal(x * 4, 0), (-x < 0) & (x < 0)]
    flags = sum(ops.cast(test, "int64") * 2**i for i, test in enumerate(tests))
    outputs = [flags, ops.elementwise("floor_divide", x, y), ops.cumsum(x, 1), ops.reduce("prod", x, [1])]
    outputs.append(ops.matmul(x, ops.constant(np.full((4, 2), 3), "int64")))
    xs = np.array([[HIGHEST, LOWEST, 2**62, 3037000500], [HIGHEST, HIGHEST, -5, 7]])
    s.check(backend, outputs, [xs, np.array([[-1, -1, 3, -1], [2, -2, 0, -1]])])


@every_backend
def test_the_hash_behind_random_numbers(backend):
    s = Sketch()
    x = s.input(50)
    s.check(backend, [x + ops.uniform(x.shape, 3)], {"n": 3}, tolerance=0)
