"""What becomes of the options of a user's `numba.njit` kernel."""

import numba
import numpy as np
import pytest
from numba.core.compiler import Compiler

import fastinfer
from fastinfer import ops

ROWS = np.float32([[1, 2, 3], [2, 1, 1]])


@pytest.fixture
def replaced(keras3):
    original = keras3.Sequential([keras3.Input((3,)), keras3.layers.Lambda(lambda x: x, name="own")])
    return lambda kernel: fastinfer.from_keras(original, custom_objects={"own": kernel})


def look_up(x, result):
    for i in range(len(result)):
        result[i] = x[int(x[i]) - 1]


def divide(x, result):
    result[0], result[1] = 6 / x[0], 6 // int(x[1])
    if x[2] < 0:
        raise ValueError("negative")


def test_bounds_are_checked_on_request(replaced, tmp_path):
    model = replaced(numba.njit(boundscheck=True)(look_up))
    assert model.predict(ROWS).tolist() == [[1, 2, 3], [1, 2, 2]]
    with pytest.raises(fastinfer.InputError, match="'own': the kernel look_up failed: an index"):
        model.predict(ROWS + np.float32([[0], [2]]))
    assert model.export(tmp_path)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [[np.inf, 6, 0], None, None]),
        ({"error_model": "python"}, [None, None, None]),
        ({"error_model": "numpy", "fastmath": True}, [[np.inf, 6, 0], [6, 0, 0], None]),
    ],
)
def test_division_by_zero_and_errors_of_its_own(replaced, options, wanted):
    model = replaced(numba.njit(**options)(divide))
    assert model.predict(ROWS).tolist() == [[6, 3, 0], [3, 6, 0]]
    for row, want in zip([[0, 1, 1], [1, 0, 1], [1, 1, -1]], wanted, strict=True):
        if want is None:
            with pytest.raises(fastinfer.InputError, match="divide failed"):
                model.predict([row])
        else:
            assert model.predict([row]).tolist() == [want]


def test_signatures_and_compilers(replaced):
    doubles = numba.njit("void(f8[:], f8[:])")(look_up)
    with pytest.raises(fastinfer.UnsupportedError, match=r"no signature for \(float32\[:\], float32\[:\]\)"):
        replaced(doubles)
    model = replaced(lambda x: ops.kernel(doubles, ops.cast(x, "float64"), shape=(2,), dtype="float64"))
    assert model.predict(ROWS).tolist() == [[1, 2], [1, 2]]
    with pytest.raises(fastinfer.UnsupportedError, match="option pipeline_class"):
        replaced(numba.njit(pipeline_class=type("Own", (Compiler,), {}))(look_up))
