"""Builds the benchmark's models in Keras 3, with seeded weights.

`python -m bench.networks FOLDER...` writes model.keras and operations.txt into folders named after models.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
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


def build(name: str) -> Any:
    """The model with the kind of weights that training leaves: no zero biases, no unit statistics."""
    keras.utils.set_random_seed(0)
    model = NETWORKS[name]()
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("bias", "beta"):
            weight.assign(rng.normal(0, 0.1, weight.shape))
        elif weight.name == "gamma":
            weight.assign(rng.uniform(0.5, 1, weight.shape))

    # Statistics that are measured keep the activations of a deep net from dying out or blowing up.
    normalizations = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    for layer in normalizations:
        layer.momentum = 0.0
    if normalizations:
        model(rng.standard_normal((2, *model.input_shape[1:]), dtype=np.float32), training=True)
    return model


def count_operations(model: Any) -> int:
    """Two for each multiply-add of the matrix products and convolutions of one row, as they are defined."""
    return 2 * sum(_multiply_adds(layer) for layer in model.layers)


def _multiply_adds(layer: Any) -> int:
    kernel_size: int = sum(math.prod(w.shape) for w in layer.weights if w.name.endswith("kernel"))
    if isinstance(layer, layers.RNN):
        return kernel_size * int(layer.input.shape[1])
    positions: int = math.prod(layer.output.shape[1:-1])
    if isinstance(layer, layers.MultiHeadAttention):  # the scores, and their product with the values
        return positions * kernel_size + 2 * positions**2 * int(layer.num_heads * layer.key_dim)
    return positions * kernel_size


def save(folder: Path) -> None:
    model = build(folder.name)
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / "model.keras")
    (folder / "operations.txt").write_text(str(count_operations(model)))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        save(Path(argument))
