"""Recurrent weights as CuDNN and Keras 1 stored them. Today's Keras runs neither, but converts them."""

import json

import h5py
import numpy as np
import pytest
from reference import assert_close, normal, predictor, randomize


def write(path, version, class_name, config, shape, arrays, backend=None):
    """A legacy HDF5 file of one layer."""
    config = {"name": "rnn", "batch_input_shape": [None, *shape], "return_sequences": True, **config}
    with h5py.File(path, "w") as file:
        model = {"class_name": "Sequential", "config": [{"class_name": class_name, "config": config}]}
        file.attrs.update(model_config=json.dumps(model), keras_version=version)
        if backend:
            file.attrs["backend"] = backend
        group = file.create_group("model_weights/rnn")
        group.parent.attrs["layer_names"] = [b"rnn"]
        group.attrs["weight_names"] = [f"w{i}".encode() for i in range(len(arrays))]
        for i, array in enumerate(arrays):
            group[f"w{i}"] = array
    return path


def built(keras2, layer, shape):
    return randomize(keras2.Sequential([keras2.Input(shape), layer]))


@pytest.mark.parametrize("prefix", ["CuDNN", ""])
@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_cudnn_weights(keras2, prefix, kind, gates, tmp_path):
    arrays = [normal(3, 5 * gates), normal(5, 5 * gates, seed=1) / 2, normal(10 * gates, seed=2)]
    plain = {"activation": "tanh", "recurrent_activation": "sigmoid", "use_bias": True}
    config = {"units": 5} | ({} if prefix else plain | ({"reset_after": True} if kind == "GRU" else {}))
    path = write(tmp_path / "model.h5", "2.2.4", prefix + kind, config, (4, 3), arrays, "tensorflow")
    model = built(keras2, getattr(keras2.layers, kind)(5, return_sequences=True), (4, 3))
    model.load_weights(path)
    x = normal(2, 4, 3)
    assert_close(predictor(path)(x), model(x).numpy())


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_keras_1_weights(keras2, kind, gates, tmp_path):
    arrays = [normal(*shape, seed=i) for i, shape in enumerate([(3, 5), (5, 5), (5,)] * gates)]
    config = {
        "output_dim": 5,
        "activation": "tanh",
        "inner_activation": "hard_sigmoid",
        "consume_less": "cpu",
    }
    path = write(tmp_path / "model.h5", "1.2.2", kind, config | {"dropout_W": 0.1}, (4, 3), arrays)
    options = {"recurrent_activation": "hard_sigmoid"} | ({"reset_after": False} if kind == "GRU" else {})
    model = built(keras2, getattr(keras2.layers, kind)(5, return_sequences=True, **options), (4, 3))
    model.load_weights(path)
    x = normal(2, 4, 3)
    assert_close(predictor(path)(x), model(x).numpy())


@pytest.mark.parametrize("ordering", ["tf", "th"])
def test_keras_1_conv_lstm(keras2, ordering, tmp_path):
    arrays = [normal(*shape, seed=i) / 3 for i, shape in enumerate([(3, 1, 2, 4), (3, 1, 4, 4), (4,)] * 4)]
    config = {"nb_filter": 4, "nb_row": 3, "nb_col": 1, "border_mode": "same", "dim_ordering": "tf"}
    config |= {"activation": "tanh", "inner_activation": "hard_sigmoid"}
    x = normal(2, 3, 5, 6, 2)
    path = write(tmp_path / "tf.h5", "1.2.2", "ConvLSTM2D", config, x.shape[1:], arrays)
    model = built(
        keras2, keras2.layers.ConvLSTM2D(4, (3, 1), padding="same", return_sequences=True), x.shape[1:]
    )
    model.load_weights(path)
    want = model(x).numpy()
    if ordering == "th":
        x, want = np.moveaxis(x, -1, 2), np.moveaxis(want, -1, 2)
        arrays = [array.transpose(3, 2, 0, 1) if array.ndim > 1 else array for array in arrays]
        config["dim_ordering"] = "th"
        path = write(tmp_path / "th.h5", "1.2.2", "ConvLSTM2D", config, x.shape[1:], arrays, "tensorflow")
    assert_close(predictor(path)(x), want)


def test_theano_conv_lstm_kernels_are_flipped(keras2, tmp_path):
    x = normal(2, 3, 5, 6, 2)
    model = built(keras2, keras2.layers.ConvLSTM2D(2, 3, return_sequences=True), x.shape[1:])
    arrays = [array[::-1, ::-1] if array.ndim > 1 else array for array in model.get_weights()]
    config = model.layers[0].get_config() | {"name": "rnn"}
    path = write(tmp_path / "model.h5", "2.2.4", "ConvLSTM2D", config, x.shape[1:], arrays, "theano")
    assert_close(predictor(path)(x), model(x).numpy())
