"""Products that skip the zeros of their input give the results of those that do not."""

from dataclasses import replace

import numpy as np
import pytest
from native import Fenced, Sketch, every_isa, planned

from fastinfer.cpu import work
from fastinfer.cpu.primitives import Tiled
from fastinfer.cpu.target import runnable_targets
from fastinfer.graph import dims, ops
from fastinfer.passes import Guards

in_batches = pytest.mark.parametrize("isa", [x for x in runnable_targets() if x.startswith("avx")])


@pytest.fixture(autouse=True)
def share_every_kernel(monkeypatch):
    monkeypatch.setattr(work, "PARALLEL_THRESHOLD", 0)
    monkeypatch.setenv("FASTINFER_CACHE_DIR", "")
    monkeypatch.setenv("FASTINFER_SKIP_REWRITES", "across_rows,winograd")


def products(plan):
    return [x.kernel.op.core for x in plan.launches() if isinstance(x.kernel.op.core, Tiled)]


def assert_skipping_changes_no_bit(isa, s, outputs, cases, monkeypatch, precision="float32"):
    def compiled():
        graph, target = s.graph(*outputs), runnable_targets()[isa]
        # Products of pairs of bfloat16 do not skip.
        target = replace(target, features=tuple(x for x in target.features if x != "avx512bf16"))
        return Fenced(planned(graph, Guards(s.weights), target, True, precision), s.weights)

    skipping = compiled()
    assert all(product.many_rows_skip_zeros for product in products(skipping.plan))
    monkeypatch.setenv("FASTINFER_SKIP_REWRITES", "across_rows,winograd,skip_zeros")
    plain = compiled()
    for sizes in cases:
        [x] = s.random_inputs(**sizes)
        rising = np.linspace(-3, 3, len(x), dtype="float32").reshape(-1, *[1] * (x.ndim - 1))
        for shifted in (x, x + rising):  # half zeros; and rows from all zeros to none
            for parts in (1, 3):
                for got, want in zip(skipping.run([shifted], parts), plain.run([shifted]), strict=True):
                    np.testing.assert_array_equal(got, want)


@in_batches
@pytest.mark.parametrize(("depth", "precision"), [(37, "float32"), (128, "float32"), (331, "bfloat16")])
def test_dense_batches(isa, depth, precision, monkeypatch):
    s = Sketch()
    x = ops.maximum(s.input(depth), 0)
    outputs = [ops.matmul(x, s.weight(depth, n)) + s.weight(n) for n in (129, 147, 200)]
    outputs.append(ops.tanh(ops.matmul(x, s.weight(depth, 200))) * outputs[-1])
    cases = [{"n": n} for n in (2, 3, 7, 96, 97, 401)]
    assert_skipping_changes_no_bit(isa, s, outputs, cases, monkeypatch, precision)


@in_batches
@pytest.mark.parametrize("length", [14, "w"])
def test_sequences(isa, length, monkeypatch):
    s = Sketch()
    x = ops.maximum(s.input(length, 70), 0)
    outputs = [
        ops.conv(x, s.weight(3, 70, 128), (1,), (2,), "same") + s.weight(128),
        ops.conv(ops.slice_axis(x, 2, None, None, -2), s.weight(2, 35, 400), (2,), (1,)),
    ]
    assert_skipping_changes_no_bit(isa, s, outputs, [{"n": 1, "w": 2}, {"n": 9, "w": 19}], monkeypatch)


@pytest.mark.skipif("avx2" not in runnable_targets(), reason="only AVX2 skips the zeros of images")
@pytest.mark.parametrize("size", [(9, 14), ("h", "w")])
def test_convolutions(size, monkeypatch):
    s = Sketch()
    x = ops.clip(s.input(*size, 70), 0, 6)
    outputs = [
        ops.conv(x, s.weight(3, 3, 70, 128), (1, 1), (1, 1), "same") + s.weight(128),
        ops.conv(x, s.weight(1, 1, 70, 130), (2, 2), (1, 1)),
        ops.conv(ops.slice_axis(x, 3, None, None, -2), s.weight(2, 2, 35, 134), (1, 2), (2, 1)),
        ops.conv(ops.pool("max", x, (1, 2), (1, 2), "valid"), s.weight(1, 1, 70, 400), (1, 1), (1, 1)),
    ]
    cases = [{"n": 1, "h": 3, "w": 4}, {"n": 5, "h": 8, "w": 19}]
    assert_skipping_changes_no_bit("avx2", s, outputs, cases, monkeypatch)


@every_isa
def test_sparse_inputs_against_the_oracle(backend):
    s = Sketch()
    y = ops.matmul(ops.reshape(s.input(17, 19), (dims.BATCH, -1)), s.weight(323, 210)) + s.weight(210)
    assert all(product.one_row_skips_zeros for product in products(s.compile(backend, y).plan))
    batches = [s.random_inputs(n=n)[0] for n in (1, 50)]
    s.check(backend, [y], *([x * (x > least)] for x in batches for least in (-9, 1, 9)))


@every_isa
@pytest.mark.parametrize("depth", [32, 333, 1024])
def test_one_row_of_a_large_model(backend, depth):
    """With AVX-512, it takes the weights in a scattered order."""
    s = Sketch()
    x = ops.maximum(s.input(2 * depth), 0)
    rows = ops.slice_axis(x, 1, depth, None), ops.slice_axis(x, 1, None, None, -2)
    outputs = [ops.matmul(row, s.weight(depth, 150_000 // depth)) for row in rows]
    assert all(
        x.one_row_skips_zeros and x.streams_weights for x in products(s.compile(backend, *outputs).plan)
    )
    s.check(backend, outputs, {"n": 1})


@in_batches
@pytest.mark.parametrize("rows", [1, 40])
def test_weights_of_zeros_are_not_read_and_nan_is_not_a_zero(isa, rows):
    s = Sketch()
    y = ops.matmul(ops.maximum(s.input(100), 0), s.weight(100, 128))
    plan = planned(s.graph(y), Guards(s.weights), runnable_targets()[isa])
    [x] = s.random_inputs(n=rows)
    x[:, 55] = 0
    s.weights[0][55] = np.nan  # behind the guards' back
    assert np.isfinite(Fenced(plan, s.weights).run([x])).all()
    x[-1, 99] = np.nan
    [result] = Fenced(plan, s.weights).run([x])
    assert np.isnan(result[-1]).all() and np.isfinite(result[:-1]).all()


@every_isa
def test_zero_times_an_infinite_weight_is_nan(backend):
    s = Sketch()
    y = ops.matmul(ops.maximum(s.input(100), 0), s.weight(100, 64))
    s.weights[0][55, 3] = np.inf
    for rows in (1, 40):
        [result] = s.compile(backend, y).run([np.zeros((rows, 100), "float32")])
        assert (np.isnan(result) == (np.arange(64) == 3)).all()


@every_isa
def test_a_large_stack_frame_overwrites_no_register(backend):
    """With AVX2, this kernel has 38 KB of stack, and first works out in registers whether it has any rows."""
    s = Sketch()
    y = ops.conv(ops.maximum(s.input(14, 14, 1024), 0), s.weight(1, 1, 1024, 512), (2, 2), (1, 1))
    s.check(backend, [y], {"n": 1})
