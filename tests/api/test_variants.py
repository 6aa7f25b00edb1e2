"""Calls that Keras accepts although they do not fit the declared inputs."""

import numpy as np
import pytest
from reference import assert_close, keras_result, normal, randomize

import fastinfer

X = normal(3, 5, 4)


def test_optional_inputs(keras3):
    layers, steps = keras3.layers, keras3.Input((5, 4), name="steps")
    state = keras3.Input((6,), name="state", optional=True)
    allowed = keras3.Input((5, 5), name="allowed", dtype="bool", optional=True)
    attended = layers.MultiHeadAttention(2, 3)(steps, steps, attention_mask=allowed)
    model = randomize(keras3.Model([steps, state, allowed], layers.GRU(6)(attended, initial_state=state)))
    fast, h, mask = fastinfer.from_keras(model), normal(3, 6), np.tril(np.ones((3, 5, 5), bool))
    for seed in (1, 2):  # the variants follow set_weights
        fast.set_weights(randomize(model, seed).get_weights())
        for given in ([X, None, None], [X, h, None], [X, None, mask], [X, h, mask]):
            assert_close(fast.predict(given), model.predict_on_batch(given))
    assert_close(fast({"steps": X, "state": h}), model.predict_on_batch([X, h, None]))
    with pytest.raises(fastinfer.InputError, match="'steps'"):
        fast.predict([None, h, mask])


def test_inputs_that_the_chosen_outputs_do_not_read(keras):
    item, user = keras.Input((1,), name="item", dtype="string"), keras.Input((4,), name="user")
    vector = keras.layers.Dense(3, name="vector")(user)
    rated = keras.layers.StringLookup(vocabulary=list("abc"), num_oov_indices=0, output_mode="count")(item)
    model = keras.Model([item, user], [rated, keras.layers.Dense(1)(vector)])
    fast, x = fastinfer.from_keras(model, outputs=["vector"]), X[:, 0]
    for given in ([np.array([["a"]] * 3), x], [None, x], {"user": x}, [x], x):
        assert_close(fast.predict(given), keras_result(keras.Model(user, vector), x))
    with pytest.raises(fastinfer.InputError, match="missing"):
        fast.predict({"item": [["a"]]})


def test_a_sequential_takes_the_sizes_that_it_takes_in_keras(keras):
    def layers():
        return [keras.layers.Conv1D(3, 2), keras.layers.LSTM(2)]

    declared, called = keras.Sequential([keras.Input((5, 4)), *layers()]), keras.Sequential(layers())
    called(X)
    for model in (called, declared):
        fast = fastinfer.from_keras(model)
        if model is declared and keras.__name__ == "tf_keras":
            with pytest.raises(fastinfer.InputError, match="expected shape"):
                fast.predict(normal(2, 7, 4))
            continue
        batches = [normal(2, steps, 4) for steps in (5, 7, 9)]
        want = np.concatenate([keras_result(model, x) for x in batches])
        assert_close(fast.predict(iter(batches)), want)
        assert fast.input_shape[1:] == (5, 4) and len(fast._built.variants) == 1
        for wrong in (normal(2, 5, 3), normal(2, 1, 4)):
            with pytest.raises(fastinfer.InputError):
                fast.predict(wrong)


def test_a_sequential_that_flattens_takes_another_shape_of_its_size(keras3):
    model = keras3.Sequential([keras3.Input((4, 5)), keras3.layers.Flatten(), keras3.layers.Dense(2)])
    assert_close(fastinfer.from_keras(model).predict(X), keras_result(model, X))
