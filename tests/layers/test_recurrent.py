import numpy as np
import pytest
from keras import ops
from reference import FORMATS, assert_close, assert_matches_keras, normal, predictor, randomize, save

import fastinfer
from fastinfer.errors import InputError
from fastinfer.util.nest import flatten


def padded(steps=6, *frame):
    """Rows with no padding, and with it at the end, at the start, in the middle and throughout."""
    x = normal(5, steps, *(frame or [3]))
    x[1, -2:] = x[2, :2] = x[3, 1:3] = x[4] = 0
    return x


def side_by_side(keras, inputs, results):
    return keras.Model(inputs, flatten(results))


def plain_layers(layers):
    return [
        layers.SimpleRNN(4),
        layers.SimpleRNN(2, activation="relu", use_bias=False, return_sequences=True, go_backwards=True),
        layers.LSTM(17, return_sequences=True, return_state=True, dropout=0.2, recurrent_dropout=0.1),
        layers.LSTM(3, activation="softsign", recurrent_activation="hard_sigmoid", go_backwards=True),
        layers.LSTM(3, use_bias=False, activation="softmax"),
        layers.GRU(5, return_sequences=True, return_state=True),
        layers.GRU(4, reset_after=False, return_sequences=True, go_backwards=True),
        layers.GRU(2, use_bias=False),
    ]


def zeroing_layers(layers):
    return [
        layers.GRU(3, zero_output_for_mask=True, return_sequences=True, go_backwards=True),
        layers.LSTM(3, zero_output_for_mask=True, return_state=True),
    ]


def cell_layers(layers):
    stack = [layers.LSTMCell(4), layers.GRUCell(3), layers.LSTMCell(2)]
    return [
        layers.RNN(layers.SimpleRNNCell(3)),
        layers.RNN(layers.GRUCell(3, reset_after=False), return_sequences=True),
        layers.RNN(stack, return_sequences=True, return_state=True, go_backwards=True),
    ]


def bidirectional_layers(layers):
    backward = layers.GRU(2, return_sequences=True, go_backwards=True)
    return [
        layers.Bidirectional(layers.LSTM(3, return_sequences=True, return_state=True)),
        layers.Bidirectional(layers.GRU(3), merge_mode="sum"),
        layers.Bidirectional(layers.SimpleRNN(3, return_sequences=True), merge_mode="mul"),
        layers.Bidirectional(layers.RNN(layers.GRUCell(2), return_sequences=True), merge_mode="ave"),
        layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True), merge_mode=None),
        layers.Bidirectional(layers.SimpleRNN(3, return_sequences=True), backward_layer=backward),
    ]


@pytest.mark.parametrize(
    ("make", "masked"),
    [
        (plain_layers, False),
        (plain_layers, True),
        (zeroing_layers, True),
        (cell_layers, True),
        (bidirectional_layers, False),
        (bidirectional_layers, True),
    ],
)
def test_layers_on_any_length(keras, make, masked):
    inputs = keras.Input((None, 3))
    x = keras.layers.Masking()(inputs) if masked else inputs
    model = side_by_side(keras, inputs, [layer(x) for layer in make(keras.layers)])
    assert_matches_keras(model, padded(), normal(1, 1, 3))


def test_initial_states_show_only_after_the_first_unmasked_step(keras):
    layers = keras.layers
    inputs = [keras.Input((6, 3)), keras.Input((4,)), keras.Input((4,)), keras.Input((6,), dtype="bool")]
    x, (h, c, mask) = layers.Masking()(inputs[0]), inputs[1:]
    results = [
        layers.LSTM(4, return_sequences=True, return_state=True)(x, initial_state=[h, c]),
        layers.GRU(4, go_backwards=True, unroll=True)(x, initial_state=h),
        layers.GRU(4, return_sequences=True)(inputs[0], initial_state=h, mask=mask),
        layers.SimpleRNN(4)(inputs[0], initial_state=[c]),
        layers.Bidirectional(layers.GRU(4, return_state=True))(x, initial_state=[h, c]),
    ]
    model = side_by_side(keras, inputs, results)
    assert_matches_keras(model, [padded(), normal(5, 4, seed=1), normal(5, 4, seed=2), padded().any(-1)])


def test_an_initial_state_can_be_read_again_after_the_loop(keras):
    layers, x = keras.layers, keras.Input((5, 3))
    start = layers.Dense(4, "tanh")(layers.GlobalMaxPooling1D()(x))
    ends = [layers.GRU(4)(x, initial_state=start), layers.LSTM(4)(x, initial_state=[start, start])]
    assert_matches_keras(keras.Model(x, layers.Add()([*ends, start])), normal(1, 5, 3), normal(7, 5, 3))


def test_masks_are_handed_on_as_in_that_generation(keras):
    layers = keras.layers
    inputs = [keras.Input((6, 3)), keras.Input((6,), dtype="bool")]
    x = layers.Masking()(inputs[0])
    sequences = [
        layers.GRU(3, return_sequences=True)(x),
        layers.GRU(3, return_sequences=True)(inputs[0], mask=inputs[1]),
        layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True))(x),
        layers.TimeDistributed(layers.Dense(2))(x),
    ]
    model = side_by_side(keras, inputs, [layers.SimpleRNN(2)(y) for y in sequences])
    assert_matches_keras(model, [padded(), normal(5, 6) > 0])


def test_a_cell_called_for_one_step(keras3):
    inputs = [keras3.Input((3,)), keras3.Input((4,)), keras3.Input((4,))]
    model = side_by_side(keras3, inputs, keras3.layers.LSTMCell(4)(inputs[0], inputs[1:]))
    assert_matches_keras(model, [normal(2, 3), normal(2, 4, seed=1), normal(2, 4, seed=2)])


def test_time_major(keras2):
    layers = keras2.layers
    inputs = keras2.Input((None, 3))
    x = layers.Masking()(inputs)
    results = [
        layers.LSTM(4, time_major=True, return_sequences=True, return_state=True)(x),
        layers.Bidirectional(layers.GRU(2, time_major=True, return_sequences=True))(x),
    ]
    assert_matches_keras(side_by_side(keras2, inputs, results), padded().swapaxes(0, 1))


def test_float64(keras):
    inputs = keras.Input((6, 3), dtype="float64")
    model = keras.Model(inputs, keras.layers.LSTM(3, dtype="float64")(inputs))
    assert_matches_keras(model, padded().astype("float64"), tolerance=1e-12)


@pytest.mark.parametrize(("rank", "frame"), [(1, (7, 2)), (2, (5, 6, 2)), (3, (3, 4, 3, 2))])
def test_conv_lstm(keras, rank, frame):
    layers, conv_lstm = keras.layers, getattr(keras.layers, f"ConvLSTM{rank}D")
    inputs = keras.Input((None, *frame))
    sequence, *states = conv_lstm(3, 2, padding="same", return_sequences=True, return_state=True)(inputs)
    results = [
        sequence,
        conv_lstm(3, 3, padding="same", use_bias=False)(inputs, initial_state=states),
        conv_lstm(2, 3, strides=2, go_backwards=True)(inputs),
        conv_lstm(2, 2, dilation_rate=2)(inputs),
        layers.Bidirectional(conv_lstm(2, 1, return_sequences=True))(layers.Masking()(inputs)),
    ]
    assert_matches_keras(side_by_side(keras, inputs, results), padded(4, *frame))


def test_conv_lstm_channels_first(keras, tmp_path):
    """TensorFlow cannot be relied on to run this format on a CPU, so its twin gives the numbers."""

    def build(shape, data_format):
        inputs = keras.Input(shape)
        options = {"return_sequences": True, "return_state": True, "data_format": data_format}
        return side_by_side(keras, inputs, keras.layers.ConvLSTM2D(3, (2, 3), **options)(inputs))

    twin, model = randomize(build((3, 4, 5, 2), "channels_last")), build((3, 2, 4, 5), "channels_first")
    model.set_weights(twin.get_weights())
    x = normal(2, 3, 4, 5, 2)
    got = predictor(save(model, tmp_path, "keras"))(np.moveaxis(x, -1, -3))
    assert_close(got, [np.moveaxis(y, -1, -3) for y in twin(x)])


def test_time_distributed(keras):
    layers = keras.layers
    inputs = keras.Input((None, 4, 3))
    encoder = keras.Sequential([keras.Input((4, 3)), layers.BatchNormalization(), layers.GRU(2)])
    wrapped = [layers.Dense(2, activation="softmax"), layers.Flatten(), layers.LSTM(3), encoder]
    model = side_by_side(keras, inputs, [layers.TimeDistributed(layer)(inputs) for layer in wrapped])
    assert_matches_keras(model, normal(2, 5, 4, 3), normal(1, 1, 4, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[::-1],
        lambda x: x - x[:1],
        lambda x: ops.cumsum(x, axis=0),
        lambda x: x / ops.cast(ops.shape(x)[0], "float32"),
    ],
)
def test_time_distributed_mixes_the_rows_of_one_step_only(keras3, function, tmp_path):
    inputs, x = keras3.Input((3, 4)), normal(5, 3, 4)
    inner = keras3.layers.Lambda(function, output_shape=(4,))
    model = keras3.Model(inputs, keras3.layers.TimeDistributed(inner)(inputs))
    model.save(path := tmp_path / "model.keras")
    for fast in (fastinfer.load(path), fastinfer.from_keras(model)):
        assert_close(fast.predict(x), model.predict(x, verbose=0))


def test_time_distributed_masks_words_and_then_sentences(keras2):
    layers = keras2.layers
    inputs = keras2.Input((3, 4), dtype="int32")
    words = layers.TimeDistributed(layers.Embedding(9, 3, mask_zero=True))(inputs)
    model = keras2.Model(inputs, layers.GRU(2)(layers.TimeDistributed(layers.GRU(3))(words)))
    ids = np.random.default_rng(0).integers(0, 9, (2, 3, 4), "int32")
    ids[0, 1] = ids[1, :, 2:] = 0
    assert_matches_keras(model, ids)


@pytest.mark.parametrize("file_format", FORMATS)
def test_stateful_layers_carry_on_from_the_last_call(keras, file_format, tmp_path):
    layers = keras.layers
    inputs = [keras.Input((None, 3), batch_size=5), keras.Input((2,), batch_size=5)]
    x = layers.Masking()(inputs[0])
    results = [
        layers.LSTM(4, stateful=True, return_sequences=True)(x),
        layers.Bidirectional(layers.GRU(2, stateful=True))(x),
        layers.SimpleRNN(2, stateful=True)(x, initial_state=inputs[1]),
    ]
    model = randomize(side_by_side(keras, inputs, results))
    loaded = fastinfer.load(save(model, tmp_path, file_format))
    calls = [[x, normal(5, 2)] for x in (normal(5, 2, 3), padded(), normal(5, 1, 3))]
    expected = [[np.asarray(y) for y in model(call)] for call in calls]
    for call, want in zip(calls, expected, strict=True):
        with pytest.raises(InputError, match="5 rows"):
            loaded.predict([normal(4, 2, 3), normal(4, 2)])
        assert_close(loaded.predict(call), want)
    loaded.reset_states()
    assert_close(loaded.predict(calls[0]), expected[0])


def test_training_true_without_dropout_changes_nothing(keras2):
    inputs = keras2.Input((4, 3))
    assert_matches_keras(keras2.Model(inputs, keras2.layers.GRU(2)(inputs, training=True)), normal(2, 4, 3))
