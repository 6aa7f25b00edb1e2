import numpy as np
from reference import assert_close, assert_matches_keras, keras_result, normal, predictor, save
from side_by_side import side_by_side


def test_batch_normalization(keras):
    variants = [{}, {"axis": 1, "epsilon": 0.1}, {"center": False}, {"scale": False}, {"renorm": True}]
    layers = [keras.layers.BatchNormalization(**options) for options in variants]
    assert_matches_keras(side_by_side(keras, (3, 5), layers), normal(4, 3, 5))


def test_batch_normalization_over_two_axes(keras2):
    model = side_by_side(keras2, (3, 4, 5), [keras2.layers.BatchNormalization(axis=[1, 3])])
    assert_matches_keras(model, normal(2, 3, 4, 5))


def test_frozen_batch_normalization_ignores_the_training_flag(keras):
    layer = keras.layers.BatchNormalization(trainable=False)
    assert_matches_keras(side_by_side(keras, (5,), [lambda x: layer(x, training=True)]), normal(4, 5))


def test_normalization_with_given_statistics(keras):
    layers = keras.layers
    variants = [
        layers.Normalization(mean=[1, 2, 3], variance=[4, 0.5, 9]),
        layers.Normalization(mean=[1, 2, 3], variance=[4, 0.5, 9], invert=True),
        layers.Normalization(axis=1, mean=[1, 2], variance=[3, 0]),
        layers.Normalization(axis=None, mean=0.5, variance=2),
        layers.Normalization(mean=0.5, variance=2),
        layers.Rescaling(1 / 127.5, -1),
        layers.Rescaling([0.5, 2, 3], [1, 0, -1]),
    ]
    assert_matches_keras(side_by_side(keras, (2, 3), variants), normal(4, 2, 3))


def test_adapted_normalization(keras, tmp_path):
    data = normal(50, 2, 3) * [1, 10, 100] + [5, -50, 1000]
    layers = [keras.layers.Normalization(axis) for axis in (-1, (1, 2), None)]
    for layer in layers:
        layer.adapt(data)
    model, x = side_by_side(keras, (2, 3), layers), data.astype("float32")
    for file_format in ("keras", "h5"):
        assert_close(predictor(save(model, tmp_path, file_format))(x), keras_result(model, x))


def test_normalization_of_each_sample(keras):
    layers = keras.layers
    variants = [
        layers.LayerNormalization(),
        layers.LayerNormalization(center=False, epsilon=1e-6),
        layers.LayerNormalization(axis=[1, 3], scale=False),
        layers.GroupNormalization(2),
        layers.GroupNormalization(-1, center=False),
        layers.GroupNormalization(2, axis=1, scale=False),
        layers.UnitNormalization(),
        layers.UnitNormalization([1, 2]),
    ]
    x = normal(2, 4, 5, 6)
    assert_matches_keras(
        side_by_side(keras, (4, None, 6), variants), x + 2, normal(1, 4, 2, 6), np.zeros_like(x)
    )


def test_rms_normalization(keras3):
    layers = keras3.layers
    variants = [
        layers.RMSNormalization(),
        layers.RMSNormalization([1, 2], epsilon=0.1),
        layers.LayerNormalization(rms_scaling=True),
    ]
    assert_matches_keras(side_by_side(keras3, (3, 5), variants), normal(4, 3, 5) + 1)


def test_the_length_below_which_unit_normalization_gives_up(keras):
    model = side_by_side(keras, (4,), [keras.layers.UnitNormalization()])
    assert_matches_keras(model, normal(3, 4) * 1e-8)
