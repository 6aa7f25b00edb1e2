"""precision="float64" gives the numbers of the same model built in float64."""

import pickle

import numpy as np
from reference import normal, randomize

import fastinfer


def twins(keras, layers, shape):
    narrow, wide = (
        keras.Sequential([keras.Input(shape, dtype=dtype), *layers({"dtype": dtype})])
        for dtype in ("float32", "float64")
    )
    wide.set_weights(randomize(narrow).get_weights())
    return fastinfer.from_keras(narrow, precision="float64"), wide


def test_images(keras3):
    def layers(dtype):
        return [
            keras3.layers.Rescaling(1 / 3, **dtype),
            keras3.layers.Conv2D(32, 3, activation="gelu", **dtype),
            keras3.layers.Conv2D(32, 3, padding="same", activation="elu", **dtype),
            keras3.layers.DepthwiseConv2D(3, **dtype),
            keras3.layers.GlobalMaxPooling2D(**dtype),
            keras3.layers.Dense(5, "softmax", **dtype),
        ]

    fast, wide = twins(keras3, layers, (20, 20, 3))
    x = np.random.default_rng(0).normal(size=(2, 20, 20, 3))
    assert fast.inputs[0].dtype == fast.outputs[0].dtype == "float64"
    np.testing.assert_allclose(fast.predict(x), fastinfer.from_keras(wide, backend="numba").predict(x), 1e-12)


def test_a_batch_of_a_narrow_net_with_its_pickle_and_its_report(keras3):
    fast, wide = twins(
        keras3, lambda dtype: [keras3.layers.Dense(n, "tanh", **dtype) for n in (10, 10, 2)], (6,)
    )
    x = np.random.default_rng(0).normal(size=(200, 6))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fast)).predict(x), wide(x), atol=1e-14)
    assert 1e-9 < fastinfer.accuracy_report(fast, x).largest_error < 1e-5


def test_a_mask_value_is_met_by_data_of_either_dtype_and_a_stream_keeps_its_digits(keras3):
    layers = [keras3.Input((4, 2)), keras3.layers.Masking(-0.1), keras3.layers.GRU(3)]
    model = randomize(keras3.Sequential(layers))
    fast, x = fastinfer.from_keras(model, precision="float64"), normal(2, 4, 2).astype("float64")
    x[:, 2] = -0.1
    for given in (x, x.astype("float32")):
        np.testing.assert_allclose(fast.predict(given), model(x), atol=1e-6)
    stream = fast.stream()
    stream.step(x[:, :2])
    np.testing.assert_allclose(stream.step(x[:, 2:]), fast.predict(x), atol=1e-14)
