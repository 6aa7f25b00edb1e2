"""A Keras model that is alive in this process, read without importing Keras."""

from pathlib import Path
from typing import Any

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats.config import no_graph_error
from fastinfer.formats.containers import open_model
from fastinfer.formats.saved_model import SavedModel


def saved_from_keras(keras_model: Any) -> SavedModel:
    """A snapshot of a Keras 3 or tf-keras model, which later training leaves unchanged.

    It goes through a temporary file, so that a live model means just what its saved form does.
    """
    if not all(hasattr(keras_model, name) for name in ("save", "layers", "get_config")):
        raise InputError(f"Expected a Keras model, not a {type(keras_model).__name__}.")
    class_name = type(keras_model).__name__
    if class_name not in ("Sequential", "Functional"):
        raise no_graph_error(class_name)
    _refuse_quantized_lora(keras_model)

    import tempfile  # takes milliseconds, which loading a file should not pay

    with tempfile.TemporaryDirectory() as folder, open_model(_save(keras_model, Path(folder))) as saved:
        saved.detach()
    return saved


def _refuse_quantized_lora(keras_model: Any) -> None:
    """Saving merges LoRA into the quantized weights and rounds them again, which changes the results."""
    paths = [getattr(weight, "path", "").rpartition("/") for weight in keras_model.weights]
    with_lora = {layer for layer, _, name in paths if name.startswith("lora_")}
    quantized = {layer for layer, _, name in paths if name.endswith("_scale")}
    if both := sorted(with_lora & quantized):
        raise UnsupportedError(
            f"These layers are quantized and have LoRA that is not merged: {', '.join(both)}. "
            "Save the model as .keras, which merges it with some rounding, and load that file."
        )


def _save(keras_model: Any, folder: Path) -> Path:
    """Only .keras keeps vocabularies, but tf-keras can write a slice such as `x[..., 0]` only to HDF5."""
    failures = []
    for path in (folder / "model.keras", folder / "model.h5"):
        try:
            keras_model.save(str(path))
        except (NotImplementedError, TypeError, ValueError) as error:
            failures.append(error)
        else:
            return path
    raise UnsupportedError(f"Keras cannot serialise this model: {failures[0]}") from failures[0]
