"""Writes the files beside it. Needs tf-keras and tensorflow-model-optimization, which the tests do not."""

import os
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tf_keras as keras
from tensorflow_model_optimization.python.core.sparsity.keras.prune import prune_low_magnitude

HERE, layers, rng = Path(__file__).parent, keras.layers, np.random.default_rng(0)

for file_format in ("h5", "keras"):
    image, ids = keras.Input((5, 5, 2)), keras.Input((4,))
    seen = layers.DepthwiseConv2D(2)(layers.Conv2D(3, 2, activation="relu")(image))
    seen = layers.Flatten()(layers.BatchNormalization()(layers.SeparableConv2D(3, 2)(seen)))
    read = layers.Embedding(6, 3)(ids)
    if file_format == "keras":  # Keras cannot write a wrapper with several masks to HDF5
        read = layers.LSTM(3)(layers.MultiHeadAttention(2, 2)(read, read))
    y = layers.Dense(2)(layers.Concatenate()([seen, layers.Flatten()(read)]))
    model = prune_low_magnitude(keras.Model([image, ids], y))
    for weight in model.weights:  # as in the middle of training: the masks have not been applied yet
        if weight.shape.rank:
            values = rng.uniform(0.1, 1, weight.shape)
            weight.assign(values < 0.7 if "mask" in weight.name else values)
    model.save(HERE / f"model.{file_format}")
    x = [rng.standard_normal((3, 5, 5, 2)).astype("float32"), rng.integers(6, size=(3, 4)).astype("float32")]
    np.savez(HERE / f"{file_format}.npz", *x, model(x).numpy())
