"""Derivatives of random and of published models, against `GradientTape` and finite differences.

The variables that choose the models are those of `test_random_graphs.py` and `test_published_models.py`.
"""

import json
import os

import numpy as np
import pytest
from random_graphs import random_graph
from reference import assert_close
from tapes import assert_gradient_matches, interpreted
from test_published_models import CASES
from test_random_graphs import GRAPHS, SEED

import fastinfer
from fastinfer.util.nest import flatten

TOLERANCE = 2e-4


@pytest.fixture(autouse=True)
def print_the_steps(monkeypatch):
    monkeypatch.setattr("random_graphs.note", print)  # Hypothesis is not running


def check_random_model(keras, seed, compiled):
    with random_graph(keras, 1000 * SEED + seed) as (original, inputs):
        floats = [i for i, y in enumerate(flatten(original.outputs)) if "float" in str(y.dtype)]
        if not floats or not any(x.dtype.kind == "f" for x in flatten(inputs[0])):
            pytest.skip("it has no floats on one side")
        model = fastinfer.from_keras(original) if compiled else None
        gradient = model.gradient().predict_on_batch if model else interpreted(original, "gradient")
        for x in inputs:
            assert_gradient_matches(gradient, original, x, TOLERANCE)
        x = flatten(inputs[0])
        if (
            sum(np.prod(y.shape[1:]) for y in flatten(original(inputs[0]))) * sum(each.size for each in x)
            < 1e6
        ):
            jacobian = model.jacobian().predict_on_batch if model else interpreted(original, "jacobian")
            assert_jacobian_fits_gradient(jacobian(x), gradient, x, len(flatten(original.outputs)))


def assert_jacobian_fits_gradient(results, gradient, x, count):
    """With the same v in every row, v J is the gradient, whether or not rows affect each other."""
    rng, blocks = np.random.default_rng(0), results[count:]
    rows = [rng.standard_normal(y.shape[1:]).astype(y.dtype) for y in results[:count] if y.dtype.kind == "f"]
    want = gradient([*x, *(np.stack([v] * len(x[0])) for v in rows)])[count:]
    for i, each in enumerate(want):
        terms = zip(rows, blocks[i :: len(want)], strict=True)
        got = sum(np.tensordot(v, np.moveaxis(j, 0, v.ndim), v.ndim) for v, j in terms).astype(each.dtype)
        assert_close(np.where(np.isfinite(each), got, each), each, TOLERANCE)


@pytest.mark.parametrize("seed", range(GRAPHS // 12))
def test_random_model(keras, seed):
    check_random_model(keras, seed, compiled=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(GRAPHS // 2))
def test_random_model_compiled(keras, seed):
    check_random_model(keras, seed, compiled=True)


def in_tensorflow(path, meta):
    """The model as a function of tensors, from a Keras or TensorFlow that gives the stored outputs."""
    import tensorflow as tf

    if path.name == "saved_model":
        signature = meta.get("load", {}).get("signature")
        if signature or not (path / "keras_metadata.pb").exists():
            loaded = tf.saved_model.load(path)
            function = loaded.signatures[signature or "serving_default"]
            names = sorted(function.structured_input_signature[1])
            return lambda x, _=loaded: function(**dict(zip(names, flatten(x), strict=True)))
    keras = pytest.importorskip("keras" if str(meta.get("keras_version")).startswith("3") else "tf_keras")
    if path.suffix == ".json":
        model = keras.models.model_from_json(path.read_text())
        model.load_weights(path.parent / meta.get("weights", "weights.h5"))
    else:
        model = keras.models.load_model(os.fspath(path), compile=False)
    return lambda x: model(x, training=False)


def published_cases():
    for case in CASES:
        meta = json.loads((case / "meta.json").read_text())
        files = [*case.glob("saved_model"), *case.glob("model.*"), *case.glob("tfjs/model.json")]
        if meta["expect"] == "match" and files:
            yield pytest.param(files[0], meta, case, id=case.name)


each_published = pytest.mark.parametrize(("path", "meta", "folder"), list(published_cases()))


def gradient_and_arguments(path, meta, folder, **options):
    """The derived model, up to four rows of each input, and a gradient for each output of floats."""
    arrays = np.load(folder / "case.npz")
    xs = [arrays[f"x{i}"] for i in range(sum(key[0] == "x" for key in arrays))]
    if path == folder / "model.json":
        options["weights"] = folder / meta.get("weights", "weights.h5")
    model = fastinfer.load(path, **meta.get("load", {}), **options)
    xs = [x for _, x in sorted(zip(meta["input_keys"], xs, strict=True))] if meta.get("input_keys") else xs
    has_floats = all(any("float" in x.dtype for x in side) for side in (model.inputs, model.outputs))
    if not (has_floats and all(x.ndim for x in xs) and len(xs) == len(model.inputs)):
        pytest.skip("it has no batch of floats on one side")
    pairs = zip(xs, model.inputs, strict=True)
    xs = [x[:4].astype(port.dtype) if x.dtype.kind in "fiu" else x[:4] for x, port in pairs]
    rng, results = np.random.default_rng(0), flatten(model.predict_on_batch(xs))
    try:
        gradient = model.gradient()
    except fastinfer.UnsupportedError as error:
        assert "quantized" in str(error)
        pytest.skip(str(error))
    model.reset_states()
    return (
        gradient,
        xs,
        [rng.standard_normal(y.shape).astype(y.dtype) for y in results if y.dtype.kind == "f"],
    )


@pytest.mark.slow
@each_published
def test_published_model_against_tensorflow(path, meta, folder):
    tf = pytest.importorskip("tensorflow")
    gradient, xs, seeds = gradient_and_arguments(path, meta, folder)
    keys, got = meta.get("input_keys"), gradient.predict_on_batch([*xs, *seeds])

    @tf.function  # which leaves out the gradients of weights: oneDNN's crash on some of these models
    def taped(function, xs):
        sources = [x for x in xs if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            ys = flatten(
                function(dict(zip(sorted(keys), xs, strict=True)) if keys else xs if xs[1:] else xs[0])
            )
        floats = [y for y in ys if y.dtype.is_floating]
        return ys, tape.gradient(floats, sources, [*map(tf.constant, seeds)], unconnected_gradients="zero")

    try:
        results, want = taped(in_tensorflow(path, meta), [*map(tf.constant, xs)])
        assert_close(got[: len(results)], [y.numpy() for y in results], 1e-3)
    except Exception as error:
        pytest.skip(f"today's TensorFlow does not run it as its own Keras did: {str(error)[:80]}")
    for ours, theirs in zip(got[len(results) :], map(tf.convert_to_tensor, want), strict=True):
        # Rounding may put a unit on the other side of a kink, which changes some elements by much.
        errors, size = abs(ours - theirs.numpy()), np.sqrt(np.mean(np.square(theirs)))
        assert np.median(errors) <= 1e-3 * size and np.sqrt(np.mean(errors**2)) <= 1e-2 * size


@pytest.mark.slow
@each_published
def test_published_model_against_finite_differences(path, meta, folder):
    gradient, xs, seeds = gradient_and_arguments(path, meta, folder, precision="float64")
    rng, floats = np.random.default_rng(1), [i for i, x in enumerate(xs) if x.dtype.kind == "f"]
    directions = {i: rng.standard_normal(xs[i].shape) * xs[i] for i in floats}  # zeros may be padding

    def at(step):
        gradient.reset_states()
        return gradient.predict_on_batch(
            [*(x + step * directions[i] if i in floats else x for i, x in enumerate(xs)), *seeds]
        )

    # A little way off, where no two pixels tie, and an id that is given as a float is not about to change.
    behind, middle, ahead = (at(1e-4 + step) for step in (-1e-9, 0, 1e-9))
    pairs = [(a, b) for a, b in zip(ahead[: -len(floats)], behind, strict=False) if a.dtype.kind == "f"]
    want = sum(np.vdot(v, a - b) for v, (a, b) in zip(seeds, pairs, strict=True)) / 2e-9
    terms = [g * directions[i] for i, g in zip(floats, middle[-len(floats) :], strict=True)]
    assert abs(sum(map(np.sum, terms)) - want) <= 1e-3 * sum(map(np.linalg.norm, terms)) + 1e-5
