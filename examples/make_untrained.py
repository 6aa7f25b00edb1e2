"""Write pooling.keras and sensor.keras, with random weights. Needs keras and tensorflow."""

from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

HERE = Path(__file__).parent


class AttentionPooling(layers.Layer):
    def __init__(self, temperature, **kwargs):
        super().__init__(**kwargs)
        self.temperature = temperature

    def build(self, shape):
        self.query = self.add_weight(shape=(shape[-1], 1))

    def call(self, x):
        return ops.sum(x * ops.softmax(x @ self.query / self.temperature, axis=1), axis=1)


keras.utils.set_random_seed(0)
# Compiled from text, since Keras saves the path of a function's source file with it.
rescale = eval("lambda x: x / 127.5 - 1")
pooling = keras.Sequential(
    [keras.Input((None, 4)), layers.Lambda(rescale), AttentionPooling(0.5), layers.Dense(2)]
)
pooling.save(HERE / "pooling.keras")
print(
    "custom_layer.py should print",
    *pooling.predict(np.arange(24).reshape(1, 6, 4) * 10, verbose=0)[0].round(3),
)

causal = layers.Conv1D(8, 3, dilation_rate=2, padding="causal", activation="relu")
sensor = keras.Sequential(
    [keras.Input((50, 1)), causal, layers.GRU(8, return_sequences=True), layers.Dense(1)]
)
sensor.save(HERE / "sensor.keras")
