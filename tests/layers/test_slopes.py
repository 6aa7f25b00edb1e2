"""Activations and operations have TensorFlow's derivative, at their kinks and ties too."""

import numpy as np
import pytest
from reference import assert_close, normal, randomize
from side_by_side import side_by_side
from tapes import assert_gradient_matches, interpreted, taped_gradients

import fastinfer
from fastinfer import UnsupportedError
from fastinfer.layers.activation.functions import ACTIVATIONS

tf = pytest.importorskip("tensorflow")

KINKS = np.array([[-100, -6, -3, -2.5, -1, -0.5, -0.3, 0, 0.3, 0.5, 1, 2, 2.5, 3, 6, 100]], "float32")


def assert_each_matches(keras, functions, x):
    """Each function gets an input of its own, so that a failure shows which one it is."""
    inputs = [keras.Input(x.shape[1:]) for _ in functions]
    model = keras.Model(
        inputs, [function(each) for function, each in zip(functions.values(), inputs, strict=True)]
    )
    seeds, want = taped_gradients(randomize(model), [x] * len(inputs))
    got = interpreted(model, "gradient")([x] * len(inputs), seeds)
    wrong = {
        name: (ours, theirs)
        for name, ours, theirs in zip(functions, got[len(inputs) :], want[len(inputs) :], strict=True)
        if not np.allclose(np.where(np.isfinite(theirs), ours, theirs), theirs, 1e-4, 1e-5, equal_nan=True)
    }
    assert not wrong


def test_activations(keras):
    layers, names = keras.layers, [name for name in ACTIVATIONS if hasattr(keras.activations, name)]
    functions = {name: layers.Activation(name) for name in names}
    functions |= {"elu 2": layers.ELU(2.0), "prelu": layers.PReLU(), "leaky": layers.LeakyReLU(0.1)}
    for ceiling in (None, 2.0, 6.0):
        for slope, threshold in [(0.0, 0.0), (0.1, 0.0), (0.0, 0.5), (0.1, 0.5)]:
            functions[f"relu {ceiling} {slope} {threshold}"] = layers.ReLU(ceiling, slope, threshold)
    assert_each_matches(keras, functions, KINKS)


def test_operations(keras3):
    o = keras3.ops
    names = (
        "abs sign square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log1p floor round trunc arcsinh "
        "arccosh arctanh arcsin arccos erf erfc erfinv cbrt sinc relu6 gelu nan_to_num sort"
    )
    functions = {name: getattr(o, name) for name in names.split()}
    for name in ["maximum", "minimum", "logaddexp", "hypot", "divide_no_nan", "arctan2", "power", "mod"]:
        functions[name] = lambda x, name=name: getattr(o, name)(x, o.roll(o.floor(x) + x, 1, 1) / 2)
        functions[f"{name} at a tie"] = lambda x, name=name: getattr(o, name)(x, 2 * x - o.stop_gradient(x))
    functions |= {
        "clip": lambda x: o.clip(x, -1, 2),
        "max": lambda x: o.max(o.abs(x), 1),
        "prod": lambda x: o.prod(x[:, 5:10], 1),
        "logsumexp": lambda x: o.logsumexp(x, 1),
        "logistic loss": lambda x: o.binary_crossentropy(o.sigmoid(x), x, from_logits=True),
    }
    assert_each_matches(keras3, functions, KINKS)


def test_ties_in_pooling(keras):
    layers, x = keras.layers, np.round(normal(2, 6, 7, 3))
    functions = {
        "apart": layers.MaxPooling2D(),
        "overlapping": layers.MaxPooling2D(3, 2, "same"),
        "large": layers.MaxPooling2D(6, 1, "same"),
        "1D": lambda x: layers.MaxPooling1D(3, 2)(layers.Reshape((42, 3))(x)),
        "global": layers.GlobalMaxPooling2D(),
    }
    assert_each_matches(keras, functions, x)


def test_masked_recurrent_layers_and_attention(keras):
    layers, x = keras.layers, normal(3, 4, 3)
    x[0, :2] = x[1, 3] = 0
    readers = [
        layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
        layers.GRU(2, reset_after=False, go_backwards=True),
        lambda x: layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True),
    ]
    model = side_by_side(
        keras, (None, 3), [lambda x, read=read: read(layers.Masking()(x)) for read in readers]
    )
    assert_gradient_matches(interpreted(randomize(model), "gradient"), model, x)


def test_stop_gradient_in_a_lambda_layer(keras2, tmp_path):
    model = side_by_side(keras2, (3,), [keras2.layers.Lambda(lambda x: x * tf.stop_gradient(x))])
    model.save(tmp_path / "model.h5")
    x = normal(2, 3)
    assert_close(fastinfer.load(tmp_path / "model.h5").gradient().predict([x, np.ones_like(x)])[1], x)


def test_a_quantized_layer_is_refused(keras3):
    model = side_by_side(keras3, (4,), [keras3.layers.Dense(2, name="rounded")])
    model.quantize("int8")
    with pytest.raises(UnsupportedError, match=r"'rounded'.*no derivative.*int8"):
        interpreted(model, "jacobian")
