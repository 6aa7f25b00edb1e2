"""Writes models as Keras 2 saves them, with random weights. The GPU's benchmarks must not need Keras."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

import h5py
import numpy as np


class _Writer:
    def __init__(self) -> None:
        self._layers: list[dict[str, Any]] = []
        self._weights: dict[str, dict[str, Any]] = {}
        self._random = np.random.default_rng(0)

    def layer(self, kind: str, *inputs: str, weights: Any = (), **config: Any) -> str:
        """Adds a layer, and gives its name. `weights` are their shapes, by name."""
        name = f"{kind.lower()}_{len(self._layers)}"
        nodes = [[[each, 0, 0, {}] for each in inputs]] if inputs else []
        self._layers.append(
            {"class_name": kind, "name": name, "config": {"name": name, **config}, "inbound_nodes": nodes}
        )
        self._weights[name] = {key: self._values(key, shape) for key, shape in dict(weights).items()}
        return name

    def _values(self, name: str, shape: tuple[int, ...]) -> Any:
        values = self._random.standard_normal(shape, "float32")
        if len(shape) > 1:
            return values * math.prod(shape[:-1]) ** -0.5
        return values * 0.1 + (name in ("gamma", "moving_variance"))

    def input(self, *shape: int, dtype: str = "float32") -> str:
        return self.layer("InputLayer", batch_input_shape=[None, *shape], dtype=dtype)

    def dense(self, x: str, depth: int, units: int, activation: str) -> str:
        weights = {"kernel": (depth, units), "bias": (units,)}
        return self.layer("Dense", x, weights=weights, units=units, activation=activation)

    def save(self, path: Path, output: str) -> Path:
        inputs = [[x["name"], 0, 0] for x in self._layers if not x["inbound_nodes"]]
        graph = {"layers": self._layers, "input_layers": inputs, "output_layers": [[output, 0, 0]]}
        config = {"class_name": "Functional", "config": {"name": path.stem, **graph}}
        with h5py.File(path, "w") as file:
            for name, weights in self._weights.items():
                group = file.create_group(f"model_weights/{name}")
                group.update(weights)
                group.attrs["weight_names"] = list(weights)
            file["model_weights"].attrs["layer_names"] = list(self._weights)
            file.attrs.update(model_config=json.dumps(config), keras_version="2.15.0", backend="tensorflow")
        return path


def write_network(path: Path, widths: tuple[int, ...], activation: str) -> Path:
    model = _Writer()
    x = model.input(widths[0])
    for number, (depth, units) in enumerate(itertools.pairwise(widths), 2):
        x = model.dense(x, depth, units, "linear" if number == len(widths) else activation)
    return model.save(path, x)


def write_table_model(path: Path, columns: int) -> Path:
    """An input for each column: numbers with their own scale, and ids with their own vocabulary in turn."""
    model, features = _Writer(), []
    for i in range(0, columns, 2):
        features.append(model.layer("Rescaling", model.input(1), scale=1 / (i + 2), offset=-i / 7))
        ids, table = model.input(1, dtype="int32"), {"embeddings": (10 + i, 3)}
        vectors = model.layer("Embedding", ids, weights=table, input_dim=10 + i, output_dim=3)
        features.append(model.layer("Flatten", vectors))
    x = model.dense(model.layer("Concatenate", *features, axis=-1), len(features) * 2, 64, "relu")
    return model.save(path, model.dense(x, 64, 1, "sigmoid"))


def write_resnet50(path: Path) -> Path:
    """The architecture of `keras.applications.ResNet50`."""
    model = _Writer()

    def relu(x: str) -> str:
        return model.layer("Activation", x, activation="relu")

    def conv(x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        weights = {"kernel": (size, size, channels, filters), "bias": (filters,)}
        window = {"kernel_size": [size, size], "strides": [stride, stride]}
        padding = "same" if size == 3 else "valid"
        x = model.layer("Conv2D", x, weights=weights, filters=filters, padding=padding, **window)
        statistics = dict.fromkeys(["gamma", "beta", "moving_mean", "moving_variance"], (filters,))
        return model.layer("BatchNormalization", x, weights=statistics, axis=[3], epsilon=1.001e-5)

    x = model.layer("ZeroPadding2D", model.input(224, 224, 3), padding=[[3, 3], [3, 3]])
    x = model.layer("ZeroPadding2D", relu(conv(x, 3, 64, 7, 2)), padding=[[1, 1], [1, 1]])
    x, channels = model.layer("MaxPooling2D", x, pool_size=[3, 3], strides=[2, 2]), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = relu(conv(relu(conv(x, channels, width, 1, stride)), width, width, 3))
            shortcut = x if block else conv(x, channels, 4 * width, 1, stride)
            x, channels = relu(model.layer("Add", shortcut, conv(y, width, 4 * width, 1))), 4 * width
    return model.save(path, model.dense(model.layer("GlobalAveragePooling2D", x), channels, 1000, "softmax"))
