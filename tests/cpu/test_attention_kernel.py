"""The kernel of a whole attention, against the oracle's matrices of scores."""

import numpy as np
import pytest
from native import Sketch, every_isa

from fastinfer.cpu.primitives import Attend
from fastinfer.graph import dims, ops


def lags(queries, keys):
    return ops.reshape(ops.arange(queries), (queries, 1)) - ops.arange(keys)


def replaced(scores, allowed):
    return ops.softmax(ops.where(allowed, scores, -1e9))


def zeroed(scores, allowed):
    return ops.where(allowed, replaced(scores, allowed), 0)


def added(scores, allowed):
    kept = ops.cast(allowed, scores.dtype)
    return ops.softmax(scores + (1 - kept) * -1e9) * kept


def infinite(scores, allowed):
    return ops.softmax(scores + ops.where(allowed, 0, ops.constant(-np.inf, scores.dtype)))


def attention(weights, queries="q", keys="k", sizes=(5, 19), dtype="float32", window=None):
    """Two heads with a causal mask and one for padding, which is the last input."""
    s = Sketch()
    q, k, v = (
        s.input(n, 2, size, dtype=dtype)
        for n, size in zip((queries, keys, keys), (sizes[0], *sizes), strict=True)
    )
    scores = ops.matmul(ops.transpose(q, (0, 2, 1, 3)), ops.transpose(k, (0, 2, 3, 1))) * 0.5
    lag = lags(q.shape[1], k.shape[1])
    allowed = (lag >= 0) & ops.reshape(s.input(keys, dtype="bool"), (dims.BATCH, 1, 1, -1))
    allowed = allowed if window is None else allowed & (lag < window)
    return s, ops.transpose(
        ops.matmul(weights(scores, allowed), ops.transpose(v, (0, 2, 1, 3))), (0, 2, 1, 3)
    )


def padded(s, **sizes):
    """Rows that are whole, padded at the right, padded at the left, and hidden altogether."""
    inputs = s.random_inputs(n=4, **sizes)
    steps = np.arange(inputs[-1].shape[1])
    inputs[-1] = np.array([steps >= 0, steps < len(steps) // 3 + 1, steps >= len(steps) // 2, steps < 0])
    return inputs


def cores(compiled):
    return [type(launch.kernel.op.core) for launch in compiled.plan.launches()]


@every_isa
@pytest.mark.parametrize("weights", [replaced, zeroed, added, infinite])
def test_masks_at_open_lengths(backend, weights):
    s, y = attention(weights, window=60 if weights is zeroed else None)
    s.check(backend, [y], *(padded(s, q=q, k=k) for q, k in [(1, 1), (2, 300), (9, 9), (35, 7), (101, 101)]))


@every_isa
@pytest.mark.parametrize(
    ("length", "dtype"), [(1, "float32"), (66, "float32"), (108, "float32"), (21, "float64")]
)
def test_fixed_lengths(backend, length, dtype):
    s, y = attention(replaced, length, max(length + 1, 70), (32, 16), dtype)
    s.check(backend, [y], padded(s), tolerance=1e-5 if dtype == "float32" else 1e-13)


@pytest.mark.parametrize("weights", [replaced, added])
@pytest.mark.parametrize(("operand", "value"), [(1, 1e20), (1, np.nan), (2, np.nan), (2, np.inf)])
def test_a_hidden_key_spoils_what_it_would_spoil_in_the_whole_matrix(weights, operand, value):
    s, y = attention(weights, 70, 70)
    inputs = padded(s)
    inputs[operand][:, -1, 0, 0] = value
    s.check(None, [y], inputs)


@every_isa
def test_a_bias_for_each_pair_grouped_heads_and_an_epilogue(backend):
    s = Sketch()
    q, x = s.input(6, 37, 8), s.input(20, 2, 1, 8)
    k = ops.reshape(ops.broadcast_to(x, (dims.BATCH, 20, 2, 3, 8)), (dims.BATCH, 20, 6, 8))
    scores = (
        ops.tanh(ops.matmul(q, ops.transpose(k, (0, 2, 3, 1)))) * 3 + s.weight(6, 37, 20) + s.input(1, 37, 20)
    )
    y = ops.matmul(ops.softmax(scores), ops.transpose(k, (0, 2, 1, 3))) * q
    s.check(backend, [y], {"n": 2})
    [kernel] = [
        x.kernel for x in s.compile(backend, y).plan.launches() if isinstance(x.kernel.op.core, Attend)
    ]
    assert kernel.operands[1].shape == (dims.BATCH, 2, 1, 20, 8)  # the keys are not repeated


def test_memory_grows_with_the_length_and_not_its_square():
    s, y = attention(zeroed, "length", "length")
    compiled = s.compile(None, y)
    assert Attend in cores(compiled)
    scratch = [dims.evaluate(compiled.plan.general.memory.total, {"n": 1, "length": n}) for n in (1000, 2000)]
    assert scratch[1] <= 2 * scratch[0]


def test_weights_that_are_read_elsewhere_are_computed_whole():
    s = Sketch()
    x = s.input(5, 4)
    weights = ops.softmax(ops.matmul(x, ops.move_axis(x, -1, -2)))
    outputs = [ops.matmul(weights, x), weights]
    s.check(None, outputs, {"n": 2})
    assert Attend not in cores(s.compile(None, *outputs))
