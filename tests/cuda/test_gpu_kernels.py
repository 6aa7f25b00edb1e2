"""The GPU's kernels against the oracle."""

import numpy as np
import pytest
import sketches
from native import Sketch
from sketches import check

from fastinfer import DeviceError
from fastinfer.compiler import Build
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.runtime.options import Options


@pytest.mark.parametrize("backend", ["auto", "numba"])
@pytest.mark.parametrize("sketch", sketches.SKETCHES)
def test_against_the_oracle(sketch, backend, scale):
    kinds = check(sketch, scale, backend)
    tuned = {"dense": "tiled", "deep_products": "split", "long_rows": "rowwise", "recurrence": "loop"}
    assert kinds == {"plain"} if backend == "numba" else tuned.get(sketch.__name__) in {*kinds, None}


def test_the_sketches_use_every_primitive():
    used = {p.State, p.UserKernel}  # those of the next two tests
    used |= set(p.Annotation.__subclasses__())  # they are gone before a graph is compiled
    for sketch in sketches.SKETCHES:
        s = Sketch()
        outputs, _ = sketch(s, 1)
        used |= {type(x.op) for graph in (s.graph(*outputs), s.optimized(*outputs)) for x in graph.tensors()}
    primitives = [x for x in vars(p).values() if isinstance(x, type) and issubclass(x, p.Primitive)]
    assert {x for x in primitives if not set(x.__subclasses__()) & set(primitives)} <= used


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
    assert check(sketches.small_network, scale) == {"network"}


def test_a_loop_of_large_steps_launches_each(scale, tune):
    tune(step_work=0)
    assert check(sketches.recurrence, scale) & {"tiled", "split"}


def test_a_batch_runs_in_parts(scale, tune):
    tune(staged_bytes=40)
    check(sketches.small_network, scale)
    check(sketches.attention, 1)


def test_a_graph_draws_new_noise_at_each_call():
    def noisy(s):
        x = s.input(4)
        return [x + ops.uniform(x.shape, 0)]

    x, engines = np.zeros((2, 4), "float32"), [sketches.engine_for(noisy, seed=1) for _ in range(2)]
    draws, again = ([engine.run([x])[0] for _ in range(4)] for engine in engines)
    assert len(np.unique(draws)) == 32 and np.array_equal(draws, again)


def test_nan_stays_in_its_row(scale):
    s = Sketch()
    y = ops.softmax(ops.maximum(ops.matmul(s.input(5 * scale), s.weight(5 * scale, 23 * scale)), 0))
    (x,) = s.random_inputs(n=3)
    x[1, 2] = np.nan
    (got,) = Build.of(s.graph(y), s.weights, Options("cuda")).engine(s.weights).run([x])
    assert np.isnan(got[1]).all() and np.isfinite(got[[0, 2]]).all()
