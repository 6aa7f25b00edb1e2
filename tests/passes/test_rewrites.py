"""Rewrites remove the work that they should, keep the meaning, and hold back where they must."""

import pytest
from native import Sketch, assert_equal_within

from fastinfer.compiler import optimize
from fastinfer.graph import dims, ops, oracle
from fastinfer.graph.rows import rows_are_independent
from fastinfer.passes import Guards
from fastinfer.passes.guards import all_hold
from fastinfer.schedule.memory import plan_memory
from fastinfer.schedule.scheduler import schedule


def kernels(s, *outputs):
    """The names of the kernels that compute `outputs`, after checking that they still mean the same."""
    inputs, rewritten = s.random_inputs(n=3, t=4), s.optimized(*outputs)
    expected = oracle.run(s.graph(*outputs), s.weights, inputs)
    for got, want in zip(oracle.run(rewritten, s.weights, inputs), expected, strict=True):
        assert_equal_within(got, want, 1e-5)
    return [launch.kernel.name.rsplit("_", 1)[0] for launch in schedule(rewritten).launches()]


def dense(s, x, units):
    return ops.matmul(x, s.weight(x.shape[-1], units)) + s.weight(units)


def test_scales_and_shifts_fold_into_the_product_on_either_side():
    s = Sketch()
    x = (s.input(5) - s.weight(5)) / s.weight(5, value=2) * 0.5
    assert kernels(s, ops.maximum(1 - dense(s, x, 9) * s.weight(9) + s.weight(9), 0)) == ["matmul_maximum"]


def test_a_large_mean_is_subtracted_before_the_product():
    s = Sketch()
    y = dense(s, (s.input(5) - s.weight(5, value=1.7e9)) / s.weight(5, value=1e3), 9)
    assert kernels(s, y) == ["subtract_divide", "matmul"]


def test_guards_tell_which_other_weights_the_code_serves():
    s = Sketch()
    y = dense(s, s.input(5) - s.weight(5, value=1), 9)
    guards = Guards(s.weights)
    optimize(s.graph(y), guards)
    assert all_hold(guards.facts, [s.weights[0] * 2, *s.weights[1:]])
    assert not all_hold(guards.facts, [s.weights[0] * 1e4, *s.weights[1:]])


def test_a_shift_does_not_fold_through_padding():
    s = Sketch()
    y = ops.conv(s.input(6, 2) + s.weight(2), s.weight(3, 2, 4), [1], [1], "same")
    assert kernels(s, y) == ["add", "fill", "fill", "conv"]


def test_a_residual_fuses_and_a_value_with_two_readers_is_computed_once():
    s = Sketch()
    x = s.input(9)
    shared = dense(s, x, 9)
    assert kernels(s, ops.tanh(dense(s, x, 9) + x)) == ["matmul_add_tanh"]
    assert kernels(s, shared * 2, dense(s, shared, 20)) == ["matmul", "multiply", "matmul"]


def test_narrow_heads_with_one_activation_are_joined():
    s = Sketch()
    x = s.input(9)
    heads = [ops.sigmoid(dense(s, x, 6)), ops.tanh(dense(s, x, 1)), ops.sigmoid(dense(s, x, 2))]
    assert kernels(s, *heads) == ["matmul_sigmoid", "matmul_tanh", "copy", "copy"]


def test_transpositions_between_layers_cancel():
    s = Sketch()
    y = s.input(4, 7)
    for _ in range(3):
        y = ops.transpose(ops.conv(ops.transpose(y, (0, 2, 1)), s.weight(2, 4, 4), [1], [1]), (0, 2, 1))
        y = ops.maximum(y * s.weight(4, 1), 0)
    assert kernels(s, y) == ["conv_maximum"] * 3 + ["copy"]


def test_parts_are_written_straight_into_their_concatenation():
    s = Sketch()
    x = s.input("t", 9)
    assert kernels(s, ops.concat([dense(s, x, 20), ops.exp(x)], -1)) == ["matmul", "exp"]


def test_rewrites_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("FASTINFER_SKIP_REWRITES", "all")
    s = Sketch()
    assert kernels(s, ops.tanh(dense(s, s.input(9), 9))) == ["matmul", "add", "tanh"]


def test_a_thousand_layers_need_two_buffers_and_no_recursion():
    s = Sketch()
    y = s.input(16)
    for _ in range(1000):
        y = ops.tanh(dense(s, y, 16))
    program = schedule(s.optimized(y))
    assert plan_memory(program).slot_bytes == [64 * dims.BATCH] * 2
    assert len({launch.kernel for launch in program.launches()}) == 1


def test_the_work_of_removing_dead_units_grows_only_with_the_depth(monkeypatch):
    def evaluations(depth):
        s, seen = Sketch(), []
        y = s.input(4)
        for _ in range(depth):
            y = ops.tanh(dense(s, y, 4))
            s.weights[-2][:, 0] = 0
        monkeypatch.setattr(oracle.Oracle, "_value", lambda *args: seen.append(1) or value(*args))
        s.optimized(y)
        return len(seen)

    value = oracle.Oracle._value
    assert evaluations(24) < 2.5 * evaluations(12)


@pytest.mark.parametrize(
    ("compute", "independent"),
    [
        (lambda x: ops.softmax(x) - ops.mean(x, [1], keepdims=True), True),
        (lambda x: ops.reshape(ops.exp(ops.reshape(x, (-1, 2))), x.shape), True),
        (lambda x: x + ops.full(x.shape, 1, "float32"), True),
        (lambda x: x - ops.mean(x, [0]), False),
        (lambda x: ops.softmax(x, [0]), False),
        (lambda x: ops.flip(x, 0), False),
        (lambda x: x + ops.slice_axis(x, 0, 0, 1), False),
        (lambda x: x / dims.BATCH, False),
        (lambda x: ops.concat([x, x], 0), False),
        (lambda x: ops.reshape(ops.concat([x, -x], 0), (dims.BATCH, 8)), False),
        (lambda x: ops.matmul(x, ops.transpose(x, (1, 0))), False),
        (lambda x: ops.gather(x, ops.reduce("argmax", x, [1])), False),
        (lambda x: ops.cumsum(ops.reduce("sum", x, [1]), 0), False),
        (lambda x: x * ops.uniform(x.shape, 0), False),
    ],
)
def test_rows_count_as_independent_only_if_they_are(compute, independent):
    s = Sketch()
    assert rows_are_independent(s.optimized(compute(s.input(4)))) == independent
