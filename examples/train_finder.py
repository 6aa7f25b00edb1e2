"""Train finder.keras, the model that grad_cam.py explains. Needs keras, tensorflow and scikit-learn.

It reads a digit that lies anywhere in a noisy image. train_digits.py says where the digits are from.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
rng, digits = np.random.default_rng(0), load_digits()
images = rng.uniform(0, 3, (len(digits.images), 24, 24, 1))
for image, digit, (top, left) in zip(
    images, digits.images, rng.integers(0, 17, (len(images), 2)), strict=True
):
    image[top : top + 8, left : left + 8, 0] += digit

model = keras.Sequential(
    [
        keras.Input((24, 24, 1), name="image"),
        layers.Rescaling(1 / 16),
        layers.Conv2D(12, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(24, 5, padding="same", activation="relu", name="last_conv"),
        layers.GlobalMaxPooling2D(),
        layers.Dense(10, name="scores"),
    ],
    name="finder",
)
model.compile(
    keras.optimizers.Adam(0.01),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
history = model.fit(images, digits.target, epochs=12, validation_split=0.2, verbose=0).history
print(f"accuracy on held-out images: {history['val_accuracy'][-1]:.1%}")
keras.Model(model.inputs[0], model.outputs[0], name="finder").save(
    Path(__file__).parent / "finder.keras"
)  # without Adam's state
