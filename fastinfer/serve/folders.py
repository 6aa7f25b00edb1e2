"""Finds the versions of a model on disk."""

from __future__ import annotations

import glob
from contextlib import suppress
from pathlib import Path

from fastinfer.errors import ModelFileError

Stamp = tuple[tuple[str, int, int, int], ...]  # changes whenever a version's files do

_SUFFIXES = (".keras", ".h5", ".hdf5")
_SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt", "variables")  # any of them may be copied first


def is_one_model(path: Path) -> bool:
    names = ("config.json", "saved_model.pb", "model.json")
    return path.is_file() or any((path / name).is_file() for name in names)


def find_versions(base: Path) -> dict[int, Path]:
    if is_one_model(base):
        return {1: base}
    numbered = (x for x in sorted(base.iterdir()) if x.name.isascii() and x.name.isdigit() and x.is_dir())
    return {int(folder.name): folder for folder in numbered if int(folder.name) < 1 << 63}


def stamp_of(version: Path, weights: Path | None = None) -> Stamp:
    paths, entries = [], []
    with suppress(OSError):  # it is being changed, which the next stamp will show
        paths = _files_of(version) + (_files_of(weights) if weights else [])
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            entries.append((str(path), status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(entries)


def _files_of(path: Path) -> list[Path]:
    """Those of a folder, or a file with the shards that may belong to it."""
    path = path.parent if path.name == "saved_model.pb" else path
    if path.is_dir():
        return sorted(path.rglob("*"))
    prefix = glob.escape(path.name.removesuffix(".index"))
    patterns = [f"{prefix}.index", f"{prefix}.data-*-of-*"]
    patterns += ["*.bin", "*shard*of*", "*.weights.h5"] if path.suffix == ".json" else []
    return [path, *sorted(file for pattern in patterns for file in path.parent.glob(pattern))]


def model_in(version: Path, has_signature: bool = False) -> Path:
    """A Keras file comes before a SavedModel beside it, unless a signature was asked for."""
    if version.is_file() or (version / "config.json").is_file():
        return version
    visible = [path for path in sorted(version.iterdir()) if not path.name.startswith(".")]
    models = [x for x in visible if x.suffix.lower() in _SUFFIXES and not x.name.endswith(".weights.h5")]
    if any(path.name in _SAVED_MODEL for path in visible) and (has_signature or not models):
        return version
    if not models and (version / "model.json").is_file():
        return version / "model.json"
    if len(models) != 1:
        raise ModelFileError(
            "its folder must hold a SavedModel, a model.json, or one .keras or .h5 file, "
            f"but holds {len(models) or 'none'}"
        )
    return models[0]
