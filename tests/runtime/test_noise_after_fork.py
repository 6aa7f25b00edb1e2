"""Dropout that stays on, in the forked workers of a server."""

import multiprocessing

import numpy as np
import pytest

import fastinfer


def in_two_children(function):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for _ in range(2):
        child = context.Process(target=lambda: results.put(function()))
        child.start()
        child.join()
        assert child.exitcode == 0
    return [results.get(), results.get(), function()]


@pytest.mark.parametrize("seed", [None, 7])
def test_each_process_draws_its_own_noise_unless_there_is_a_seed(keras3, seed):
    inputs, x = keras3.Input((None, 100)), np.ones((1, 1, 100), "float32")
    model = fastinfer.from_keras(
        keras3.Model(inputs, keras3.layers.Dropout(0.5)(inputs, training=True)), seed=seed
    )
    ways = [model.predict] + ([model.as_numba()] if seed is None else [])
    for way in ways:
        way(x)
    for drawn in zip(*in_two_children(lambda: [way(x).tobytes() for way in ways]), strict=True):
        assert len(set(drawn)) == (3 if seed is None else 1)
