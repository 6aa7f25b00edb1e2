"""int8 on sequences with outliers, as a transformer has them."""

import numpy as np
import pytest
from native import Fenced, Sketch, every_backend

from fastinfer.compiler import plan_for_cpu
from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.target import host_target, runnable_targets
from fastinfer.graph import ops, oracle
from fastinfer.passes import Guards


@every_backend
@pytest.mark.parametrize(("width", "is_calibrated"), [(256, False), (192, True)])
def test_an_outlier_does_not_cost_the_other_channels_their_digits(backend, width, is_calibrated):
    s = Sketch()
    x = ops.standardize(s.input("steps", width), [-1], 1e-5)
    graph = s.graph(ops.matmul(x, s.weight(width, 40)))
    [given] = s.random_inputs(n=2, steps=9)
    given[..., 5], s.weights[0][5] = 100, 0
    target = runnable_targets().get(backend) or host_target()
    cpu = CpuOptions(target, backend != "numba", "int8", [given] if is_calibrated else None)
    [got] = Fenced(plan_for_cpu(graph, Guards(s.weights), cpu), s.weights).run([given])
    [want] = oracle.run(graph, s.weights, [given])
    # One step of a byte is 100 / 127 here, so plain rounding would be off by 0.23 of the results' spread.
    assert 1e-3 < np.std(got - want) / np.std(want) < 0.06
