"""Random models whose layers have generated code: chains of operations, sub-layers and weights."""

import os
import random

import numpy as np
import pytest
import tensorflow as tf
from reference import assert_close, keras_result, normal, randomize, save

import fastinfer

WIDTH = 6
FIRST, COUNT = (int(os.environ.get(f"FASTINFER_TEST_{name}", n)) for name, n in (("SEED", 0), ("GRAPHS", 3)))


def _masked_mean(x, mask):
    weights = tf.ones_like(x[..., :1]) if mask is None else tf.cast(mask, x.dtype)[..., None]
    return tf.reduce_sum(x * weights, 1, keepdims=True) / tf.reduce_sum(weights, 1, keepdims=True)


def _normalized(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-3)


def _settled(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.tanh(y) + 0.1 * x), (0, x))[1]


# Each keeps the shape [batch, steps, WIDTH]. `y` is an earlier value, and `w` a weight of [WIDTH, WIDTH].
OPERATIONS = [
    lambda x, y, w, mask: x @ w,
    lambda x, y, w, mask: tf.einsum("btd,ed->bte", x, w) + w[0],
    lambda x, y, w, mask: tf.nn.softmax(tf.matmul(x, y, transpose_b=True) / 3) @ y,
    lambda x, y, w, mask: x - _masked_mean(y, mask),
    lambda x, y, w, mask: _normalized(x + y) * w[1],
    lambda x, y, w, mask: tf.nn.gelu(x) + tf.nn.gelu(y, approximate=True),
    lambda x, y, w, mask: tf.where(y > 0, tf.nn.softplus(x), 0.0) * y,
    lambda x, y, w, mask: tf.concat([x[..., 2:], -y[..., :2]], -1),
    lambda x, y, w, mask: tf.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1] + tf.reverse(y, [1]),
    lambda x, y, w, mask: tf.cumsum(x, 1) / tf.cast(tf.range(tf.shape(x)[1]) + 1, x.dtype)[:, None],
    lambda x, y, w, mask: tf.reshape(tf.transpose(tf.reshape(x, (-1, 2, 3)), (0, 2, 1)), tf.shape(x)),
    lambda x, y, w, mask: tf.gather(x, [5, 0, 0, 1, 3, 2], axis=-1) * tf.reduce_max(y, 1, keepdims=True),
    lambda x, y, w, mask: tf.cond(tf.reduce_sum(w) > 0, lambda: tf.sin(x), lambda: x * y),
    lambda x, y, w, mask: _settled(x),
    lambda x, y, w, mask: x + np.linspace(-1, 1, WIDTH, dtype="float32"),
]
LAYERS = [
    lambda layers: layers.Dense(WIDTH, "tanh"),
    lambda layers: layers.Conv1D(WIDTH, 3, padding="causal"),
    lambda layers: layers.LayerNormalization(),
    lambda layers: layers.BatchNormalization(),
    lambda layers: layers.Dropout(0.5),
    lambda layers: layers.GRU(WIDTH, return_sequences=True),
    lambda layers: layers.Bidirectional(layers.LSTM(WIDTH // 2, return_sequences=True)),
]


def generated_class(keras):
    class Generated(keras.layers.Layer):
        def __init__(self, seed, depth=0, **settings):
            super().__init__(**settings)
            self.seed, self.depth, rng = seed, depth, random.Random(seed)
            self.supports_masking = rng.random() < 0.7
            self.inner = [rng.choice(LAYERS)(keras.layers) for _ in range(rng.randrange(3))]
            if not depth and rng.random() < 0.3:
                self.inner.append(Generated(rng.getrandbits(32), depth + 1))

        def build(self, shape):
            self.matrix = self.add_weight(name="matrix", shape=(WIDTH, WIDTH))
            for layer in self.inner:
                layer(tf.zeros((1, 2, WIDTH)))

        def call(self, x, mask=None):
            rng, values = random.Random(self.seed), [x]
            steps = [*self.inner, *rng.choices(OPERATIONS, k=3)]
            for step in rng.sample(steps, len(steps)):
                operands = (rng.choice(values), self.matrix, mask) if step in OPERATIONS else ()
                values.append(step(values[-1], *operands))
            return tf.tanh(values[-1])

        def get_config(self):
            return super().get_config() | {"seed": self.seed, "depth": self.depth}

    return Generated


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_generated_layers(keras, seed, tmp_path):
    rng, generated = random.Random(f"{keras.__name__} {seed}"), generated_class(keras)
    source = keras.Input((rng.choice([5, None]), WIDTH))
    y = keras.layers.Masking()(source) if rng.random() < 0.6 else source
    for _ in range(3):
        y = generated(rng.getrandbits(32))(y) if rng.random() < 0.7 else rng.choice(LAYERS)(keras.layers)(y)
    model, x = randomize(keras.Model(source, generated(seed)(y)), seed), normal(3, 5, WIDTH, seed=seed)
    x[1, 3:] = 0
    if route := rng.choice([None, "keras", "h5"]):
        fast = fastinfer.load(save(model, tmp_path, route), custom_objects={"Generated": generated})
    else:
        fast = fastinfer.from_keras(model)
    for given in (x, x[:1, : source.shape[1] or 2]):
        assert_close(fast.predict(given), keras_result(model, given), 1e-4)
