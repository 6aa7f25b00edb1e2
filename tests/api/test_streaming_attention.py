"""Streams through causal attention, which keep its keys and values."""

import numpy as np
import pytest
from reference import assert_close, keras_result, normal, randomize

import fastinfer

POSITIONS = 12
IDS = np.random.default_rng(0).integers(1, 20, (3, POSITIONS), dtype="int32")


def in_pieces(stream, x, lengths):
    ends = np.cumsum(lengths)
    return np.concatenate([stream.step(x[:, end - n : end]) for n, end in zip(lengths, ends, strict=True)], 1)


def decoder(keras, mask=lambda ops, queries, keys: queries >= keys):
    """Learned and rotary positions, grouped queries, and a mask from the length, in the user's own code."""
    ops = keras.ops

    class Block(keras.layers.Layer):
        def build(self, shape):
            self.positions = self.add_weight((POSITIONS, 8))
            self.matrices = [self.add_weight((8, width)) for width in (16, 8, 8)]

        def rotated(self, x):
            angles = ops.cast(ops.arange(ops.shape(x)[1]), "float32")[:, None, None] * np.float32([1, 0.1])
            cos, sin, left, right = ops.cos(angles), ops.sin(angles), x[..., :2], x[..., 2:]
            return ops.concatenate([left * cos - right * sin, left * sin + right * cos], -1)

        def call(self, x):
            rows, length = ops.shape(x)[:2]
            x = x + self.positions[:length]
            q, k, v = (ops.reshape(x @ w, (rows, length, w.shape[1] // 4, 4)) for w in self.matrices)
            q, k, v = self.rotated(q), ops.repeat(self.rotated(k), 2, axis=2), ops.repeat(v, 2, axis=2)
            allowed = ops.cast(mask(ops, ops.arange(length)[:, None], ops.arange(length)), "float32")
            weights = ops.softmax(ops.einsum("bqhd,bkhd->bhqk", q, k) + (1 - allowed) * -1e9)
            return ops.reshape(ops.einsum("bhqk,bkhd->bqhd", weights, v), (rows, length, 16))

    ids = keras.Input((None,), dtype="int32")
    return randomize(keras.Model(ids, Block(name="block")(keras.layers.Embedding(20, 8)(ids))))


@pytest.fixture(scope="module")
def traced():
    model = decoder(pytest.importorskip("keras"))
    return fastinfer.from_keras(model), keras_result(model, IDS)


def test_built_in_attention_beside_a_recurrent_layer(keras):
    x = inputs = keras.Input((None, 6))
    x = x + keras.layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    x = keras.layers.GRU(5, return_sequences=True)(x)
    model = randomize(keras.Model(inputs, keras.layers.Attention()([x, x], use_causal_mask=True)))
    x = normal(2, 600, 6)  # more than the caches begin with
    stream = fastinfer.from_keras(model).stream()
    assert_close(in_pieces(stream, x, [40, 1, 1, 2, 213, 1, 341, 1]), keras_result(model, x))


def test_a_traced_decoder(traced):
    fast, expected = traced
    assert_close(in_pieces(fast.stream(), IDS, [5, 1, 1, 4, 1]), expected)


def test_a_sliding_window(keras3):
    model = decoder(keras3, lambda ops, q, k: ops.logical_and(k <= q, q - k < 3))
    assert_close(
        in_pieces(fastinfer.from_keras(model).stream(), IDS, [4, *[1] * 8]), keras_result(model, IDS)
    )


@pytest.mark.parametrize(
    "mask",
    [lambda ops, q, k: q + 1 >= k, lambda ops, q, k: q <= k, lambda ops, q, k: ops.logical_or(q >= k, k < 5)],
)
def test_a_mask_that_shows_a_later_key_is_refused(keras3, mask):
    with pytest.raises(fastinfer.UnsupportedError, match="'block' cannot be streamed"):
        fastinfer.from_keras(decoder(keras3, mask)).stream()


def test_passing_the_last_position_leaves_the_state_as_it_was(traced):
    fast, expected = traced
    stream = fast.stream()
    stream.step(IDS[:, :-1])
    with pytest.raises(fastinfer.InputError, match=r"step 13.*'block'"):
        stream.step(IDS[:, :2])
    with pytest.raises(fastinfer.InputError, match="not in the range"):
        stream.step(IDS[:, -1] + 20)
    assert_close(stream.step(IDS[:, -1]), expected[:, -1])


def test_copies_go_on_apart(traced):
    fast, expected = traced
    first, other = fast.stream(), np.c_[IDS[:, :6], IDS[::-1, 6:]]
    first.step(IDS[:, :6])
    second, third = first.copy(), first.copy()
    for step in range(6, 9):
        assert_close(second.step(other[:, step]), fast.predict(other)[:, step])
        assert_close(first.step(IDS[:, step]), expected[:, step])
    assert_close(third.step(IDS[:, 6:]), expected[:, 6:])


def test_the_state_can_be_reordered_as_in_beam_search(traced):
    fast, expected = traced
    stream, order = fast.stream(), [2, 2, 0, 1]
    stream.step(IDS[:, :7])
    state = stream.state
    with pytest.raises(fastinfer.InputError, match="number of steps"):
        stream.state = [*state[:-1], state[-1] + 1]
    stream.state = [x[order] for x in state]
    assert_close(stream.step(IDS[order, 7:]), expected[order, 7:])
    stream.reset()
    assert_close(stream.step(IDS[:1, :2]), expected[:1, :2])


def test_padding_is_remembered_and_a_step_that_sees_nothing_is_refused(keras3):
    x, seen = keras3.Input((None, 4)), keras3.Input((None,), dtype="bool")
    attention = keras3.layers.MultiHeadAttention(2, 3, name="it")
    model = randomize(keras3.Model([x, seen], attention(x, x, value_mask=seen, use_causal_mask=True)))
    x, seen = normal(1, 5, 4), np.array([[True, False, True, False, True]])
    stream = fastinfer.from_keras(model).stream()
    with pytest.raises(fastinfer.InputError, match="'it': a step whose mask hides every key"):
        stream.step([x[:, 0], ~seen[:, 0]])
    steps = [stream.step([x[:, i], seen[:, i]]) for i in range(5)]
    assert_close(np.stack(steps, 1), keras_result(model, [x, seen]))
