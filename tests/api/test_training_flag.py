"""`model(x, training=True)`: noise has Keras's distribution, and statistics are those of the batch."""

import pickle

import numpy as np
import pytest
from reference import assert_close, keras_result, normal, randomize
from scipy import stats
from side_by_side import side_by_side
from tapes import interpreted

import fastinfer
from fastinfer import UnsupportedError


def test_dropout_draws_anew_and_follows_the_seed(keras):
    original, x = side_by_side(keras, (500,), [keras.layers.Dropout(0.25)]), np.ones((4, 500), "float32")
    model, twin = (fastinfer.from_keras(original, seed=1) for _ in range(2))
    first, second = model(x, training=True), model(x, training=True)
    assert set(first.numpy().flat) == {0, np.float32(4 / 3)} and 0.2 < np.mean(first == 0) < 0.3
    assert (first != second).any() and (twin(x, training=True) == first).all()
    assert (model.predict(x) == x).all() and (model(x) == x).all()


def test_batch_statistics_are_used_and_never_stored(keras):
    norm = keras.layers.BatchNormalization
    layers = [norm(), norm(axis=1, scale=False), norm(trainable=False), lambda x: norm()(x, training=True)]
    original, x = randomize(side_by_side(keras, (3, 4), layers)), normal(40, 3, 4) + 5
    model, weights = fastinfer.from_keras(original), original.get_weights()
    results = model(x, training=True), model(x)
    assert_close(model.get_weights(), weights, 0)
    assert_close(results[1], keras_result(original, x))
    assert_close(results[0], [y.numpy() for y in original(x, training=True)])
    model.set_weights(original.get_weights())
    assert_close(model(x, training=True), [y.numpy() for y in original(x, training=True)])


def test_a_saved_flag_reaches_the_layers_that_it_does_in_keras(keras):
    """In Keras 3.16, those are all that run later."""
    norm, x = keras.layers.BatchNormalization, keras.Input((4,))
    frozen = keras.Sequential([norm()])(first := norm()(x), training=False)
    live = norm()(after_frozen := norm()(frozen + 1), training=True)
    original, x = (
        randomize(keras.Model(x, [first, frozen, after_frozen, norm()(2 * live + 1)])),
        normal(6, 4) + 2,
    )
    for training in (False, True):
        got = interpreted(original, training=training)(x)
        assert_close(got, [y.numpy() for y in original(x, training=training)], 1e-4)


def test_batch_statistics_under_time_distributed(keras):
    """Keras 3 has statistics for each step, and Keras 2 for all steps together."""
    layers = keras.layers
    inner = keras.Sequential([layers.Dense(2), layers.BatchNormalization()])
    original, x = randomize(side_by_side(keras, (3, 4), [layers.TimeDistributed(inner)])), normal(6, 3, 4)
    assert_close(interpreted(original, training=True)(x), original(x, training=True).numpy(), 1e-4)


def test_batch_statistics_heed_the_mask(keras3):
    layers, x = keras3.layers, normal(4, 3, 2) + 1
    x[1:, 2] = 0
    original = randomize(
        side_by_side(keras3, (3, 2), [lambda x: layers.BatchNormalization()(layers.Masking()(x))])
    )
    assert_close(interpreted(original, training=True)(x), original(x, training=True).numpy())


def noisy_layers(keras):
    layers, both = keras.layers, {"dropout": 0.3, "recurrent_dropout": 0.4}
    return {
        "SimpleRNN": layers.SimpleRNN(1, **both),
        "LSTM": layers.LSTM(1, dropout=0.3),
        "LSTM, both": layers.LSTM(1, **both),
        "LSTM, unrolled": layers.LSTM(1, dropout=0.3, unroll=True),
        "GRU": layers.GRU(1, dropout=0.3),
        "GRU, both": layers.GRU(1, go_backwards=True, **both),
        "GRU, reset first": layers.GRU(1, reset_after=False, **both),
        "cell": layers.RNN(layers.LSTMCell(1, recurrent_dropout=0.4)),
        "ConvLSTM": lambda x: layers.ConvLSTM1D(1, 1, **both)(layers.Reshape((2, 1, 1))(x)),
        "MultiHeadAttention": lambda x: layers.MultiHeadAttention(1, 2, dropout=0.3)(x, x),
        "Attention": lambda x: layers.Attention(dropout=0.3)([x, x]),
    }


def test_dropout_within_layers_has_the_distribution_of_keras(keras):
    """The layers are so small that a row has few outcomes, which show how many masks there are."""
    named, x = noisy_layers(keras), np.tile(np.float32([[[1.5], [-1]]]), (4000, 1, 1))
    original = randomize(side_by_side(keras, (2, 1), named.values()))
    pairs = zip(interpreted(original, training=True)(x), original(x, training=True), strict=True)
    for name, (ours, theirs) in zip(named, pairs, strict=True):
        ours, theirs = (np.sort(np.reshape(y, (len(x), -1)).sum(1)) for y in (ours, theirs))
        distances = abs(ours[:, None] - np.unique(theirs)).min(1)
        assert np.ptp(theirs) > 1e-3 and np.mean(distances < 2e-6) > 0.98, name
        nearest = np.unique(theirs)[abs(ours[:, None] - np.unique(theirs)).argmin(1)]
        assert stats.ks_2samp(nearest, theirs).pvalue > 1e-4, name


def test_stochastic_depth_drops_whole_rows(keras3):
    from keras.src.applications.convnext import StochasticDepth

    [y] = interpreted(side_by_side(keras3, (2, 3), [StochasticDepth(0.5)]), training=True)(
        np.ones((200, 2, 3), "float32")
    )
    assert set(y.sum((1, 2))) == {0, 12} and 0.8 < y.mean() < 1.2


def test_traced_code_is_traced_again_or_refused(keras):
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__(name="block")
            self.dropout = keras.layers.Dropout(0.5)

        def call(self, x, training=False):
            return self.dropout(x, training=training) + (10 if training else 0)

    model, x = fastinfer.from_keras(side_by_side(keras, (50,), [Block()])), np.ones((2, 50), "float32")
    with pytest.raises(UnsupportedError, match=r"'block'.*training=True"):
        pickle.loads(pickle.dumps(model))(x, training=True)
    assert set(model(x, training=True).numpy().flat) == {10, 12} and set(model(x).numpy().flat) == {1}


def test_traced_code_stores_no_statistics(keras):
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.of_images, self.of_rows = (keras.layers.BatchNormalization() for _ in range(2))

        def call(self, x, training=False):
            return self.of_rows(self.of_images(x, training=training)[:, 0, 0], training=training)

    original, x = side_by_side(keras, (2, 2, 3), [Block()]), normal(6, 2, 2, 3) + 1
    original(x)
    model, weights = fastinfer.from_keras(randomize(original)), original.get_weights()
    result = model(x, training=True).numpy()
    assert_close([model.get_weights(), original.get_weights()], [weights, weights], 0)
    assert_close(
        [model(x).numpy(), result], [keras_result(original, x), original(x, training=True).numpy()], 1e-4
    )


def test_what_has_no_training_mode_here_is_refused(keras3, tmp_path):
    original = side_by_side(keras3, (4, 4, 3), [keras3.layers.RandomFlip(name="flip")])
    with pytest.raises(UnsupportedError, match=r"'flip'.*training=True"):
        fastinfer.from_keras(original)(normal(1, 4, 4, 3), training=True)
    original.export(tmp_path / "saved", verbose=False)
    with pytest.raises(UnsupportedError, match="training=True"):
        fastinfer.load(tmp_path / "saved")(normal(1, 4, 4, 3), training=True)
