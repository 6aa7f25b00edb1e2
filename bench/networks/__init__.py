"""Builds the benchmark's models in Keras 3, with seeded weights."""

from typing import Any

import keras
import numpy as np

from bench.networks import basic, traced, wide

NETWORKS = basic.NETWORKS | wide.NETWORKS | traced.NETWORKS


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
    normalizations = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    for layer in normalizations:
        layer.momentum = 0.0
    if normalizations:
        model(rng.standard_normal((2, *model.input_shape[1:]), dtype=np.float32), training=True)
    return model
