"""Each scalar function and cast at the edges of each dtype. Only compiled code has the GPU's types."""

import numpy as np
import pytest
from native import Sketch
from sketches import TRIGONOMETRY

from fastinfer.compiler import Build
from fastinfer.cuda.device import is_simulated
from fastinfer.graph import ops, oracle
from fastinfer.graph.formula import FUNCTIONS
from fastinfer.graph.tensor import DTYPES, _accepts
from fastinfer.runtime.options import Options

pytestmark = [pytest.mark.slow, pytest.mark.skipif(is_simulated(), reason="the simulator computes in Python")]


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "int" in dtype:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([x for x in (low, low + 1, -7, -1, 0, 1, 2, 7, high - 1, high) if x >= low], dtype)
    finite = np.array([0, 1e-20, 0.3, 0.5, 1, 1.5, 2, 2.5, 7, 50, 1e10], dtype)
    return np.concatenate([finite, -finite, np.array([np.inf, -np.inf, np.nan], dtype)])


def assert_each_is_right(s, results, inputs):
    """One kernel computes them all, and an input chooses."""
    choice, combined = s.input(dtype="int32"), next(iter(results.values()))
    for number, y in enumerate(results.values()):
        combined = ops.where(ops.equal(choice, number), y, combined)
    engine, wrong = Build.of(s.graph(combined), [], Options("cuda")).engine([]), {}
    for number, name in enumerate(results):
        given = [*inputs, np.full(len(inputs[0]), number, "int32")]
        (got,), (want,) = engine.run(given), oracle.run(s.graph(combined), [], given)
        is_right = np.isclose(got, want, 2e-6, 1e-37, True) if want.dtype.kind == "f" else got == want
        if not is_right.all():
            wrong[name] = [x[~is_right][:4].tolist() for x in (*inputs, got, want)]
    assert not wrong, "\n".join(map(str, wrong.items()))


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions(dtype):
    s, values, results = Sketch(), edges(dtype), {}
    x, y = s.input(dtype=dtype), s.input(dtype=dtype)
    # For doubles, these are calls into NVIDIA's library, which the stand-in cannot follow.
    skipped = ["where", *[*TRIGONOMETRY, "power"] * (dtype == "float64")]
    for name, function in FUNCTIONS.items():
        if _accepts(name, dtype) and name not in skipped:
            second = y & 7 if name == "shift_right" else y
            result = ops.elementwise(name, *(x, second)[: getattr(function, "nin", 1)])
            results[name] = ops.cast(result, dtype if x.is_float else "int64")
    assert_each_is_right(s, results, [np.repeat(values, len(values)), np.tile(values, len(values))])


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts(dtype):
    s, values = Sketch(), edges(dtype)
    x = s.input(dtype=dtype)
    within = ops.minimum(abs(x), 100) if x.is_float else x  # or a cast to an integer is undefined
    results = {to: ops.cast(ops.cast(within if "int" in to else x, to), "float64") for to in DTYPES}
    assert_each_is_right(s, results, [values[values == values]])
