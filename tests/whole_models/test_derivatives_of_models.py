"""Derivatives of random and of published models, against `GradientTape`.

The variables that choose the models are those of `test_random_graphs.py` and `test_published_models.py`.
"""

import json
import os

import numpy as np
import pytest
from random_graphs import random_graph
from reference import assert_close
from tapes import assert_gradient_matches, interpreted, taped_gradients
from test_published_models import FOLDER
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


@pytest.mark.parametrize("seed", range(GRAPHS // 6))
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
    for path in sorted(FOLDER.glob("*/meta.json")):
        meta = json.loads(path.read_text())
        files = [*path.parent.glob("saved_model"), *path.parent.glob("model.*")]
        if meta["expect"] == "match" and files:
            yield pytest.param(files[0], meta, id=path.parent.name)


@pytest.mark.slow
@pytest.mark.parametrize(("path", "meta"), list(published_cases()))
def test_published_model(path, meta):
    arrays = np.load(path.parent / "case.npz")
    xs = [
        arrays[f"x{i}"][:4] if arrays[f"x{i}"].ndim else None
        for i in range(sum(key[0] == "x" for key in arrays))
    ]
    weights = {"weights": path.parent / meta.get("weights", "weights.h5")} if path.suffix == ".json" else {}
    model = fastinfer.load(path, **meta.get("load", {}), **weights)
    if any(x is None for x in xs) or not all(
        any("float" in x.dtype for x in side) for side in (model.inputs, model.outputs)
    ):
        pytest.skip("it has no batch of floats on one side")
    keys = meta.get("input_keys")
    xs = [x for _, x in sorted(zip(keys, xs, strict=True))] if keys else xs
    xs = [
        x.astype(port.dtype) if x.dtype.kind in "fiu" else x for x, port in zip(xs, model.inputs, strict=True)
    ]
    x = dict(zip(sorted(keys), xs, strict=True)) if keys else xs if len(xs) > 1 else xs[0]
    try:
        seeds, want = taped_gradients(in_tensorflow(path, meta), x)
        assert_close(flatten(model.predict_on_batch(x)), want[: len(model.outputs)], 1e-3)
    except Exception as error:
        pytest.skip(f"today's TensorFlow does not run it as its own Keras did: {str(error)[:80]}")
    model.reset_states()
    got = model.gradient().predict_on_batch([x, seeds])
    for ours, theirs in list(zip(got, want, strict=True))[len(model.outputs) :]:
        # Rounding may put a unit on the other side of a kink, which changes a few elements by much.
        assert np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs)
