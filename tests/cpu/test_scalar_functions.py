"""Each scalar function has one meaning in NumPy, the vector language and Numba."""

import itertools

import numpy as np
import pytest
from native import Sketch, every_backend, every_isa

from fastinfer.graph import ops, oracle
from fastinfer.graph.formula import FUNCTIONS
from fastinfer.graph.tensor import DTYPES, ShapeError

SPECIAL = {
    "f": [0, 1, -1, 0.5, -2.5, 3.5, 1e-6, -1e-6, 7, -20, 88, 200, -200, 1e30, np.inf, -np.inf, np.nan],
    "i": [0, 1, -1, 2, -7, 7, 30, -(2**31), 2**31 - 1],
    "b": [False, True],
}


def applied(function, a, b):
    meaning = FUNCTIONS[function]
    arity = 3 if function == "where" else getattr(meaning, "nin", 1)
    return ops.elementwise(function, *[a, b & 7 if function == "shift_right" else b, a][:arity])


@every_backend
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "bool"])
def test_special_values(backend, dtype):
    s = Sketch()
    a, b = s.input(dtype=dtype), s.input(dtype=dtype)
    outputs = {}
    for function in FUNCTIONS:
        try:
            outputs[function] = applied(function, a, b)
        except ShapeError:
            assert dtype != "float32" or function in ("and", "or", "xor", "shift_right", "floor_divide")
    inputs = list(np.array(list(itertools.product(SPECIAL[np.dtype(dtype).kind], repeat=2)), dtype).T.copy())
    expected = oracle.run(s.graph(*outputs.values()), [], inputs)
    defined = inputs[0] != -(2**31)  # the one quotient that overflows, of this by -1, may be anything
    for name, got, want in zip(
        outputs, s.compile(backend, *outputs.values()).run(inputs), expected, strict=True
    ):
        kept = defined if name == "floor_divide" else slice(None)
        np.testing.assert_allclose(got[kept], want[kept], rtol=5e-7, atol=1e-37, err_msg=name)


@every_backend
def test_polynomials_are_as_accurate_as_stated(backend):
    magnitudes = np.concatenate([np.geomspace(1e-30, 1e30, 20_000), np.linspace(0, 88.7, 200_000)])
    x = np.concatenate([magnitudes, -magnitudes]).astype("float32")
    names = ["exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid"]
    s = Sketch()
    operand = s.input()
    results = s.compile(backend, *(ops.elementwise(name, operand) for name in names)).run([x])
    for name, got in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            want = FUNCTIONS[name](x.astype("float64"))
            rounded = want.astype("float32")
        np.testing.assert_allclose(got, np.where(np.isinf(rounded), rounded, want), 5e-7, 2e-38, err_msg=name)


@every_backend
def test_polynomials_of_float64_are_as_accurate_as_stated(backend):
    magnitudes = np.concatenate(
        [np.geomspace(1e-300, 1e300, 5000), np.linspace(0, 7, 20_000), np.linspace(7, 708, 5000)]
    )
    x = np.concatenate([magnitudes, -magnitudes])
    names = ["exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid"]
    s = Sketch()
    operand = s.input(dtype="float64")
    results = s.compile(backend, *(ops.elementwise(name, operand) for name in names)).run([x])
    for name, got in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(got, FUNCTIONS[name](x), 1e-15, 3e-308, err_msg=name)


@every_backend
def test_saturating_functions_reach_their_limits_exactly(backend):
    s = Sketch()
    x = s.input()
    far = np.concatenate([np.linspace(9.5, 100, 1000), [1e10, 3e38]]).astype("float32")
    for y in s.compile(backend, ops.tanh(x), ops.erf(x), ops.tanh(-x) * -1).run([far]):
        np.testing.assert_array_equal(y, 1)


@every_isa
def test_casts(backend):
    s = Sketch()
    sources = [s.input(dtype=dtype) for dtype in DTYPES]
    inputs = [np.array([0, 1, 2.75, 100, 127.5]).astype(dtype) for dtype in DTYPES]
    s.check(backend, [ops.cast(x, dtype) for x in sources for dtype in DTYPES], inputs, tolerance=0)
