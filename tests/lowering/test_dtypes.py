"""Integers and booleans where floats are usual, and Python's numbers beside them."""

import numpy as np
import pytest
from reference import assert_matches_keras, normal, predictor, save
from side_by_side import side_by_side

from fastinfer.errors import UnsupportedError

PIXELS = np.random.default_rng(0).choice(np.array([0, 1, 3, 100, 200, 255], "uint8"), (2, 4, 6))


def test_numbers_beside_bytes(keras3):
    o = keras3.ops
    x = keras3.Input((4, 6), dtype="uint8")
    stay_bytes = [x + 1, 255 - x, x * 2, x // 2, o.maximum(x, 2)]
    widen = [x / 256, x / -1, o.divide_no_nan(x, 300), o.arctan2(x, 300), x % 256, o.bitwise_or(x, 256)]
    compare = [x < 256, x > -1, o.equal(x, -1), o.logical_and(x, 256), o.cast(x, "int32") < 2**31]
    assert_matches_keras(keras3.Model(x, [*stay_bytes, *widen, *compare]), PIXELS, formats=["keras"])


def test_operations_on_integers(keras3):
    o = keras3.ops
    x = keras3.Input((4, 6), dtype="uint8")
    signed, half = o.cast(x, "int8"), o.cast(x, "float16")
    outputs = [o.einsum("bij,bkj->bik", signed, signed), o.sum(x, 1) - signed[:, 0], o.clip(x > 2, 0, 2)]
    outputs += [*o.moments(o.cast(signed, "int32"), [1]), half % 2.5, o.where(half, 1, 0.5)]
    assert_matches_keras(keras3.Model(x, outputs), PIXELS, formats=["keras"])


def test_layers_on_integers(keras3):
    layers = keras3.layers
    x = keras3.Input((4, 6), dtype="uint8")
    wide = keras3.ops.cast(x, "int32")
    outputs = [layers.Activation("relu6")(x), *(layers.AdaptiveMaxPooling1D(size)(x) for size in (2, 3))]
    outputs += [layers.Average(dtype="mixed_float16")([x, x]), layers.Average()([wide, wide * 2])]
    assert_matches_keras(keras3.Model(x, outputs), PIXELS, formats=["keras"])


@pytest.mark.parametrize(
    "make",
    [
        lambda layers: layers.LayerNormalization(),
        lambda layers: layers.GroupNormalization(2),
        lambda layers: layers.RMSNormalization(),
        lambda layers: layers.SpectralNormalization(layers.Dense(2)),
    ],
)
def test_results_that_keras_cuts_to_integers_are_refused(keras3, tmp_path, make):
    path = save(side_by_side(keras3, (4,), [make(keras3.layers)], "uint8"), tmp_path, "keras")
    with pytest.raises(UnsupportedError, match="cast its input"):
        predictor(path)


@pytest.mark.parametrize(
    "make", [lambda layers: layers.Multiply(), lambda layers: layers.Lambda(lambda t: t[0] * t[1])]
)
def test_products_that_tensorflow_cuts_to_booleans_are_refused(keras2, tmp_path, make):
    inputs = [keras2.Input((4,)), keras2.Input((4,), dtype="bool")]
    model = keras2.Model(inputs, make(keras2.layers)(inputs))
    assert model([normal(1, 4), np.ones((1, 4), bool)]).dtype == "bool"
    with pytest.raises(UnsupportedError, match="cast them first"):
        predictor(save(model, tmp_path, "h5"))


@pytest.mark.parametrize("policy", ["float64", "mixed_float16"])
def test_a_mask_value_that_rounding_changes(keras3, policy):
    values = [-1.0, 0.1, -9999.0, -9999]
    model = side_by_side(keras3, (4, 1), [keras3.layers.Masking(value, dtype=policy) for value in values])
    assert_matches_keras(model, np.array(values, "float32").reshape(1, 4, 1), formats=["keras"])
