"""The kernels for bytes and for pruned weights."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from native import Fenced, Sketch, assert_equal_within, every_backend, every_isa, planned

from fastinfer.compiler import optimize
from fastinfer.cpu.codegen import object_code
from fastinfer.cpu.primitives import Sparse
from fastinfer.cpu.target import TARGETS, Target, host_target, runnable_targets, targets_for
from fastinfer.cpu.vector import bytes as byte_products
from fastinfer.graph import dims, ops
from fastinfer.passes import Guards
from fastinfer.passes.guards import all_hold


def cores(plan):
    return [launch.kernel.op.core for launch in plan.launches()]


def byte_products_of(s, dtype, depth, columns, least_weight=-128):
    """A matmul and a convolution, and inputs whose first rows meet the first columns at their extremes."""
    lowest = -128 if dtype == "int8" else 0
    matrix, kernel = (
        s.rng.integers(least_weight, 128, shape) for shape in ((depth, columns), (2, 3, 6, columns))
    )
    for weights in (matrix, kernel):
        weights[..., 0], weights[..., 1] = least_weight, 127
    x, image = s.input(depth, dtype=dtype), s.input(5, 6, 6, dtype=dtype)
    as_floats = ops.conv(ops.cast(image, "float32"), ops.constant(kernel, "float32"), (2, 1), (1, 2))
    operands = (image, s.weight(*kernel.shape, dtype="int8", value=kernel))
    convolved = replace(as_floats, inputs=operands, dtype="int32")
    outputs = ops.byte_matmul(x, s.weight(depth, columns, dtype="int8", value=matrix)), convolved

    def case(rows):
        inputs = [s.rng.integers(lowest, 128, (rows, *y.shape[1:])).astype(dtype) for y in (x, image)]
        for each in inputs:
            each[0], each[1:2] = 127, lowest
        windows = np.lib.stride_tricks.sliding_window_view(inputs[1].astype("int64"), (2, 5), (1, 2))
        return inputs, [inputs[0] @ matrix, np.einsum("nyxcij,ijco->nyxo", windows[:, ::2, ..., ::2], kernel)]

    return outputs, [case(rows) for rows in (1, 2, 13)]


def assert_exact(backend, dtype):
    for sizes, least_weight in itertools.product([(259, 75), (5, 3)], [-128, -127]):
        s = Sketch()
        outputs, cases = byte_products_of(s, dtype, *sizes, least_weight)
        compiled = s.compile(backend, *outputs)
        for inputs, expected in cases:
            for got, want in zip(compiled.run(inputs, parts=3), expected, strict=True):
                np.testing.assert_array_equal(got, want)


@every_backend
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_byte_products_are_exact(backend, dtype):
    assert_exact(backend, dtype)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_the_vnni_form_is_exact_with_its_instruction_spelled_out(dtype, monkeypatch):
    """For CPUs that lack it: all that is around the instruction, with Intel's definition in its place."""

    def dpbusd(name, operands, _):
        total, unsigned, signed = operands
        assert name == "dpbusd"
        return sum(((unsigned >> i & 255) * (signed << 24 - i >> 24) for i in (0, 8, 16, 24)), total)

    if host_target().isa == "neon":
        pytest.skip("VNNI is x86's")
    monkeypatch.setattr(Target, "has_byte_dot", True)
    monkeypatch.setattr(byte_products, "_x86", dpbusd)
    monkeypatch.setenv("FASTINFER_CACHE_DIR", "")
    assert_exact(host_target().isa, dtype)


@pytest.mark.parametrize(
    ("isa", "more", "instruction"),
    [("avx512", "avx512vnni", "vpdpbusd"), ("avx2", "avxvnni", "vpdpbusd"), ("avx512", "", "vpmaddubsw")],
)
def test_each_x86_form_compiles_to_its_instruction(isa, more, instruction, monkeypatch, capsys):
    monkeypatch.setenv("FASTINFER_DEBUG", "asm")
    target, s = targets_for(TARGETS[isa].triple, {*TARGETS[isa].features, more})[isa], Sketch()
    outputs = [byte_products_of(s, "uint8", 64, columns)[0][0] for columns in (3, 7, 64)]
    object_code(planned(s.graph(*outputs), Guards(s.weights), target))
    assert instruction in capsys.readouterr().err


def pruned(s, *shape, density=0.04):
    value = s.rng.normal(0, 0.3, shape) * (s.rng.random(shape) < density)
    value[..., 1] = 0
    return s.weight(*shape, value=value)


@every_isa
def test_sparse_products(backend):
    s = Sketch()
    x, image = s.input(203), s.input("h", 9, 150)
    dense = ops.tanh(ops.matmul(x, pruned(s, 203, 203)) + s.weight(203)) + x
    outputs = dense, ops.conv(image, pruned(s, 1, 1, 150, 160), (1, 2), (1, 1))
    plan = planned(s.graph(*outputs), Guards(s.weights), runnable_targets()[backend])
    assert cores(plan).count(Sparse(in_windows=backend == "avx512")) == 2
    s.check(backend, outputs, *({"n": n, "h": h} for n, h in ((1, 1), (3, 2), (17, 1), (67, 3))))


@pytest.mark.skipif("avx512" not in runnable_targets(), reason="only AVX-512 picks inputs from windows")
@pytest.mark.parametrize(("depth", "columns"), [(32, 999), (33, 1000), (500, 81)])
def test_sparse_rows_in_windows(depth, columns):
    s = Sketch()
    x = s.input(depth, 2)
    rows = ops.reshape(ops.slice_axis(x, 2, 1, 2), (dims.BATCH, depth)), s.input(depth)
    outputs = [
        ops.matmul(row, pruned(s, depth, columns, density=0.02 if depth > 99 else 0.004)) for row in rows
    ]
    assert cores(s.compile("avx512", *outputs).plan).count(Sparse(in_windows=True)) == 2
    s.check("avx512", outputs, {"n": 1}, {"n": 5}, {"n": 70})


@every_isa
def test_a_pruned_weight_makes_nan_of_an_infinity_or_nan(backend):
    s = Sketch()
    y = ops.matmul(s.input(256), pruned(s, 256, 250))
    x = s.random_inputs(n=67)[0]
    x[0::4, 100], x[1::4, 255], x[2::4, 7:9] = np.inf, np.nan, -np.inf
    assert any(isinstance(core, Sparse) for core in cores(s.compile(backend, y).plan))
    s.check(backend, [y], [x], [x[:1]], [x[1:2]])


@every_isa
def test_a_dead_unit_makes_nan_of_an_infinity_that_the_others_saturate_on(backend):
    s = Sketch()
    kernel = s.rng.normal(size=(5, 64)) * (np.arange(64) % 2)
    y = ops.matmul(ops.tanh(ops.matmul(s.input(5), s.weight(5, 64, value=kernel))), s.weight(64, 3))
    assert s.optimized(y).outputs[0].inputs[0].shape[-1] < 64
    s.check(backend, [y], [np.float32([[1, 2, np.inf, 4, 5], [1, 2, 3, 4, 5]])])


def test_inputs_are_gathered_where_windows_would_be_mostly_empty():
    s = Sketch()
    lopsided = s.rng.normal(size=(512, 512)) * (np.arange(512) % 16 == 0)
    assert Sparse(in_windows=False) in cores(
        s.compile(host_target().isa, ops.matmul(s.input(512), s.weight(512, 512, value=lopsided))).plan
    )


def test_nan_stays_in_its_row_and_other_weights_keep_the_code_while_they_fit():
    s = Sketch()
    y, guards = ops.matmul(s.input(256), pruned(s, 256, 256)), Guards(s.weights)
    plan, (x,) = planned(s.graph(y), guards, host_target()), s.random_inputs(n=40)
    x[[3, 39]] = np.nan
    assert np.flatnonzero(np.isnan(Fenced(plan, s.weights).run([x])[0]).any(1)).tolist() == [3, 39]
    shuffled = [s.weights[0][::-1].copy()]
    assert all_hold(guards.facts, shuffled) and not all_hold(guards.facts, [s.weights[0] + 1])
    assert_equal_within(Fenced(plan, shuffled).run([x[:3]])[0], x[:3] @ shuffled[0], 1e-5)


def test_few_zeros_leave_the_code_as_it_is():
    def description(density):
        s = Sketch()
        y = ops.matmul(
            ops.maximum(ops.matmul(s.input(256), pruned(s, 256, 256, density=density)), 0), s.weight(256, 9)
        )
        return planned(s.graph(y), Guards(s.weights), host_target()).describe()

    assert description(0.5) == description(1) != description(0.05)


def with_zeros(s, shape, axis, indices):
    weight = s.weight(*shape)
    np.moveaxis(s.weights[-1], axis, 0)[indices] = 0
    return weight


def widths(s, *outputs):
    guards = Guards(s.weights)
    products = [x for x in optimize(s.graph(*outputs), guards).tensors() if getattr(x.op, "arity", 0) > 1]
    assert all_hold(guards.facts, s.weights)
    s.check(host_target().isa, outputs, {"n": 3})
    return [x.shape[-1] for x in products], guards


def test_dead_units_are_removed():
    s = Sketch()
    first = ops.matmul(s.input(5), with_zeros(s, (5, 10), 1, [0, 4])) + s.weight(10)
    second = ops.matmul(first * ops.sigmoid(first) * s.weight(10), with_zeros(s, (10, 9), 0, [4, 7]))
    found, guards = widths(s, ops.matmul(ops.tanh(second), with_zeros(s, (9, 2), 0, [1])))
    assert found == [8, 8, 2]
    assert not all_hold(guards.facts, [x + 1 for x in s.weights])


@pytest.mark.parametrize(("padding", "left"), [("valid", 4), ("same", 5)])
def test_dead_channels_are_removed_through_pooling_and_flattening(padding, left):
    """A constant channel is not constant once zeros surround it, unless it is zero too."""
    s = Sketch()
    y = ops.conv(s.input(12, 12, 2), with_zeros(s, (3, 3, 2, 6), 3, [1, 2]), (1, 1), (1, 1))
    y = ops.maximum(y + s.weight(6, value=[0.1, -1, 1, 0.2, 0.3, 0.4]), 0)
    y = ops.conv(
        ops.pool("max", y, (2, 2), (2, 2), "valid"),
        with_zeros(s, (2, 2, 6, 5), 3, [3]),
        (1, 1),
        (1, 1),
        padding,
    )
    y = ops.reshape(ops.pool("mean", ops.tanh(y + s.weight(5)), (2, 2), (2, 2), "valid"), (dims.BATCH, -1))
    assert widths(s, ops.matmul(y, s.weight(y.shape[1], 3)))[0] == [left, 5, 3]


def test_channels_with_a_scale_of_zero_are_removed():
    s = Sketch()
    y = ops.tanh(ops.matmul(s.input(5), s.weight(5, 10)))
    y = ops.maximum(y * with_zeros(s, (10,), 0, [2, 3, 8]) + s.weight(10, value=0.3), 0)
    found, guards = widths(s, ops.matmul(y, s.weight(10, 2)))
    assert found == [8, 2]
    assert not all_hold(guards.facts, [x + 1 for x in s.weights])


def test_units_that_something_else_reads_stay():
    s = Sketch()
    hidden = ops.matmul(s.input(5), s.weight(5, 10))
    unread = with_zeros(s, (10, 9), 0, [0, 1, 2])
    assert widths(s, ops.matmul(ops.tanh(hidden), unread), hidden)[0] == [10, 9]
    assert widths(s, ops.matmul(hidden + ops.matmul(hidden, s.weight(10, 10)), unread))[0] == [10, 10, 9]
    assert widths(s, ops.matmul(ops.softmax(hidden), unread))[0] == [10, 9]
