"""The one way in which tests compare fastinfer with real Keras."""

import tempfile
import warnings
from pathlib import Path

import numpy as np

import fastinfer
from fastinfer.util.nest import flatten, map_structure

FORMATS = ("keras", "h5")


def randomize(model, seed=0):
    """Keras starts biases at 0 and statistics at 0 and 1, which would hide mistakes."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        value = np.array(weight.numpy())
        if value.dtype.kind != "f":
            continue
        if "variance" in weight.name or "gamma" in weight.name:
            weight.assign(rng.uniform(0.5, 1.5, value.shape).astype(value.dtype))
        elif value.ndim < 2 or "bias" in weight.name or not value.any():
            weight.assign(rng.normal(0, 0.3, value.shape).astype(value.dtype))
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def save(model, folder, file_format):
    path = Path(folder) / f"model.{file_format}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # both generations call HDF5 a legacy format
        model.save(str(path))
    return path


def keras_result(model, x):
    """An eager call, which gives `predict`'s numbers for one batch without tracing a function."""
    import tensorflow as tf

    return map_structure(np.asarray, model(map_structure(tf.constant, x), training=False))


def assert_close(got, want, tolerance=2e-5):
    """Equal structure, shapes and dtypes, and errors within `tolerance` of each output's largest value."""
    if isinstance(want, dict):
        assert isinstance(got, dict) and set(got) == set(want)
    for ours, theirs in zip(flatten(got), flatten(want), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0).astype("float64")
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * (scale + 0.01))
        else:
            np.testing.assert_array_equal(ours, theirs)


def predictor(path, **options):
    return fastinfer.load(path, **options).predict


def assert_matches_keras(model, *inputs, formats=FORMATS, tolerance=2e-5, **options):
    """Give `model` random weights, save it in each format, and compare on each of `inputs`."""
    randomize(model)
    expected = [keras_result(model, x) for x in inputs]
    for file_format in formats:
        with tempfile.TemporaryDirectory() as folder:
            predict = predictor(save(model, folder, file_format), **options)
        for x, want in zip(inputs, expected, strict=True):
            assert_close(predict(x), want, tolerance)
