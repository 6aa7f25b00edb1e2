"""The random models of `test_random_graphs.py`, saved as SavedModels.

FASTINFER_TEST_EXPORTS sets how many each generation of Keras saves in the slow test, and FASTINFER_TEST_SEED
the seed of the first.
"""

import os

import pytest
from random_graphs import random_graph
from reference import assert_close, keras_result

import fastinfer
from fastinfer.util.nest import flatten

EXPORTS = int(os.environ.get("FASTINFER_TEST_EXPORTS", "24"))
SEED = int(os.environ.get("FASTINFER_TEST_SEED", "3"))
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(SEED, SEED + EXPORTS))]
TOLERANCE = 1e-4


@pytest.fixture(autouse=True)
def steps_are_printed(monkeypatch):
    monkeypatch.setattr("random_graphs.note", print)


def assert_signature_agrees(folder, model, inputs):
    """TensorFlow defines what a signature gives, and under which names."""
    import tensorflow as tf

    loaded, fast = tf.saved_model.load(folder), fastinfer.load(folder, signature="serving_default")
    for x in inputs:
        named = {port.name: tf.constant(each) for port, each in zip(model.inputs, flatten(x), strict=True)}
        want = {key: y.numpy() for key, y in loaded.signatures["serving_default"](**named).items()}
        assert_close(fast.predict(named), want, TOLERANCE)


@pytest.mark.parametrize("seed", SEEDS)
def test_keras_3_exports(keras3, seed, tmp_path):
    with random_graph(keras3, seed) as (model, inputs):
        try:
            model.export(tmp_path, verbose=False)
        except ValueError as error:  # adaptive pooling over an open size
            pytest.skip(f"Keras cannot export it: {error}")
        assert_signature_agrees(tmp_path, model, inputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_keras_2_folders(keras2, seed, tmp_path):
    with random_graph(keras2, seed) as (model, inputs):
        model.save(tmp_path)
        fast = fastinfer.load(tmp_path)
        for x in inputs:
            assert_close(fast.predict(x), keras_result(model, x), TOLERANCE)
        assert [layer.name for layer in fast.layers] == [layer.name for layer in model.layers]
        assert_close(fast.get_weights(), model.get_weights(), 0)
        assert_signature_agrees(tmp_path, model, inputs)
