"""Call a model from a compiled loop: find the pixel whose loss makes it least sure of a digit."""

from pathlib import Path

import numba
import numpy as np

import fastinfer

HERE = Path(__file__).parent
classify = fastinfer.load(HERE / "digits.keras").as_numba()


@numba.njit(parallel=True)
def confidence_without_each_pixel(image, label):
    confidence = np.empty(image.size)
    for pixel in numba.prange(image.size):
        damaged = image.copy()
        damaged[0, pixel] = 0
        confidence[pixel] = classify(damaged)[0, label]
    return confidence


label, *pixels = np.loadtxt(HERE / "digits.csv", delimiter=",", dtype=int)[0]
confidence = confidence_without_each_pixel(np.array([pixels], "float32"), label)
print(f"the {label} depends most on pixel {confidence.argmin()}: without it, {confidence.min():.3f}")
