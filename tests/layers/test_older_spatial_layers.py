"""Layers whose meaning differed in versions and backends of Keras that cannot be installed beside today's.

The files are written here. Expected values come from TensorFlow's operations, or are small enough to read.
"""

import json

import h5py
import numpy as np
import pytest
from reference import assert_close, normal, predictor

from fastinfer.errors import UnsupportedError

tf = pytest.importorskip("tensorflow")
RAMP = np.arange(1, 7, dtype="float32").reshape(1, 6, 1)


@pytest.fixture
def run(tmp_path):
    def run(x, version, *layers, backend=None):
        """Each layer is its class name, its config and its weights by name."""
        entries = [{"class_name": cls, "config": {"name": cls, **config}} for cls, config, _ in layers]
        entries[0]["config"]["batch_input_shape"] = [None, *x.shape[1:]]
        with h5py.File(tmp_path / "old.h5", "w") as file:
            file.attrs.update({"keras_version": version} | ({"backend": backend} if backend else {}))
            file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": entries})
            top = file.create_group("model_weights")
            top.attrs["layer_names"] = np.array([cls for cls, _, _ in layers], "S")
            for cls, _, weights in layers:
                top.create_group(cls).update(weights)
                top[cls].attrs["weight_names"] = np.array(list(weights), "S")
        return predictor(tmp_path / "old.h5")(x)

    return run


@pytest.mark.parametrize("ordering", ["th", "tf"])
@pytest.mark.parametrize("weight_name", ["conv_W", "conv_W:0"])
def test_keras_1_kernels_are_flipped_if_their_names_are_theanos(run, ordering, weight_name):
    x, kernel = normal(2, 5, 6, 3), normal(2, 3, 3, 4)
    want = tf.nn.conv2d(x, kernel if weight_name.endswith(":0") else kernel[::-1, ::-1], 1, "VALID").numpy()
    want = want.repeat(2, axis=1)
    if ordering == "th":
        x, want, kernel = x.transpose(0, 3, 1, 2), want.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1)
    config = {"nb_filter": 4, "nb_row": 2, "nb_col": 3, "bias": False, "dim_ordering": ordering}
    upsampling = ("UpSampling2D", {"size": [2, 1]}, {})  # it did not save its ordering
    assert_close(run(x, "1.2.2", ("Convolution2D", config, {weight_name: kernel}), upsampling), want)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 0, 1)])
def test_both_layouts_of_keras_1_sequence_kernels(run, order):
    x, kernel, bias = normal(2, 7, 3), normal(2, 1, 3, 4), normal(4)
    weights = {"conv_W:0": kernel.transpose(order), "conv_b:0": bias}
    got = run(x, "1.1.0", ("Convolution1D", {"nb_filter": 4, "filter_length": 2}, weights))
    assert_close(got, tf.nn.conv1d(x, kernel[:, 0], 1, "VALID").numpy() + bias)


def test_keras_1_deconvolution_has_the_size_that_it_declares(run):
    x, kernel = normal(2, 4, 3, 3), normal(3, 3, 3, 2)
    config = {"nb_filter": 2, "nb_row": 3, "nb_col": 3, "subsample": [2, 2], "border_mode": "same"}
    config |= {"bias": False, "dim_ordering": "tf", "output_shape": [None, 7, 6, 2]}
    want = tf.nn.conv2d_transpose(x, kernel.swapaxes(2, 3), (2, 7, 6, 2), 2, "SAME").numpy()
    assert_close(run(x, "1.2.2", ("Deconvolution2D", config, {"deconv_W:0": kernel})), want)


@pytest.mark.parametrize(
    ("class_name", "config", "kernel", "want"),
    [
        ("Conv1D", {"kernel_size": [2]}, [1, 10], [1, 12, 23, 34, 45, 56]),
        ("Conv1D", {"kernel_size": [3], "strides": [2]}, [1, 10, 100], [12, 234, 456]),
        ("Conv1D", {"kernel_size": [2], "padding": "full"}, [1, 10], [1, 12, 23, 34, 45, 56, 60]),
        ("MaxPooling1D", {"pool_size": [2], "strides": [2]}, None, [1, 3, 5]),
        ("AveragePooling1D", {"pool_size": [5], "strides": [2]}, None, [1.5, 2.5, 4]),
    ],
)
def test_theano_pads_in_its_own_way(run, class_name, config, kernel, want):
    weights = {"kernel": np.reshape(kernel, (-1, 1, 1)).astype("float32")} if kernel else {}
    config = (
        {"padding": "same", "strides": [1]} | config | ({"filters": 1, "use_bias": False} if kernel else {})
    )
    got = run(RAMP, "2.2.4", (class_name, config, weights), backend="theano")
    assert_close(got.ravel(), np.array(want, "float32"))


def test_multi_backend_keras_upsamples_as_tensorflow_1_did(run):
    x, config = normal(2, 3, 4, 2), {"size": [2, 3], "interpolation": "bilinear"}
    want = tf.compat.v1.image.resize_bilinear(x, (6, 12)).numpy()
    assert_close(run(x, "2.3.1", ("UpSampling2D", config, {})), want)


@pytest.mark.parametrize(
    ("version", "reference"),
    [
        ("2.6.0", lambda x: tf.image.resize(x, (4, 8))[:, :, 2:6]),
        ("3.5.0", lambda x: tf.image.resize(x[:, :, 3:9], (4, 4))),
        ("3.7.0", lambda x: x[:, :4, 3:7]),
        ("3.8.0", lambda x: x),
    ],
)
def test_random_crop_by_version(run, version, reference):
    x = normal(2, 6, 13, 3)
    assert_close(run(x, version, ("RandomCrop", {"height": 4, "width": 4}, {})), np.asarray(reference(x)))


def test_solarization_is_refused_from_when_it_was_always_on(run):
    with pytest.raises(UnsupportedError, match="at random"):
        run(normal(1, 2, 2, 3), "3.7.0", ("Solarization", {}, {}))
