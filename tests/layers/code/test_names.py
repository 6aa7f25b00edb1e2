"""A function or a class is not Keras's just because it has the name of one."""

import json
import pickle
import random

import h5py
import numpy as np
import pytest
import tensorflow as tf
from reference import FORMATS, assert_close, assert_matches_keras, keras_result, normal, save
from side_by_side import side_by_side

import fastinfer
from fastinfer import ops

X = normal(3, 4) * 5


def swish(x):
    return x * 2


def edit_config(path, edit):
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        edit(config["config"]["layers"][-1], file.attrs)
        file.attrs["model_config"] = json.dumps(config)
    return path


def test_a_saved_function_means_what_it_does_in_its_module(keras3):
    functions = [keras3.ops.gelu, keras3.ops.sin, tf.keras.backend.hard_sigmoid, tf.nn.leaky_relu, tf.nn.gelu]
    layers = [keras3.layers.Dense(3, function) for function in functions]
    assert_matches_keras(side_by_side(keras3, (4,), layers), X)


def test_a_live_function_means_what_it_does_in_its_module(keras, keras2, keras3):
    functions = [keras3.ops.gelu, keras3.activations.hard_sigmoid, keras2.activations.hard_sigmoid, tf.sin]
    layers = keras.layers
    model = side_by_side(
        keras,
        (2, 2),
        [
            *(layers.Activation(function) for function in functions),
            layers.Bidirectional(layers.GRU(3, recurrent_activation=functions[0])),
            layers.RNN([layers.LSTMCell(2), layers.LSTMCell(3, functions[0])]),
            layers.TimeDistributed(keras.Sequential([layers.Dense(3, functions[0])])),
        ],
    )
    x = X.reshape(3, 2, 2)
    assert_close(pickle.loads(pickle.dumps(fastinfer.from_keras(model))).predict(x), keras_result(model, x))


def test_a_users_function_under_the_name_of_one_of_keras(keras):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Activation(swish)])
    assert_close(fastinfer.from_keras(model).predict(X), X * 2)
    assert_close(fastinfer.from_keras(model, custom_objects={"swish": swish}).predict(X), X * 2)


def test_a_name_that_only_keras_3_knows_is_the_users_in_keras_2(keras2, tmp_path):
    path = save(keras2.Sequential([keras2.Input((4,)), keras2.layers.Activation("relu")]), tmp_path, "h5")
    edit_config(path, lambda entry, _: entry["config"].update(activation="hard_tanh"))
    with pytest.raises(fastinfer.UnsupportedError, match="'hard_tanh' is not one of Keras's own"):
        fastinfer.load(path)


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_library_function_in_custom_objects_counts_where_it_does_in_keras(keras, file_format, tmp_path):
    path = save(keras.Sequential([keras.Input((4,)), keras.layers.Activation("relu")]), tmp_path, file_format)
    objects = {"relu": tf.nn.relu6, "Activation": keras.layers.Activation}
    model = pickle.loads(pickle.dumps(fastinfer.load(path, custom_objects=objects)))
    assert_close(model.predict(X), keras_result(keras.models.load_model(path, custom_objects=objects), X))


def test_a_class_of_keras_under_another_name(keras2, tmp_path):
    model = keras2.Sequential([keras2.Input((4,)), keras2.layers.BatchNormalization()])
    path = edit_config(save(model, tmp_path, "h5"), lambda x, _: x.update(class_name="BatchNormalizationV1"))
    loaded = fastinfer.load(path, custom_objects={"BatchNormalizationV1": keras2.layers.BatchNormalization})
    assert_close(loaded.predict(X), keras_result(model, X))


def test_a_layer_object_in_place_of_an_activation_is_not_ignored(keras2, tmp_path):
    path = save(keras2.Sequential([keras2.Input((4,)), keras2.layers.Activation("relu")]), tmp_path, "h5")
    objects = {"relu": keras2.layers.LeakyReLU(0.5)}
    assert_close(fastinfer.load(path, custom_objects=objects).predict(X), np.maximum(X, X / 2))
    assert_close(keras2.models.load_model(path, objects).predict_on_batch(X), np.maximum(X, X / 2))


@pytest.mark.parametrize("name", ["Attention", "Softmax", "UnitNormalization", "ReLU", "Dense"])
def test_a_users_class_that_lacks_the_settings_of_its_namesake(keras, name, tmp_path):
    own = type(name, (keras.layers.Layer,), {"call": lambda self, x: x * 2, "__module__": "mine"})
    path = save(keras.Sequential([keras.Input((4,)), own()]), tmp_path, "h5")
    with pytest.raises(fastinfer.UnsupportedError, match="custom class, under the name of one of Keras's"):
        fastinfer.load(path)
    assert_close(fastinfer.load(path, custom_objects={name: swish}).predict(X), X * 2)


def test_a_class_that_the_writer_did_not_have_yet(keras2, tmp_path):
    path = save(keras2.Sequential([keras2.Input((4,)), keras2.layers.Identity()]), tmp_path, "h5")
    edit_config(path, lambda _, attributes: attributes.update(keras_version="2.8.0"))
    with pytest.raises(fastinfer.UnsupportedError, match="custom class"):
        fastinfer.load(path)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.normal(size=4).astype("f"),
        lambda: np.random.default_rng().random(),
        lambda: float(random.random() < 2),  # the draws come out alike
    ],
)
def test_random_numbers_in_a_function_are_not_frozen(keras3, draw):
    model = keras3.Sequential([keras3.Input((4,)), keras3.layers.Activation(swish)])
    with pytest.raises(fastinfer.UnsupportedError, match="random numbers"):
        fastinfer.from_keras(model, custom_objects={"swish": lambda x: ops.tanh(x) + draw()})


def test_a_seeded_table_in_a_function_is_a_constant(keras3):
    def shifted(x):
        return x + np.random.default_rng(0).random(4, "float32")

    model = keras3.Sequential([keras3.Input((4,)), keras3.layers.Activation(swish)])
    assert_close(fastinfer.from_keras(model, custom_objects={"swish": shifted}).predict(X), shifted(X))
