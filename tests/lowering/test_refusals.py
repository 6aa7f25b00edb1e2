"""What cannot be computed as Keras would is refused, by the layer's name."""

import json

import h5py
import numpy as np
import pytest
from reference import predictor, save
from side_by_side import side_by_side

from fastinfer.errors import ModelFileError, UnsupportedError


def with_settings(keras, folder, layer, **settings):
    """An HDF5 file of one layer, whose config was changed after saving."""
    path = save(side_by_side(keras, (4,), [layer]), folder, "h5")
    with h5py.File(path, "r+") as file:
        model = json.loads(file.attrs["model_config"])
        model["config"]["layers"][1]["config"].update(settings)
        file.attrs["model_config"] = json.dumps(model)
    return path


def test_one_error_lists_all_unsupported_layers(keras, tmp_path):
    class Doubling(keras.layers.Layer):
        def call(self, x):
            return x * 2

    def squash(x):
        return x / 2

    pinv = keras.ops.pinv if hasattr(keras, "ops") else pytest.importorskip("tensorflow").linalg.pinv
    layers = [
        Doubling(name="mine"),
        keras.Sequential([keras.layers.Lambda(lambda x: x if x.shape else -x, (4,), name="nested_code")]),
        keras.layers.Dense(2, squash, name="own_activation"),
        keras.layers.Dense(2, name="innocent"),
        pinv,
    ]
    with pytest.raises(UnsupportedError) as raised:
        predictor(save(side_by_side(keras, (4,), layers), tmp_path, "keras"))
    _, *lines = str(raised.value).partition("\nPass each class")[0].lower().splitlines()
    assert len(lines) == 4
    for words in ("'mine' (doubling)", "'nested_code' (lambda)", "squash", "pinv is not implemented"):
        assert any(words in line for line in lines)


def test_an_unknown_setting(keras, tmp_path):
    path = with_settings(keras, tmp_path, keras.layers.Dense(3, name="head"), temperature=2)
    with pytest.raises(UnsupportedError, match=r"'head'.*temperature=2"):
        predictor(path)


@pytest.mark.parametrize("saved_with_bias", [False, True], ids=["missing", "left over"])
def test_a_weight_too_few_or_too_many(keras, tmp_path, saved_with_bias):
    layer = keras.layers.Dense(3, use_bias=saved_with_bias, name="head")
    with pytest.raises(ModelFileError, match="head"):
        predictor(with_settings(keras, tmp_path, layer, use_bias=not saved_with_bias))


@pytest.mark.parametrize("units", ["3", -1, None, [3], 2.5])
def test_a_setting_of_the_wrong_kind(keras3, tmp_path, units):
    with pytest.raises(ModelFileError, match="head"):
        predictor(with_settings(keras3, tmp_path, keras3.layers.Dense(3, name="head"), units=units))


def test_a_quantized_layer(keras3, tmp_path):
    model = side_by_side(keras3, (4,), [keras3.layers.Dense(3, name="head")])
    model(np.zeros((1, 4)))
    model.quantize("float8")
    with pytest.raises(UnsupportedError, match=r"'head'.*float8"):
        predictor(save(model, tmp_path, "keras"))


@pytest.mark.parametrize(("kind", "argument"), [("Dense", 2), ("Rescaling", 0.5)])
def test_weights_and_constants_that_keras_cuts_to_integers(keras3, kind, argument, tmp_path):
    layer = getattr(keras3.layers, kind)(argument, name="whole")
    with pytest.raises(UnsupportedError, match=r"'whole'.*in int32"):
        predictor(with_settings(keras3, tmp_path, layer, dtype="int32"))


def test_no_replacement_is_offered_for_a_custom_cell(keras3, tmp_path):
    class Mine(keras3.layers.SimpleRNNCell):
        pass

    with pytest.raises(UnsupportedError, match="custom class") as raised:
        predictor(save(side_by_side(keras3, (4, 3), [keras3.layers.RNN(Mine(2))]), tmp_path, "keras"))
    assert "Pass each class" in str(raised.value)
    assert "def " not in str(raised.value)


def test_attention_whose_scores_would_overflow_in_keras(keras3, tmp_path):
    model = side_by_side(keras3, (3, 4), [lambda x: keras3.layers.Attention()([x, x])], "uint8")
    with pytest.raises(UnsupportedError, match="scores in uint8"):
        predictor(save(model, tmp_path, "keras"))


def test_a_stack_of_the_rows_of_one_tensor(keras2, tmp_path):
    model = side_by_side(keras2, (3, 4), [pytest.importorskip("tensorflow").stack])
    with pytest.raises(UnsupportedError, match="one tensor"):
        predictor(save(model, tmp_path, "h5"))


def test_attention_whose_parts_are_quantized(keras3, tmp_path):
    model = side_by_side(keras3, (3, 4), [lambda x: keras3.layers.MultiHeadAttention(2, 2)(x, x)])
    model.quantize("int8")
    with pytest.raises(ModelFileError, match="They are quantized"):
        predictor(save(model, tmp_path, "keras"))
