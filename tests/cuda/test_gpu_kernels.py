"""The GPU's kernels against the oracle."""

from dataclasses import replace

import numpy as np
import pytest
import sketches
from native import Sketch, assert_equal_within

from fastinfer import DeviceError
from fastinfer.compiler import Build
from fastinfer.cuda import tuning
from fastinfer.graph import dims, ops, oracle
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.runtime.options import Options


def check(sketch, scale, backend="auto"):
    """Gives the kinds of kernel that ran."""
    s = Sketch()
    outputs, cases = sketch(s, scale)
    build = Build.of(s.graph(*outputs), s.weights, Options("cuda", backend))
    engine = build.engine(s.weights)
    for case in cases:
        inputs = [x.astype("float32").astype(x.dtype) for x in s.random_inputs(**case)]  # as Keras rounds
        for got, want in zip(
            engine.run(inputs), oracle.run(s.graph(*outputs), s.weights, inputs), strict=True
        ):
            assert_equal_within(got, want, 1e-13 if want.dtype == "float64" else 1e-5, str(case))
    return [name.partition("_")[0] for name, _ in build.kernels()]


@pytest.mark.parametrize("backend", ["auto", "numba"])
@pytest.mark.parametrize("sketch", sketches.SKETCHES)
def test_against_the_oracle(sketch, backend, scale):
    kinds = set(check(sketch, scale, backend))
    tuned = {"dense": "tiled", "convolutions": "tiled", "long_rows": "rowwise", "recurrence": "loop"}
    assert kinds == {"plain"} if backend == "numba" else tuned.get(sketch.__name__) in {*kinds, None}


def test_the_sketches_use_every_primitive():
    used = {p.Primitive, p.Core, p.RowWise, p.State, p.UserKernel}  # bases, and those of the next two tests
    for sketch in sketches.SKETCHES:
        s = Sketch()
        outputs, _ = sketch(s, 1)
        used |= {type(x.op) for graph in (s.graph(*outputs), s.optimized(*outputs)) for x in graph.tensors()}
    assert {x for x in vars(p).values() if isinstance(x, type) and issubclass(x, p.Primitive)} <= used


def test_a_state_lasts_from_call_to_call():
    x = Tensor(p.Input(0), (), (dims.BATCH, 3), "float32")
    total = Tensor(p.State(0), (), (3,), "float32") + ops.reduce("sum", x, [0])
    engine = Build.of(Graph((x,), (x + total,), (total,)), [], Options("cuda")).engine([])
    assert [engine.run([np.ones((2, 3))])[0].tolist() for _ in "ab"] == [[[3] * 3] * 2, [[5] * 3] * 2]


def test_a_users_kernel_is_refused():
    s = Sketch()
    x = s.input(3)
    y = Tensor(p.UserKernel(lambda row, result: None, (True,)), (x,), x.shape, x.dtype)
    with pytest.raises(DeviceError, match="only on the CPU"):
        Build.of(s.graph(y), [], Options("cuda"))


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
