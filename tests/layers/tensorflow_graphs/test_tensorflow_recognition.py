"""Traced layers get the kernels of the built-in ones."""

import pytest
from lowered_functions import Compiled, lower
from reference import normal, randomize

tf = pytest.importorskip("tensorflow")


def cores(compiled):
    return [type(step.kernel.op.core).__name__ for step in compiled.program.launches()]


def moments_form(x, axes, epsilon=1e-3):
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, tf.constant(normal(4)), 2.0, epsilon)


def centred(x, axis=-1):
    return x - tf.reduce_mean(x, axis, keepdims=True)


def mean_square(x, axis=-1):
    return tf.reduce_mean(x**2, axis, keepdims=True)


def powers(x, axis):
    return tf.exp(x - tf.stop_gradient(tf.reduce_max(x, axis, keepdims=True)))


@pytest.mark.parametrize(
    ("function", "core"),
    [
        (lambda x: moments_form(x, [-1]), "Standardize"),
        (lambda x: moments_form(x, [1, 2]), "Standardize"),
        (lambda x: 3 * centred(x) / tf.sqrt(mean_square(centred(x)) + 1e-5), "Standardize"),
        (lambda x: x * tf.math.rsqrt(1e-6 + mean_square(x)) * normal(4), "Standardize"),
        (lambda x: x * (mean_square(x) + 1e-6) ** -0.5, "Standardize"),
        (lambda x: powers(x, 1) / tf.reduce_sum(powers(x, 1), 1, keepdims=True), "Softmax"),
        # These only look alike.
        (lambda x: powers(x, 1) / tf.reduce_sum(powers(x, 1), 2, keepdims=True), None),
        (lambda x: centred(x, 1) / tf.sqrt(mean_square(centred(x)) + 1e-5), None),
        (lambda x: x / tf.sqrt(mean_square(centred(x)) + 1e-5), None),
        (lambda x: x * tf.sqrt(mean_square(x) + 1e-5), None),
        (lambda x: x / tf.sqrt(tf.reduce_mean(x**2, 2)[:, None] + 1e-5), None),
        (lambda x: x / tf.sqrt(tf.reduce_sum(x**2, 2, keepdims=True) / 3 + 1e-5), None),
    ],
)
def test_small_operations(function, core):
    found = cores(lower(function, (None, 4, 4)).agrees(normal(2, 4, 4) + 1))
    assert ("Reduce" in found) if core is None else (core in found and "Reduce" not in found)


def test_a_transformer_block_takes_no_more_kernels_when_traced(keras):
    layers, x = keras.layers, keras.Input((None, 16))
    y = layers.LayerNormalization()(x)
    y = layers.LayerNormalization(epsilon=1e-6)(x + layers.MultiHeadAttention(2, 8)(y, y))
    y = y + layers.Dense(16)(layers.Dense(32, "gelu")(y))
    model = randomize(keras.Model(x, layers.ReLU()(layers.BatchNormalization()(layers.Dense(8)(y)))))
    traced = lower(lambda x: model(x, training=False), (None, None, 16)).agrees(normal(2, 5, 16))
    assert sorted(cores(traced)) == sorted(cores(Compiled.of_keras(model)))
    assert traced.has_independent_rows
