"""A long program is cut into several functions, which keeps the time to compile it in proportion."""

import numpy as np
import pytest
from reference import assert_close, keras_result, randomize

import fastinfer
from bench.limits import dense_chain
from fastinfer.cpu import entry
from fastinfer.cpu.emit import emit
from fastinfer.cpu.target import host_target
from fastinfer.cpu.vector import Module


@pytest.fixture
def in_parts(keras3, monkeypatch, tmp_path):
    """A Keras model with tests, a loop and an open size, and ours with two steps in each function."""
    monkeypatch.setattr(entry, "_MAX_STEPS", 2)
    monkeypatch.setenv("FASTINFER_CACHE_DIR", "")
    layers = keras3.layers
    words, tag = keras3.Input((None,), dtype="int32"), keras3.Input((), dtype="int32")
    text = layers.LSTM(5)(layers.Embedding(7, 4, name="words")(words))
    both = layers.Concatenate()([text, layers.Embedding(3, 2, name="tags")(tag)])
    model = keras3.Model([words, tag], layers.Dense(3, "softmax")(both))
    randomize(model)
    model.save(tmp_path / "model.keras")
    return model, fastinfer.load(tmp_path / "model.keras")


def inputs(rows, steps):
    random = np.random.default_rng(0)
    return [
        random.integers(7, size=(rows, steps), dtype="int32"),
        random.integers(3, size=rows, dtype="int32"),
    ]


@pytest.mark.parametrize(("rows", "steps"), [(1, 4), (500, 9)])
def test_the_parts_give_the_result_of_the_whole(in_parts, rows, steps):
    reference, model = in_parts
    x = inputs(rows, steps)
    assert_close(model.predict(x), keras_result(reference, x))


@pytest.mark.parametrize(("which", "name"), [(0, "words"), (1, "tags")])
def test_a_failed_test_is_named_from_any_part(in_parts, which, name):
    x = inputs(500, 3)
    x[which][-1] = 99
    with pytest.raises(fastinfer.InputError, match=name):
        in_parts[1].predict(x)


def test_each_launch_of_each_part_is_timed(in_parts):
    model = in_parts[1]
    timed = [(name, layers) for name, layers, _ in model._profile(inputs(1, 4), seconds=0.01)]
    assert timed == model._kernels()


def test_functions_do_not_grow_with_the_model():
    def longest_function(layers):
        module, _ = emit(fastinfer.load(dense_chain(layers))._built.build.plan)
        return max(str(function).count("\n") for function in module.functions)

    assert longest_function(600) < 1.1 * longest_function(300)


def test_a_sum_is_reused_only_where_it_has_surely_run():
    code = Module(host_target()).function("f", ["int64"])
    (x,) = code.scalars
    before = x + 1
    with code.if_then(x > 0):
        assert (x + 1).ref == before.ref
        inside = x + 2
    assert (x + 2).ref != inside.ref
