"""NaN, infinities and very large numbers go where they go in Keras."""

import numpy as np
from reference import assert_close, keras_result, normal, randomize

import fastinfer


def test_argmax_and_argmin_pass_over_nan(keras3):
    inputs, x = keras3.Input((4, 5)), normal(9, 4, 5)
    x[normal(9, 4, 5, seed=1) > 0], x[0], x[1, 1] = np.nan, np.nan, -np.inf
    positions = [f(inputs, axis) for f in (keras3.ops.argmax, keras3.ops.argmin) for axis in (1, 2)]
    original = keras3.Model(inputs, positions)
    assert_close(fastinfer.from_keras(original).predict(x), keras_result(original, x))
    first = keras3.Model(inputs, positions[0])
    assert_close(fastinfer.from_keras(first, backend="numba").predict(x), keras_result(first, x))


def test_a_scale_that_would_take_weights_out_of_range_is_not_folded(keras3):
    layers = [keras3.Input((8,)), keras3.layers.Rescaling(2e-38), keras3.layers.Dense(3)]
    original, x = randomize(keras3.Sequential(layers)), normal(2, 8) * np.float32(5e37)
    assert_close(fastinfer.from_keras(original).predict(x), keras_result(original, x))


def test_nan_reaches_what_it_does_in_keras(keras3):
    inputs, x = keras3.Input((6, 6, 2)), normal(1, 6, 6, 2)
    x[0, 2, 3, 1] = np.nan
    windows = [(3, 2), (1, 2), ((5, 4), (2, 3))]
    outputs = [keras3.layers.Conv2DTranspose(3, *window, "same")(inputs) for window in windows]
    outputs += [
        keras3.ops.hard_shrink(inputs),
        keras3.ops.soft_shrink(inputs),
        keras3.ops.threshold(inputs, 0, 2),
    ]
    original = randomize(keras3.Model(inputs, outputs))
    assert_close(fastinfer.from_keras(original).predict(x), keras_result(original, x))
