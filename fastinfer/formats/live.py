"""A Keras model that is alive in this process, read without importing Keras."""

import tempfile
from pathlib import Path
from typing import Any

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats.config import no_graph_error
from fastinfer.formats.containers import open_model
from fastinfer.formats.saved_model import SavedModel


def saved_from_keras(keras_model: Any) -> SavedModel:
    """A snapshot of a Keras 3 or tf-keras model, which later training leaves unchanged.

    It goes through a temporary .keras file, so that a live model means just what its saved form does.
    """
    if not all(hasattr(keras_model, name) for name in ("save", "layers", "get_config")):
        raise InputError(f"Expected a Keras model, not a {type(keras_model).__name__}.")
    class_name = type(keras_model).__name__
    if class_name not in ("Sequential", "Functional"):
        raise no_graph_error(class_name)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.keras"
        try:
            keras_model.save(str(path))
        except (NotImplementedError, TypeError, ValueError) as error:
            raise UnsupportedError(f"Keras cannot serialise this model: {error}") from error
        with open_model(path) as saved:
            saved.detach()
    return saved
