"""Layers and models as users write them, for either generation of Keras."""

from functools import cache
from types import SimpleNamespace

import tensorflow as tf


@cache
def classes(keras):
    layers = keras.layers

    class Scale(layers.Layer):
        def __init__(self, factor=1.0, **settings):
            super().__init__(**settings)
            self.factor, self.supports_masking = factor, True

        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=shape[-1:])

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return tf.tanh(x * self.gain) * self.factor

        def get_config(self):
            return super().get_config() | {"factor": self.factor}

    class Block(layers.Layer):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.supports_masking = True
            self.attend = layers.MultiHeadAttention(2, 3)
            self.norm = layers.LayerNormalization()
            self.mix = layers.Dense(4, "gelu", name="mix")

        def call(self, x, mask=None):
            visible = None if mask is None else mask[:, None]
            return self.mix(self.norm(x + self.attend(x, x, attention_mask=visible)))

    class Cell(layers.Layer):
        state_size = output_size = 3

        def build(self, shape):
            self.kernel = self.add_weight(name="kernel", shape=(shape[-1] + 3, 3))

        def call(self, x, states):
            y = tf.sin(tf.concat([x, states[0]], -1) @ self.kernel)
            return y, [y]

    class Tagger(keras.Model):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.embed = layers.Embedding(9, 4, mask_zero=True, name="embed")
            self.read = layers.GRU(4, return_sequences=True)

        def call(self, ids):
            steps = self.read(self.embed(ids))
            return {"tags": steps @ tf.transpose(self.embed.embeddings), "twice": ids * 2}

    return SimpleNamespace(Scale=Scale, Block=Block, Cell=Cell, Tagger=Tagger)


def layer_calling(keras, function, **attributes):
    """A layer without `get_config`, whose `call` is `function(self, x)`."""
    layer = type("Own", (keras.layers.Layer,), {"call": function})(name="own")
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def model_calling(keras, function, x, **attributes):
    """A subclassed model that has been called on `x`."""
    model = type("Own", (keras.Model,), {"call": function})(name="own")
    for name, value in attributes.items():
        setattr(model, name, value)
    model(tf.nest.map_structure(tf.constant, x))
    return model


def chain(keras, shape, *layers, **settings):
    y = x = keras.Input(shape, **settings)
    for layer in layers:
        y = layer(y)
    return keras.Model(x, y)
