"""Lists, tables and `set_weights` take shorter ways than the general ones, to the same results."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import assert_close, keras_result, normal, randomize

import fastinfer

DIGITS = Path(__file__).parents[2] / "examples/digits.keras"
ROWS = np.arange(128).reshape(2, 64) % 17


@pytest.fixture(scope="module")
def digits():
    return fastinfer.load(DIGITS)


@pytest.mark.parametrize(
    "rows",
    [
        ROWS.tolist(),
        (ROWS[:1] / 3).tolist(),
        [[0.5, 2**53 + 1, *ROWS[0, 2:].tolist()]],
        [[True, np.float32(2), *ROWS[0, 2:].tolist()]],
        [ROWS[0], ROWS[1].tolist()],
        ROWS[:, :, None].tolist(),
        pd.DataFrame(ROWS / 3),
        pd.DataFrame(ROWS).astype({0: "float32", 1: "bool", 2: "Int64"}),
    ],
)
def test_results_are_those_of_the_array(digits, rows):
    expected = digits.predict(np.array(rows, "float64").reshape(-1, 64))
    np.testing.assert_array_equal(digits.predict(rows), expected)
    np.testing.assert_array_equal(digits({"pixels": rows}).numpy(), expected)


@pytest.mark.parametrize(
    "rows",
    [[[1.0] * 64, [1.0] * 63], [[1.0] * 63 + ["1"]], [[1.0] * 63 + [None]], [[[1.0] * 64]], [1.0] * 64, [[]]],
)
def test_lists_that_are_no_batch_are_refused(digits, rows):
    with pytest.raises(fastinfer.InputError, match="pixels"):
        digits.predict(rows)


def test_large_ids_in_the_lists_of_several_inputs(keras3):
    ids, other = keras3.Input((1,), dtype="int64"), keras3.Input((1,), dtype="int64")
    fast = fastinfer.from_keras(keras3.Model([ids, other], ids - other))
    assert fast.predict([[[2**53], [2**60 + 1]], [[1], [2**60]]]).tolist() == [[2**53 - 1], [1]]
    assert fast.predict([[[2**53]], [[1]]]).tolist() == [[2**53 - 1]]


def test_weights_that_are_set_again_and_again(keras3):
    layers = keras3.layers
    stack = [layers.Conv1D(5, 2), layers.BatchNormalization(), layers.GRU(3), layers.Dense(19, "tanh")]
    model, x = keras3.Sequential([keras3.Input((4, 3)), *stack]), normal(70, 4, 3)
    fast = fastinfer.from_keras(randomize(model))
    for factor in (0.5, 3):
        model.set_weights([factor * weight for weight in model.get_weights()])
        fast.set_weights(model.get_weights())
        assert_close(fast.predict(x), keras_result(model, x))
