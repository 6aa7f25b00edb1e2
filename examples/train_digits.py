"""Train digits.keras, the model that predict.py runs. Needs keras, tensorflow and scikit-learn.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak,
from the UCI Machine Learning Repository: 8x8 images whose pixels run from 0 to 16.
"""

from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

HERE = Path(__file__).parent

keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
train_images, test_images, train_labels, test_labels = train_test_split(
    images, labels, test_size=0.2, random_state=0, stratify=labels
)

model = keras.Sequential(
    [
        keras.Input((64,), name="pixels"),
        keras.layers.Rescaling(1 / 16, name="rescale"),
        keras.layers.Dense(64, "relu", name="hidden"),
        keras.layers.Dropout(0.2, name="dropout"),
        keras.layers.Dense(10, "softmax", name="digit"),
    ],
    name="digits",
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(train_images, train_labels, epochs=80, verbose=0)
_, accuracy = model.evaluate(test_images, test_labels, verbose=0)
print(f"accuracy on {len(test_labels)} held-out images: {accuracy:.1%}")
model.save(HERE / "digits.keras")

samples = np.column_stack([test_labels, test_images])[:5]
header = "Held-out digits (Alpaydin and Kaynak, UCI Machine Learning Repository): the label, then 64 pixels"
np.savetxt(HERE / "digits.csv", samples, fmt="%d", delimiter=",", header=header)
