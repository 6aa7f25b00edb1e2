"""Models whose wiring, or whose arguments, are easy to misread."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
from reference import FORMATS, assert_close, assert_matches_keras, keras_result, normal, randomize, save

import fastinfer

X = normal(3, 4)
IDS = np.array([[1, 2, 0, 0], [3, 0, 0, 0]], "int32")


def test_mask_none_turns_the_mask_off_in_keras_2_alone(keras):
    layers, ids = keras.layers, keras.Input((4,), dtype="int32")
    x = layers.Embedding(5, 3, mask_zero=True)(ids)
    outputs = [
        layers.LSTM(2)(layers.GRU(3, return_sequences=True)(x, mask=None)),
        layers.Bidirectional(layers.SimpleRNN(2))(x, mask=None),
        layers.GlobalAveragePooling1D()(x, mask=None),
        layers.Attention()([x, x], mask=None),
    ]
    assert_matches_keras(keras.Model(ids, outputs), IDS)


@pytest.mark.parametrize(
    ("kind", "keys"), [(dict, "bca"), (OrderedDict, "bca"), (dict, (10, 2, 33)), (dict, ("10", "2", "33"))]
)
def test_the_order_of_a_nested_models_outputs(keras, kind, keys):
    x = keras.Input((4,))
    inner = keras.Model(x, kind((key, keras.layers.Dense(2)(x)) for key in keys))
    x = keras.Input((4,))
    results = inner(x)
    model = keras.Model(x, keras.layers.Concatenate()([results[key] for key in keys]))
    assert_matches_keras(model, X)
    assert_close(copy.copy(fastinfer.from_keras(model)).predict(X), keras_result(model, X))


def test_integer_keys_whose_order_only_the_live_model_shows(keras, tmp_path):
    x = keras.Input((4,))
    hidden = keras.layers.Dense(4)(x)
    inner = keras.Model(x, {10: hidden, 2: keras.layers.Dense(4)(hidden)})
    x = keras.Input((4,))
    results = inner(x)
    model = keras.Model(x, {7: keras.layers.Subtract()([results[10], results[2]]), 11: results[2]})
    assert_close(fastinfer.from_keras(model).predict(X), keras_result(model, X))
    with pytest.raises(fastinfer.UnsupportedError, match="whether the keys were integers"):
        fastinfer.load(save(model, tmp_path, "h5"))


def test_a_sequential_that_starts_by_merging(keras):
    model = keras.Sequential([keras.layers.Subtract(), keras.layers.Dense(2)])
    pair = [X, X[::-1] * 2]
    model(pair)
    assert_matches_keras(model, pair, formats=["keras"] if keras.__name__ == "keras" else FORMATS)


def test_a_nested_sequential_that_starts_by_merging(keras2):
    inputs = [keras2.Input((4,)), keras2.Input((4,))]
    inner = keras2.Sequential([keras2.layers.Subtract(), keras2.layers.Dense(2)])
    assert_matches_keras(keras2.Model(inputs, inner(inputs)), [X, X[::-1] * 2])


def test_a_sequential_that_starts_by_merging_and_records_no_shapes(keras3, tmp_path):
    model = keras3.Sequential([keras3.layers.Add(), keras3.layers.Dense(2)])
    model([X, X])
    with pytest.raises(fastinfer.UnsupportedError, match="how many inputs"):
        fastinfer.load(save(model, tmp_path, "h5")).predict([X, X])


def test_a_sequential_hands_on_all_results_of_a_layer(keras3):
    layers = keras3.layers
    for rest in ([], [layers.Concatenate()]):
        model = keras3.Sequential([keras3.Input((2, 2)), layers.LSTM(3, return_state=True), *rest])
        assert_matches_keras(model, X.reshape(3, 2, 2))


def test_a_layer_that_stands_twice_in_a_live_sequential(keras):
    dense, relu = keras.layers.Dense(4, "tanh"), keras.layers.ReLU()
    model = randomize(keras.Sequential([keras.Input((4,)), dense, relu, keras.layers.Dense(4), dense, relu]))
    fast = copy.copy(fastinfer.from_keras(model))
    assert_close(fast.predict(X), keras_result(model, X))
    assert_close(fast.get_weights(), model.get_weights(), 0)


def test_constants_as_arguments(keras):
    layers, x = keras.layers, keras.Input((2, 2), batch_size=3)
    states = [tf.constant(normal(3, 5, seed=seed)) for seed in (1, 2)]
    outputs = [
        layers.Multiply()([x, tf.constant(normal(3, 2, 2))]),
        layers.Add()([x, x, tf.constant([[[1.0, 2.0]]] * 3)]),
        layers.Concatenate()([x, tf.constant(normal(3, 2, 1))]),
        layers.GRU(5)(x, initial_state=states[0]),
        layers.LSTM(5)(x, initial_state=states),
        layers.MultiHeadAttention(1, 2)(x, x, attention_mask=tf.constant([[[True, False], [True, True]]])),
    ]
    formats = FORMATS if keras.__name__ == "keras" else ["h5"]
    assert_matches_keras(keras.Model(x, outputs), X.reshape(3, 2, 2), formats=formats)


@pytest.mark.parametrize("rows", [1, 3])
def test_inputs_in_nested_lists(keras, rows):
    steps, states = keras.Input((2, 2)), [keras.Input((5,))]
    model = keras.Model([steps, states], keras.layers.GRU(5)(steps, initial_state=states))
    x, h = normal(rows, 2, 2), normal(rows, 5)
    fast, want = fastinfer.from_keras(model), keras_result(model, [x, [h]])
    for given in ([x, [h]], [x, h], [[x], (h,)], [[x, h]]):
        assert_close(fast.predict(given), want)


def test_strings_that_are_rearranged_before_a_lookup(keras):
    layers = keras.layers
    a, b = keras.Input((2, 2), dtype="string"), keras.Input((3,), dtype="string")
    joined = layers.Concatenate()([layers.Flatten()(layers.Permute((2, 1))(a)), b])
    texts = [joined, joined[:, 3:5], a[:, 1], b[:, ::-1], layers.Reshape((3, 1))(b)]
    outputs = [layers.StringLookup(vocabulary=list("abcdefg"))(text) for text in texts]
    model = keras.Model([a, b], [*outputs, layers.Hashing(9)(joined)])
    letters = np.array(list("abcdefghijklmn"), object)
    assert_matches_keras(model, [letters[:8].reshape(2, 2, 2), letters[8:].reshape(2, 3)], formats=["keras"])


def test_strings_are_not_computed_with(keras2):
    text = keras2.Input((1,), dtype="string")
    model = keras2.Model(text, keras2.layers.StringLookup(vocabulary=["aa"])(text + text))
    with pytest.raises(fastinfer.UnsupportedError, match="computes with strings"):
        fastinfer.from_keras(model)


@pytest.mark.parametrize("file_format", FORMATS)
def test_outputs_need_only_the_layers_before_them(keras, file_format, tmp_path):
    class Sampling(keras.layers.Dense):
        pass

    layers, x = keras.layers, keras.Input((4,))
    mean = layers.Dense(4, name="mean")(layers.BatchNormalization()(x))
    encoder = keras.Model(x, Sampling(4)(layers.Add()([mean, layers.Dense(4)(x)])))
    x = keras.Input((4,))
    first = layers.Dense(4, name="first")(x)
    model = randomize(keras.Model(x, layers.Dense(2, name="last")(encoder(first))))
    path, hidden = save(model, tmp_path, file_format), keras_result(keras.Model(x, first), X)
    want = [keras_result(keras.Model(encoder.input, mean), hidden), hidden]
    fast = fastinfer.load(path, outputs=["mean", "first"])
    assert_close([fast.predict(X), copy.copy(fast).predict(X)], [want, want])
    with pytest.raises(fastinfer.UnsupportedError, match="Sampling"):
        fastinfer.load(path, outputs=["last"])
