"""Recognise five handwritten digits with a Keras model, without Keras."""

from pathlib import Path

import numpy as np

import fastinfer

HERE = Path(__file__).parent

samples = np.loadtxt(HERE / "digits.csv", delimiter=",", dtype=int)
labels, images = samples[:, 0], samples[:, 1:]

model = fastinfer.load(HERE / "digits.keras")
for label, probabilities in zip(labels, model.predict(images), strict=True):
    print(f"written {label}, predicted {probabilities.argmax()} with probability {probabilities.max():.3f}")
