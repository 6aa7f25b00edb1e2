"""Writes models/: a small model of each family, with an input and Keras's results for two calls on it."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

RNG = np.random.default_rng(0)


def encoder():
    ids = keras.Input((4,), dtype="int32")
    x = layers.Embedding(6, 4, mask_zero=True)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    return keras.Model(ids, layers.Dense(2, "gelu")(x))


def stack(shape, *rest, **options):
    return keras.Sequential([keras.Input(shape, **options), *rest])


def normal(*shape):
    return RNG.standard_normal(shape).astype("float32")


def main():
    keras.utils.set_random_seed(0)
    ids, vectorize = (
        np.array([[1, 5, 2, 0], [3, 0, 0, 0]]),
        layers.TextVectorization(output_sequence_length=3),
    )
    vectorize.adapt(["red green blue"])
    image = [
        layers.Conv2D(3, 3, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.MaxPooling2D(),
    ]
    image += [layers.SeparableConv2D(2, 2), layers.Conv2DTranspose(2, 2, 2), layers.GlobalAveragePooling2D()]
    recurrent = [layers.Bidirectional(layers.LSTM(2, return_sequences=True)), layers.GRU(3)]
    x = keras.Input((3,))
    cases = {
        "dense": (stack((3,), layers.Dense(5, "relu"), layers.Dense(2, "softmax")), normal(7, 3)),
        "image": (stack((None, None, 2), *image), normal(2, 4, 6, 2)),
        "recurrent": (stack((None, 2), layers.Masking(), *recurrent), normal(2, 4, 2) * (ids > 0)[..., None]),
        "stateful": (stack((4,), layers.Embedding(6, 2), layers.LSTM(2, stateful=True), batch_size=2), ids),
        "attention": (encoder(), ids),
        "text": (stack((1,), vectorize, layers.Embedding(5, 2), dtype="string"), np.array([["blue red"]])),
        "operations": (keras.Model(x, keras.ops.cumsum(x - keras.ops.mean(x, 0), 1)), normal(35, 3)),
    }
    folder = Path(__file__).parent / "models"
    for name, (model, x) in cases.items():
        model.set_weights([w + RNG.uniform(0, 0.3, w.shape) * (w.ndim == 1) for w in model.get_weights()])
        model.save(folder / f"{name}.keras")
        fed = tf.constant(x) if name == "text" else x
        np.savez(folder / f"{name}.npz", x=x, y=[model.predict(fed, verbose=0) for _ in range(2)])


if __name__ == "__main__":
    main()
