"""Where Keras 3 has changed its mind. The expected values are those that the versions named here give."""

import json
import zipfile

import numpy as np
import pytest
from reference import predictor, save
from side_by_side import side_by_side


@pytest.fixture
def predictor_as(tmp_path):
    """Loads a model as though another version had saved it."""

    def load(version, model):
        path = tmp_path / "earlier.keras"
        with zipfile.ZipFile(save(model, tmp_path, "keras")) as source, zipfile.ZipFile(path, "w") as target:
            target.writestr("metadata.json", json.dumps({"keras_version": version}))
            for name in ("config.json", "model.weights.h5"):
                target.writestr(name, source.read(name))
        return predictor(path)

    return load


def test_statistics_are_aligned_with_the_input(keras3, predictor_as):
    """In 3.8 to 3.13. Later releases reject these, so they are put in after the layer is built."""
    layers = [keras3.layers.Normalization(axis, mean=0.0, variance=1.0) for axis in (1, (1, 2))]
    model, x = side_by_side(keras3, (2, 2, 2), layers), np.zeros((1, 2, 2, 2), "float32")
    layers[0].input_mean, layers[1].input_mean = [[[1.0]], [[2.0]]], [[1.0], [2.0]]
    for y, layer in zip(predictor_as("3.10.0", model)(x), layers, strict=True):
        np.testing.assert_allclose(y, x - layer.input_mean)


def test_predict_overrides_the_training_flag(keras3, predictor_as):
    model = side_by_side(keras3, (50,), [lambda x: keras3.layers.Dropout(0.5)(x, training=True)])
    x = np.ones((2, 50), "float32")
    np.testing.assert_array_equal(predictor_as("3.15.0", model)(x), x)


def test_sparsemax_does_not_sum_to_one(keras3, predictor_as):
    model = side_by_side(keras3, (3,), [keras3.layers.Activation("sparsemax"), keras3.ops.sparsemax])
    for y in predictor_as("3.15.0", model)(np.array([[1, 0.5, -1]], "float32")):
        np.testing.assert_allclose(y, [[0.25, 0, 0]])


def test_a_quotient_is_rounded_before_its_floor_is_taken(keras3, predictor_as):
    model = side_by_side(keras3, (1,), [lambda x: x // 0.1])
    assert predictor_as("3.15.1", model)(np.ones((1, 1), "float32")).tolist() == [[10]]


def test_layer_normalization_of_integers_gives_floats(keras3, predictor_as):
    model = side_by_side(keras3, (2,), [keras3.layers.LayerNormalization(epsilon=3)], "int32")
    np.testing.assert_allclose(predictor_as("3.10.0", model)(np.array([[1, 3]], "int32")), [[-0.5, 0.5]])


def test_one_hot_keeps_a_last_axis_of_size_one(keras3, predictor_as):
    layers = [
        keras3.layers.CategoryEncoding(3, "one_hot"),
        keras3.layers.Discretization([0, 2], output_mode="one_hot"),
    ]
    for y in predictor_as("3.3.3", side_by_side(keras3, (1,), layers))(np.ones((1, 1), "float32")):
        assert y.tolist() == [[[0, 1, 0]]]


def test_merges_drop_their_masks(keras3, predictor_as):
    layers, inputs = keras3.layers, [keras3.Input((3, 1)), keras3.Input((3, 1))]
    model = keras3.Model(
        inputs, layers.GlobalAveragePooling1D()(layers.Add()([layers.Masking()(x) for x in inputs]))
    )
    given = [np.array([[[1], [2], [0]]], "float32"), np.array([[[0], [4], [8]]], "float32")]
    assert predictor_as("3.3.3", model)(given).tolist() == [[5]]
