"""Numbers that float32 cannot hold reach a float64 or integer input whole."""

import numpy as np
import pytest
from reference import assert_close, keras_result, randomize

import fastinfer

SECONDS = 1.7e9 + 10 * np.arange(4.0)[:, None]  # float32 has steps of 128 there


@pytest.mark.parametrize("dtype", ["float64", "int64", "int32"])
def test_every_way_to_call(keras3, dtype):
    x = keras3.Input((1,), dtype=dtype)
    original = keras3.Model(x, x - np.array(1_700_000_000, dtype))
    model, want = fastinfer.from_keras(original), keras_result(original, SECONDS.astype(dtype))
    assert want.ravel().tolist() == [0, 10, 20, 30]
    for given in (SECONDS, SECONDS.astype("int64"), SECONDS.astype(">f8"), SECONDS.tolist()):
        batches = ((given[i : i + 2],) for i in (0, 2))
        for got in (
            model.predict(given),
            model.predict_on_batch(given),
            model(given),
            model.predict(batches),
        ):
            np.testing.assert_array_equal(got, want)
    if dtype != "int32":
        np.testing.assert_array_equal(model.as_numba()(SECONDS), want)


def test_a_stream_and_its_state(keras3):
    x = keras3.Input((9, 2), dtype="float64")
    original = randomize(keras3.Model(x, keras3.layers.GRU(3, return_sequences=True, dtype="float64")(x)))
    steps, stream = np.random.default_rng(0).normal(size=(2, 9, 2)), fastinfer.from_keras(original).stream()
    got = np.stack([stream.step(steps[:, i]) for i in range(9)], 1)
    assert_close(got, keras_result(original, steps), 1e-13)
