"""Models with layers of their own, as users write them. fastinfer traces these."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops


class EncoderBlock(layers.Layer):  # type: ignore[misc]
    """A block of the main table's encoder, with its attention and normalisation in small operations."""

    def __init__(self, heads: int, hidden: int, **settings: Any) -> None:
        super().__init__(**settings)
        self.heads, self.hidden = heads, hidden

    def build(self, shape: tuple[int, ...]) -> None:
        width = shape[-1]
        self.projections = [layers.Dense(width) for _ in range(4)]
        self.widen, self.narrow = layers.Dense(self.hidden, "gelu"), layers.Dense(width)
        self.scales = [self.add_weight((width,), "ones") for _ in range(2)]
        self.shifts = [self.add_weight((width,), "uniform") for _ in range(2)]
        for layer in (*self.projections, self.widen):
            layer.build(shape)
        self.narrow.build((*shape[:-1], self.hidden))

    def call(self, x: Any) -> Any:
        _, steps, width = x.shape
        queries, keys, values = (
            ops.transpose(ops.reshape(project(x), (-1, steps, self.heads, width // self.heads)), (0, 2, 1, 3))
            for project in self.projections[:3]
        )
        scores = queries @ ops.swapaxes(keys, -1, -2) / (width // self.heads) ** 0.5
        mixed = ops.reshape(ops.transpose(ops.softmax(scores) @ values, (0, 2, 1, 3)), (-1, steps, width))
        x = self._normalized(x + self.projections[3](mixed), 0)
        return self._normalized(x + self.narrow(self.widen(x)), 1)

    def _normalized(self, x: Any, number: int) -> Any:
        centred = x - ops.mean(x, -1, keepdims=True)
        variance = ops.mean(ops.square(centred), -1, keepdims=True)
        return centred * ops.rsqrt(variance + 1e-3) * self.scales[number] + self.shifts[number]


class GatedResidual(layers.Layer):  # type: ignore[misc]
    def build(self, shape: tuple[int, ...]) -> None:
        self.hidden = layers.Dense(shape[-1], "elu")
        self.value, self.gate = layers.Dense(shape[-1]), layers.Dense(shape[-1], "sigmoid")
        self.normalize = layers.LayerNormalization()
        for layer in (self.hidden, self.value, self.gate, self.normalize):
            layer.build(shape)

    def call(self, x: Any) -> Any:
        hidden = self.hidden(x)
        return self.normalize(x + self.value(hidden) * self.gate(hidden))


class SqueezeExcite(layers.Layer):  # type: ignore[misc]
    def build(self, shape: tuple[int, ...]) -> None:
        self.squeeze = self.add_weight((shape[-1], shape[-1] // 4))
        self.excite = self.add_weight((shape[-1] // 4, shape[-1]))

    def call(self, x: Any) -> Any:
        shares = ops.sigmoid(ops.relu(ops.mean(x, (1, 2)) @ self.squeeze) @ self.excite)
        return x * shares[:, None, None]


class MinimalGatedCell(layers.Layer):  # type: ignore[misc]
    state_size = 64

    def build(self, shape: tuple[int, ...]) -> None:
        self.gate, self.update = (self.add_weight((shape[-1] + 64, 64)) for _ in range(2))

    def call(self, x: Any, states: list[Any]) -> Any:
        forget = ops.sigmoid(ops.concatenate([x, states[0]], -1) @ self.gate)
        new = ops.tanh(ops.concatenate([x, forget * states[0]], -1) @ self.update)
        state = (1 - forget) * states[0] + forget * new
        return state, [state]


def excited_cnn() -> Any:
    model = keras.Sequential([keras.Input((64, 64, 3))])
    for filters in (32, 64, 128):
        model.add(layers.Conv2D(filters, 3, padding="same", activation="relu"))
        model.add(SqueezeExcite())
        model.add(layers.MaxPooling2D())
    return model


NETWORKS: dict[str, Callable[[], Any]] = {
    "own-encoder": lambda: keras.Sequential([keras.Input((64, 128)), *(EncoderBlock(4, 512) for _ in "12")]),
    "own-tabular": lambda: keras.Sequential([keras.Input((64,)), *(GatedResidual() for _ in "123")]),
    "own-cnn": excited_cnn,
    "own-cell": lambda: keras.Sequential([keras.Input((50, 16)), layers.RNN(MinimalGatedCell())]),
}
