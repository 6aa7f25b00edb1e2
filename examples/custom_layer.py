"""Run a model that has a custom layer and a Lambda layer, without their code."""

from pathlib import Path

import numpy as np

import fastinfer
from fastinfer import ops


def attention_pooling(x, config, weights):
    """In place of the class AttentionPooling: a weighted mean over time."""
    (query,) = weights
    shares = ops.softmax(x @ query / config["temperature"], axis=1)
    return ops.sum(x * shares, axis=1)


# The Lambda layer, x / 127.5 - 1, is read from the file by itself.
model = fastinfer.load(
    Path(__file__).parent / "pooling.keras", custom_objects={"AttentionPooling": attention_pooling}
)
print(*model.predict(np.arange(24).reshape(1, 6, 4) * 10)[0].round(3))
