import copy

import numpy as np
import pytest
from reference import assert_close, keras_result, normal, randomize

import fastinfer

STEPS = 9
SEQUENCES = {
    "stacked LSTM": lambda L: [
        L.LSTM(5, return_sequences=True),
        L.LSTM(4, return_sequences=True),
        L.Dense(2),
    ],
    "GRU": lambda L: [
        L.GRU(5, return_sequences=True),
        L.LayerNormalization(),
        L.TimeDistributed(L.BatchNormalization()),
    ],
    "dilated": lambda L: [
        *(L.Conv1D(4, 3, dilation_rate=rate, padding="causal", activation="tanh") for rate in (1, 2, 4)),
        L.ZeroPadding1D((1, 0)),
        L.SeparableConv1D(3, 2),
        L.Conv1D(2, 1, activation="softmax"),
    ],
    "reshaped": lambda L: [L.Reshape((STEPS, 3, 1)), L.Reshape((STEPS, 3)), L.GRU(2, return_sequences=True)],
    "pooled over frequencies": lambda L: [
        L.Reshape((STEPS, 3, 1)),
        L.ZeroPadding2D(((1, 0), (1, 1))),
        L.Conv2D(2, 2),
        L.MaxPooling2D((1, 2)),
        L.Reshape((STEPS, -1)),
        L.Dense(1),
        L.Reshape((STEPS,)),
    ],
    "masked": lambda L: [L.Masking(), L.SimpleRNN(3, return_sequences=True)],
}


def chain(keras, layers, shape=(STEPS, 3), **options):
    return randomize(keras.Sequential([keras.Input(shape, **options), *layers]))


def in_pieces(stream, x, lengths):
    ends = np.cumsum(lengths)
    pieces = [
        stream.step(x[:, end - n : end]) if n > 1 else stream.step(x[:, end - 1])[:, None]
        for n, end in zip(lengths, ends, strict=True)
    ]
    return np.concatenate(pieces, 1)


@pytest.mark.parametrize("name", SEQUENCES)
def test_stepping_equals_the_whole_sequence(keras, name):
    original, x = chain(keras, SEQUENCES[name](keras.layers)), normal(2, STEPS, 3)
    x[0, 3:5] = 0
    model, want = fastinfer.from_keras(original), keras_result(original, x)
    assert_close(model.predict(x), want)
    for lengths in ([1] * STEPS, [2, 1, 5, 1], [STEPS]):
        assert_close(in_pieces(model.stream(), x, lengths), want)


def test_a_model_of_the_last_step_gives_the_result_so_far(keras3):
    layers = keras3.layers
    original = chain(
        keras3, [layers.Embedding(7, 3), layers.GRU(4, stateful=True), layers.Dense(2)], (None,), batch_size=1
    )
    ids, model = np.array([[1, 6, 2, 0]]), fastinfer.from_keras(original)
    stream = model.stream()
    for t in range(4):
        with pytest.raises(fastinfer.InputError, match="embedding"):  # and the state stays as it was
            stream.step(np.array([7]))
        assert_close(stream.step(ids[:, t]), keras_result(original, ids[:, t : t + 1]))


def test_a_mask_beside_none(keras2):
    x, layers = keras2.Input((STEPS, 3)), keras2.layers
    joined = layers.Concatenate()([layers.Masking()(x), x])
    original, given = (
        randomize(keras2.Model(x, layers.GRU(2, return_sequences=True)(joined))),
        normal(2, STEPS, 3),
    )
    given[0, 2] = 0
    assert_close(
        in_pieces(fastinfer.from_keras(original).stream(), given, [1, 8]), keras_result(original, given)
    )


def test_integers_are_hashed_in_the_stream(keras3):
    original, x = (
        chain(keras3, [keras3.layers.Hashing(4)], (None,), dtype="int64"),
        np.arange(18).reshape(2, 9),
    )
    assert_close(in_pieces(fastinfer.from_keras(original).stream(), x, [1, 8]), keras_result(original, x))


def test_several_inputs_and_outputs(keras3):
    layers, (a, b) = keras3.layers, (keras3.Input((STEPS, n), name=name) for n, name in ((2, "a"), (1, "b")))
    y = layers.Conv1D(3, 2, padding="causal")(layers.Concatenate()([a, b])) + b
    original = randomize(keras3.Model({"a": a, "b": b}, {"all": y, "last": y[:, -1]}))
    x, stream = {"a": normal(2, STEPS, 2), "b": normal(2, STEPS, 1)}, fastinfer.from_keras(original).stream()
    want = keras_result(original, x)["all"]
    assert_close(
        stream.step({name: x[name][:, :-1] for name in x}), {"all": want[:, :-1], "last": want[:, -2]}
    )
    assert_close(stream.step([x["a"][:, -1], x["b"][:, -1]]), {"all": want[:, -1], "last": want[:, -1]})


def test_state_can_be_read_set_copied_and_reset(keras3):
    layers, x = keras3.layers, normal(2, STEPS, 3)
    model = fastinfer.from_keras(chain(keras3, [layers.Conv1D(4, 3, padding="causal"), layers.LSTM(5)]))
    want, stream, other = model.predict(x), model.stream(), model.stream()
    assert stream.state is None
    stream.step(x[:, :4])
    other.state = saved = stream.state
    assert sorted(y.shape for y in saved) == [(2, 2, 3), (2, 5), (2, 5)]
    saved[0][:] = 9
    model.set_weights([0 * w for w in model.get_weights()])
    for each in (stream.copy(), copy.deepcopy(stream), other, stream):
        assert_close(each.step(x[:, 4:]), want)
    for wrong in (x[:1, 0], x[:, 0, :2], x[:, :0]):
        with pytest.raises(fastinfer.InputError):
            stream.step(wrong)
    with pytest.raises(fastinfer.InputError, match="shapes"):
        stream.state = saved[:2]
    stream.reset()
    assert_close(stream.step(x[:1]), want[:1])
    assert not model.stream().step(x).any()


def test_a_list_of_the_one_input_is_no_block(keras3):
    original, x = chain(keras3, [keras3.layers.SimpleRNN(2, return_sequences=True)]), normal(2, STEPS, 3)
    stream, want = fastinfer.from_keras(original).stream(), keras_result(original, x)
    assert_close(stream.step([x[:, 0]]), want[:, 0])
    assert_close(stream.step([x[:, 1:]]), want[:, 1:])


LOOKING_AHEAD = {
    "same": lambda L: L.Conv1D(2, 3, padding="same", name="it"),
    "valid": lambda L: L.Conv1D(2, 3, name="it"),
    "strided": lambda L: L.Conv1D(2, 2, 2, padding="causal", name="it"),
    "backwards": lambda L: L.GRU(2, go_backwards=True, name="it"),
    "both ways": lambda L: L.Bidirectional(L.GRU(2, name="it")),
    "mean": lambda L: L.GlobalAveragePooling1D(name="it"),
    "pooling": lambda L: L.MaxPooling1D(name="it"),
    "pooling at each step": lambda L: L.MaxPooling1D(2, 1, "same", name="it"),
    "softmax": lambda L: L.Softmax(axis=1, name="it"),
    "groups": lambda L: L.GroupNormalization(1, name="it"),
    "flatten": lambda L: L.Flatten(name="it"),
    "first": lambda L: L.Lambda(lambda x: x[:, 0], name="it"),
    "less the last": lambda L: L.Lambda(lambda x: x - x[:, -1:], name="it"),
    "cropping": lambda L: L.Cropping1D((1, 0), name="it"),
    "transposed": lambda L: L.Permute((2, 1), name="it"),
    "by position": lambda L: L.PReLU(name="it"),
}


@pytest.mark.parametrize("name", LOOKING_AHEAD)
def test_a_layer_that_looks_ahead_is_refused_by_name(keras3, name):
    model = fastinfer.from_keras(chain(keras3, [keras3.layers.Dense(3), LOOKING_AHEAD[name](keras3.layers)]))
    with pytest.raises(fastinfer.UnsupportedError, match="it'"):
        model.stream()
