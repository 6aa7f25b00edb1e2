"""Write grad_cam.png, which shows where a convolutional network has found a digit. Needs pillow."""

from pathlib import Path

import numpy as np
from PIL import Image

import fastinfer

HERE = Path(__file__).parent

image = np.random.default_rng(0).uniform(0, 3, (1, 24, 24, 1))
image[0, 3:11, 13:21, 0] += np.loadtxt(HERE / "digits.csv", delimiter=",")[0, 1:].reshape(8, 8)

model = fastinfer.load(HERE / "finder.keras", outputs=["scores", "last_conv"])
scores, features = model.predict(image)
digit = scores.argmax()

# The gradient of that one score. The features are an output too, and count for nothing.
_, _, slopes = model.gradient(wrt="last_conv").predict([image, np.eye(10)[[digit]], np.zeros_like(features)])
heat = np.maximum(features[0] @ slopes[0].mean(axis=(0, 1)), 0)


def enlarged(values, method):
    return Image.fromarray(np.uint8(255 * values / values.max())).resize((240, 240), method)


grey, red = enlarged(image[0, :, :, 0], Image.NEAREST), enlarged(heat, Image.BILINEAR)
Image.composite(Image.new("RGB", grey.size, "red"), grey.convert("RGB"), red.point(lambda x: x * 0.6)).save(
    "grad_cam.png"
)
row, column = np.unravel_index(heat.argmax(), heat.shape)
print(f"found a {digit} at row {2 * row}, column {2 * column}")
