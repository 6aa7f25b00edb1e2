"""Writes the models that are damaged beside those of tests/cuda. Stored findings depend on them."""

from pathlib import Path

import keras
import tensorflow as tf
import tf_keras
from keras import layers as L

HERE = Path(__file__).parent


def save(name, library, shape, *layers):
    """Side by side, so that damage to one layer seldom breaks another."""
    x = library.Input(shape)
    library.Model(x, [layer(x) for layer in layers]).save(HERE / f"{name}.keras")


kinds = {
    "age": (2, "float32"),
    "ids": (2, "uint8"),
    "word": (1, "string"),
    "flag": (1, "bool"),
    "half": (1, "float16"),
}
inputs = {name: keras.Input((size,), dtype=dtype, name=name) for name, (size, dtype) in kinds.items()}
word, ids = L.StringLookup(vocabulary=["a"])(inputs["word"]), L.Flatten()(L.Embedding(5, 1)(inputs["ids"]))
numbers = [keras.ops.cast(x, "float32") for x in (inputs["age"], inputs["flag"], inputs["half"], ids, word)]
keras.Model(inputs, [L.Dense(2)(L.Concatenate()(numbers)), word]).save(HERE / "mixed.keras")

save(
    "pictures", keras, (6, 6, 2),
    L.Conv2DTranspose(2, 3, 2), L.SeparableConv2D(2, 3), L.UpSampling2D(), L.Cropping2D(1), L.ZeroPadding2D(),
    L.Resizing(4, 3, "bicubic", antialias=True), L.CenterCrop(3, 3), L.AveragePooling2D(3, 2, "same"),
    L.AdaptiveMaxPooling2D(4), L.GroupNormalization(2), L.PReLU(shared_axes=[1]), L.Permute((2, 3, 1)),
    L.Reshape((-1, 3)), L.Normalization(mean=1, variance=2), L.ConvLSTM1D(2, 3), L.Discretization([0, 1]),
)  # fmt: skip
save(
    "signals", keras, (32, 1),
    L.STFTSpectrogram(frame_length=8, fft_length=8), L.Conv1D(2, 3, dilation_rate=2, padding="causal"),
    lambda x: L.MelSpectrogram(8, 4, num_mel_bins=3)(x[..., 0]), lambda x: L.RepeatVector(2)(x[:, 0]),
    L.EinsumDense("abc,cd->abd", (None, 2), bias_axes="d"), lambda x: L.Dot(1)([x, x]),
    lambda x: keras.ops.repeat(x, 2, 1), lambda x: keras.ops.split(x, 2, 1)[0],
    lambda x: keras.ops.tile(x, (1, 2, 2)),
    lambda x: keras.ops.pad(x, ((0, 0), (1, 2), (0, 0)), "reflect"), lambda x: keras.ops.roll(x, 2, 1),
    lambda x: keras.ops.one_hot(keras.ops.argmax(x, 1), 4), lambda x: L.CategoryEncoding(3)(x[:, 0]),
)  # fmt: skip
old = tf_keras.layers
save(
    "older", tf_keras, (5, 2),
    *(old.LocallyConnected1D(2, 2, implementation=kind) for kind in (1, 2)),
    old.TimeDistributed(old.Dense(2)),
    old.Bidirectional(old.GRU(2)), old.RNN([old.LSTMCell(2), old.SimpleRNNCell(1)]),
    lambda x: old.Attention()([x, x]),
    lambda x: tf.reshape(x, [tf.shape(x)[0], -1]),
    lambda x: tf.unstack(x, axis=2)[0], lambda x: tf.repeat(x, [1, 2], 2),
)  # fmt: skip
