"""What a trace would freeze or lose is refused, with the layer's name and the user's line."""

import itertools
import random

import numpy as np
import pytest
import tensorflow as tf
from own_layers import chain, layer_calling, model_calling
from reference import assert_close, keras_result, normal

import fastinfer

COUNTER, GENERATOR = itertools.count(), np.random.default_rng(0)


def in_python(self, x):
    return tf.ensure_shape(tf.py_function(lambda x: x * 2, [x], "float32"), x.shape)


def two_unknown(self, x):
    return tf.linalg.qr(x)[0] + tf.math.zeta(x, x)


def assigning(self, x):
    self.total.assign_add(tf.reduce_sum(x))
    return x


def branching(self, x):
    steps = x.shape[1]
    if steps == 1:
        return -x
    return x


def branching_if_known(self, x):
    return -x if x.shape[1] is not None and x.shape[1] > 7 else x


def scaled_if_known(self, x):
    return x / (x.shape[1] or 1)


def idle_if_open(self, x):
    if not x.shape[1:].is_fully_defined():
        return x
    return x / x.shape[1]


def cut_if_long(self, x):
    return x[:, :50] if x.shape[1] and x.shape[1] > 50 else x


def comparing_shapes(self, x):
    return -x if x.shape[1:] == (5, 3) else x


def guarded(self, x):
    if x.shape[1] is not None and x.shape[1] > 7:
        raise ValueError("too long")
    y = x + 1
    assert x.shape[0] == y.shape[0]
    return tf.reshape(y, (-1, x.shape[1] or tf.shape(x)[1], 3))


@pytest.mark.parametrize(
    ("call", "reason", "line"),
    [
        (in_python, "Python", 1),
        (two_unknown, "Qr.*Zeta|Zeta.*Qr", 1),
        (assigning, "assigns a variable", 1),
        (branching, "branches on a size that is open", 2),
        (branching_if_known, "branches on a size that is open", 1),
        (scaled_if_known, "branches on a size that is open", 1),
        (idle_if_open, "branches on a size that is open", None),
        (cut_if_long, "branches on a size that is open", 1),
        (comparing_shapes, "branches on a size that is open", 1),
        (lambda self, x: x + np.random.rand(), "random numbers", None),
        (lambda self, x: x if random.random() < 2 else -x, "random numbers", None),
        (lambda self, x: x + np.random.default_rng().normal(size=3).astype("f"), "random numbers", None),
        (lambda self, x: x if GENERATOR.random() < 2 else -x, "random numbers", None),
        (lambda self, x: x + next(COUNTER), "something else each time", None),
    ],
)
def test_refusals(keras, call, reason, line):
    layer = layer_calling(keras, call)
    layer.total = layer.add_weight(name="total", shape=(), initializer="zeros", trainable=False)
    with pytest.raises(fastinfer.UnsupportedError, match=rf"(?s)layer 'own' \(Own\).*({reason})") as raised:
        fastinfer.from_keras(chain(keras, (None, 3), layer))
    assert line is None or f"{__file__}:{call.__code__.co_firstlineno + line}" in str(raised.value)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_branch_on_a_generator_of_the_code_s_own(keras, make):
    generator, x = make(0), normal(2, 3)
    held = layer_calling(keras, lambda self, x: x if self.dice.random() < 2 else -x, dice=generator)
    enclosed = keras.layers.Lambda(lambda x: x if generator.random() < 2 else -x)
    for layer in (held, enclosed):
        with pytest.raises(fastinfer.UnsupportedError, match="random numbers"):
            fastinfer.from_keras(chain(keras, (3,), layer))
    idle = layer_calling(keras, lambda self, x: -x, dice=generator)
    assert_close(fastinfer.from_keras(chain(keras, (3,), idle)).predict(x), -x)


def test_a_branch_on_whether_keras_knows_a_size(keras3):
    def call(self, x):
        steps = keras3.ops.shape(x)[1]
        return x / steps if isinstance(steps, int) else x

    with pytest.raises(fastinfer.UnsupportedError, match="branches on a size that is open"):
        fastinfer.from_keras(chain(keras3, (None, 3), layer_calling(keras3, call)))


def test_a_test_of_a_size_that_only_guards_an_error_is_no_branch(keras):
    model, x = chain(keras, (None, 3), layer_calling(keras, guarded)), normal(2, 4, 3)
    assert_close(fastinfer.from_keras(model).predict(x), keras_result(model, x))


def test_a_subclassed_model_keeps_a_size_fixed_that_its_code_needs_to_know(keras):
    model = model_calling(keras, scaled_if_known, normal(2, 3))
    fast = fastinfer.from_keras(model)
    for x in (normal(2, 3), normal(2, 5)):
        assert_close(fast.predict(x), x / x.shape[1])


def test_code_that_runs_only_eagerly(keras):
    def call(self, x):
        return x * x.numpy().max()

    fast = fastinfer.from_keras(model_calling(keras, call, x := normal(2, 3)))
    with pytest.raises(
        fastinfer.UnsupportedError, match=f"cannot be traced .*:{call.__code__.co_firstlineno + 1}"
    ):
        fast.predict(x)


@pytest.mark.parametrize("method", ["predict", "predict_step"])
def test_models_whose_predict_is_not_their_call(keras, method):
    model = model_calling(keras, lambda self, x: x, normal(2, 3))
    setattr(type(model), method, lambda self, x: -x)
    with pytest.raises(fastinfer.UnsupportedError, match=f"`{method}` of its own"):
        fastinfer.from_keras(model)


def test_a_model_that_has_no_weights_yet(keras):
    with pytest.raises(fastinfer.UnsupportedError, match="call it once"):
        fastinfer.from_keras(type("Own", (keras.Model,), {"call": lambda self, x: x})())
