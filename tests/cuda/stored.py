"""The small models of `make_models.py`, with Keras's results."""

from pathlib import Path

import numpy as np

import fastinfer

MODELS = Path(__file__).parent / "models"


def case(name, device="cuda", **options):
    """The model, an input, and the results of a first and a second call."""
    stored = np.load(MODELS / f"{name}.npz")
    return fastinfer.load(MODELS / f"{name}.keras", device=device, **options), stored["x"], stored["y"]
