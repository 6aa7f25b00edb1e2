"""The models of the main table, and those with odd sizes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import layers


def tiny() -> Any:
    dense = partial(layers.Dense, use_bias=False)
    inputs = keras.Input((24,))
    hidden = dense(10, "relu")(dense(24, "relu")(inputs))
    return keras.Model(inputs, [dense(6, "sigmoid")(hidden), dense(2, "sigmoid")(hidden)])


def dense_net(widths: list[int], activation: str, last_activation: str | None = None) -> Any:
    hidden = [layers.Dense(width, activation) for width in widths[1:-1]]
    return keras.Sequential([keras.Input(widths[:1]), *hidden, layers.Dense(widths[-1], last_activation)])


def conv_net(image: tuple[int, int, int], filters: list[int], classes: int) -> Any:
    model = keras.Sequential([keras.Input(image)])
    for count in filters:
        model.add(layers.Conv2D(count, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    model.add(layers.Dense(classes))
    return model


def encoder(steps: int = 64, width: int = 128, heads: int = 4, hidden: int = 512) -> Any:
    x = inputs = keras.Input((steps, width))
    for _ in range(2):
        attended = layers.MultiHeadAttention(heads, width // heads)(x, x)
        x = layers.LayerNormalization()(layers.Add()([x, attended]))
        mixed = layers.Dense(width)(layers.Dense(hidden, "gelu")(x))
        x = layers.LayerNormalization()(layers.Add()([x, mixed]))
    return keras.Model(inputs, x)


NETWORKS: dict[str, Callable[[], Any]] = {
    "tiny": tiny,
    "policy": lambda: dense_net([32, 64, 64, 8], "tanh", "softmax"),
    "dense": lambda: dense_net([128, 256, 256, 256, 10], "relu"),
    "dense-large": lambda: dense_net([784, 1024, 1024, 10], "relu"),
    "cnn": lambda: conv_net((28, 28, 1), [32, 64], 10),
    "lstm": lambda: keras.Sequential([keras.Input((50, 16)), layers.LSTM(64)]),
    "gru": lambda: keras.Sequential([keras.Input((100, 32)), layers.GRU(128)]),
    "encoder": encoder,
    "mobilenet": lambda: keras.applications.MobileNetV2(weights=None),
    "resnet": lambda: keras.applications.ResNet50(weights=None),
    "odd-dense": lambda: dense_net([37, 75, 50, 37], "relu"),
    "odd-cnn": lambda: conv_net((37, 37, 3), [37, 50], 75),
    "odd-lstm": lambda: keras.Sequential([keras.Input((50, 37)), layers.LSTM(75)]),
}
