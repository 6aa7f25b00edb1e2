"""The GPU's kernels against the oracle."""

from dataclasses import replace

import numpy as np
import pytest
import sketches
from native import Sketch, assert_equal_within

from fastinfer.compiler import Build
from fastinfer.cuda import tuning
from fastinfer.graph import ops, oracle
from fastinfer.runtime.options import Options


def check(sketch, scale, backend="auto"):
    """Gives the kinds of kernel that ran."""
    s = Sketch()
    outputs, cases = sketch(s, scale)
    engine = Build.of(s.graph(*outputs), s.weights, Options("cuda", backend)).engine(s.weights)
    for case in cases:
        inputs = [x.astype("float32").astype(x.dtype) for x in s.random_inputs(**case)]  # as Keras rounds
        for got, want in zip(
            engine.run(inputs), oracle.run(s.graph(*outputs), s.weights, inputs), strict=True
        ):
            assert_equal_within(got, want, 1e-13 if want.dtype == "float64" else 1e-5, str(case))
    return [name.partition("_")[0] for name, _ in engine.kernels()]


@pytest.mark.parametrize("backend", ["auto", "numba"])
@pytest.mark.parametrize("sketch", sketches.SKETCHES)
def test_against_the_oracle(sketch, backend, scale):
    kinds = set(check(sketch, scale, backend))
    tuned = {"dense": "tiled", "convolutions": "tiled", "long_rows": "rowwise", "recurrence": "loop"}
    assert kinds == {"plain"} if backend == "numba" else tuned.get(sketch.__name__) in {*kinds, None}


def test_a_small_network_is_one_launch(scale):
    assert check(sketches.small_network, scale) == ["network"]


def test_a_loop_of_large_steps_launches_each(scale, monkeypatch):
    monkeypatch.setattr(tuning, "DEFAULT", replace(tuning.DEFAULT, step_work=0))
    assert "tiled" in check(sketches.recurrence, scale)


def test_a_batch_runs_in_parts(scale, monkeypatch):
    monkeypatch.setattr(tuning, "DEFAULT", replace(tuning.DEFAULT, staged_bytes=40))
    check(sketches.small_network, scale)
    check(sketches.attention, 1)


def test_blocks_and_tiles_of_their_real_size(monkeypatch):
    def product(s, scale):
        x = s.input(17)
        return [ops.softmax(ops.matmul(x, s.weight(17, 33)))], [{"n": 3}]

    monkeypatch.setattr(tuning, "DEFAULT", tuning.Tuning(on_chip_work=0, long_row=33))
    assert check(product, 1) == ["tiled", "rowwise"]


def test_nan_stays_in_its_row(scale):
    s = Sketch()
    y = ops.softmax(ops.maximum(ops.matmul(s.input(5 * scale), s.weight(5 * scale, 23 * scale)), 0))
    (x,) = s.random_inputs(n=3)
    x[1, 2] = np.nan
    (got,) = Build.of(s.graph(y), s.weights, Options("cuda")).engine(s.weights).run([x])
    assert np.isnan(got[1]).all() and np.isfinite(got[[0, 2]]).all()
