"""What a file records only in part: its release, Keras's global settings, and maps of dtype policies."""

import json

import numpy as np
import pytest
from reference import assert_close, assert_matches_keras, keras_result, normal, randomize, save
from side_by_side import side_by_side

import fastinfer

IDS = np.array([[1, 2, 0, 0], [3, 0, 0, 0]], "int32")


def load_as_json(model, folder, edit=lambda document: None, encoding="utf-8"):
    document = json.loads(randomize(model).to_json())
    edit(document)
    (folder / "model.json").write_text(json.dumps(document), encoding)
    model.save_weights(folder / "model.weights.h5")
    return fastinfer.load(folder / "model.json", weights=folder / "model.weights.h5")


def stacked_recurrent(keras):
    layers = keras.layers
    return [layers.Embedding(5, 3, mask_zero=True), layers.GRU(3, return_sequences=True), layers.LSTM(2)]


def test_a_json_shows_its_release_by_its_spelling(keras3, tmp_path):
    sequential = keras3.Sequential([keras3.Input((4,), dtype="int32"), *stacked_recurrent(keras3)])
    for model in (sequential, keras3.Model(sequential.inputs[0], sequential.outputs[0])):
        assert_close(load_as_json(model, tmp_path).predict(IDS), keras_result(model, IDS))


def test_a_json_of_an_uncertain_release_is_refused_only_where_that_matters(keras3, tmp_path):
    def model_with(activation):
        return side_by_side(keras3, (4,), [keras3.layers.Dense(3, activation)])

    x, same, changed = normal(3, 4), model_with("tanh"), model_with("sparsemax")
    assert_close(load_as_json(same, tmp_path).predict(x), keras_result(same, x))
    with pytest.raises(fastinfer.UnsupportedError, match=r'3\.15\.0 than in 3\.16\.0.*"keras_version"'):
        load_as_json(changed, tmp_path)
    settled = load_as_json(changed, tmp_path, lambda document: document.update(keras_version="3.16.0"))
    assert_close(settled.predict(x), keras_result(changed, x))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_json_in_any_unicode_encoding(keras3, encoding, tmp_path):
    model, x = side_by_side(keras3, (4,), [keras3.layers.Dense(3)]), normal(3, 4)
    assert_close(load_as_json(model, tmp_path, encoding=encoding).predict(x), keras_result(model, x))


def policy_map(keras, **policies):
    entries = {key: keras.dtype_policies.get(name) for key, name in policies.items()}
    return keras.dtype_policies.DTypePolicyMap("float32", entries)


def test_a_map_of_policies(keras3):
    policies = policy_map(keras3, **{"head": "float64", "wide_.*": "float64", "small": "int8_from_float32"})
    names = ["head", "wide_1", "small", "header"]
    layers = [keras3.layers.Dense(3, name=name, dtype=policies) for name in names]
    model = side_by_side(keras3, (4,), layers)
    assert [y.dtype for y in keras_result(model, normal(3, 4))] == [
        "float64",
        "float64",
        "float32",
        "float32",
    ]
    assert_matches_keras(model, normal(3, 4), formats=["keras"])


@pytest.mark.parametrize("key", ["attention/query", "(a+)+b"])
def test_a_map_that_gives_a_layer_no_one_policy(keras3, key):
    x = keras3.Input((2, 2))
    layer = keras3.layers.MultiHeadAttention(
        1, 2, name="attention", dtype=policy_map(keras3, **{key: "float64"})
    )
    with pytest.raises(fastinfer.UnsupportedError, match="DTypePolicyMap"):
        fastinfer.from_keras(keras3.Model(x, layer(x, x)))


@pytest.fixture(params=["channels_first", "channels_last"])
def data_format(keras3, request):
    keras3.config.set_image_data_format(request.param)
    yield request.param
    keras3.config.set_image_data_format("channels_last")


def test_a_vector_of_scales_follows_the_global_data_format(keras3, data_format, tmp_path):
    def model_of(shape, *more):
        return keras3.Sequential([keras3.Input(shape), keras3.layers.Rescaling([0.5, 2, -1], 1.0), *more])

    oblong = (3, 4, 5) if data_format == "channels_first" else (4, 5, 3)
    assert_matches_keras(model_of(oblong), normal(2, *oblong))
    cube, bare = normal(2, 3, 3, 3), model_of((3, 3, 3))
    assert_matches_keras(model_of((3, 3, 3), keras3.layers.Flatten()), cube)
    assert_close(fastinfer.from_keras(bare).predict(cube), keras_result(bare, cube))
    with pytest.raises(fastinfer.UnsupportedError, match="image_data_format"):
        fastinfer.load(save(bare, tmp_path, "keras"))


def test_a_changed_epsilon_is_not_ignored(keras):
    model = side_by_side(keras, (1,), [keras.layers.Normalization(mean=0.0, variance=1e-8)])
    keras.backend.set_epsilon(1e-3)
    try:
        with pytest.raises(fastinfer.UnsupportedError, match="epsilon"):
            fastinfer.from_keras(model)
    finally:
        keras.backend.set_epsilon(1e-7)


def test_statistics_for_some_of_the_kept_axes(keras):
    def layer(axis, *shape):
        values = np.arange(1.0, np.prod(shape) + 1).reshape(shape).tolist()
        return keras.layers.Normalization(axis, mean=values, variance=values)

    layers = [layer(1, 3), layer((1, 2), 3, 1), layer((1, 3), 3), layer((1, 2), 3, 3)]
    assert_matches_keras(side_by_side(keras, (3, 3, 3), layers), normal(2, 3, 3, 3))


def test_float64_layers_round_their_settings_where_keras_does(keras, tmp_path):
    layers, seconds = keras.layers, 1.7e9 + 21
    exact = [
        layers.Normalization(mean=np.array([seconds]), variance=np.array([2.1]), dtype="float64"),
        layers.Rescaling(np.float64(0.1), dtype="float64"),
    ]
    rounded = [
        layers.Normalization(mean=seconds, variance=2.1, dtype="float64"),
        layers.Rescaling(0.1, dtype="float64"),
    ]
    model, x = side_by_side(keras, (1,), exact + rounded, "float64"), seconds + np.arange(3.0)[:, None]
    assert_close(fastinfer.from_keras(model).predict(x), keras_result(model, x), 1e-12)
    path = save(model, tmp_path, "keras")
    assert_close(fastinfer.load(path).predict(x), keras_result(keras.models.load_model(path), x), 1e-12)
