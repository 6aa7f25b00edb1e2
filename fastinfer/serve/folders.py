"""Finds the versions of a model on disk."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from fastinfer.errors import ModelFileError

Stamp = tuple[tuple[str, int, int, int], ...]  # changes whenever a version's files do

_SUFFIXES = (".keras", ".h5", ".hdf5")
_SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt")


def is_one_model(path: Path) -> bool:
    return path.is_file() or (path / "config.json").is_file()


def find_versions(base: Path) -> dict[int, Path]:
    if is_one_model(base):
        return {1: base}
    numbered = (x for x in sorted(base.iterdir()) if x.name.isascii() and x.name.isdigit() and x.is_dir())
    return {int(folder.name): folder for folder in numbered if int(folder.name) < 1 << 63}


def stamp_of(version: Path) -> Stamp:
    paths, entries = [version], []
    with suppress(OSError):  # it is being changed, which the next stamp will show
        paths = sorted(version.rglob("*")) if version.is_dir() else paths
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            entries.append((str(path), status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(entries)


def model_in(version: Path) -> Path:
    if is_one_model(version):
        return version
    visible = [path for path in sorted(version.iterdir()) if not path.name.startswith(".")]
    models = [x for x in visible if x.suffix.lower() in _SUFFIXES and not x.name.endswith(".weights.h5")]
    if len(models) == 1:
        return models[0]
    if not models and any(path.name in _SAVED_MODEL for path in visible):
        raise ModelFileError(
            "its folder holds a TensorFlow SavedModel, which fastinfer does not run. Put the Keras model "
            "beside it, with model.save('FOLDER/model.keras'). If only the SavedModel is left, and Keras 2 "
            "wrote it: tf_keras.models.load_model('FOLDER').save('FOLDER/model.keras')"
        )
    raise ModelFileError(f"its folder must hold one .keras or .h5 file, but holds {len(models)}")
