"""Finds the SavedModel or the checkpoint that a path stands for."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath

from fastinfer.errors import ModelFileError
from fastinfer.formats.files import open_inside
from fastinfer.formats.tensorflow.messages import damaged, parse_text

_CHECKPOINT_SUFFIX = re.compile(r"\.(index|data-\d{5}-of-\d{5})$")
# Unlike Path's methods, these do not raise for a name that no file can have.
_is_folder, _is_file, _exists = os.path.isdir, os.path.isfile, os.path.lexists


def find_saved_model(path: Path) -> Path | None:
    """The folder of the SavedModel, given that or its saved_model.pb. None if `path` is something else."""
    if not _is_folder(path):
        return path.parent if path.name == "saved_model.pb" and _exists(path) else None
    if _exists(path / "saved_model.pb"):
        return path
    if _exists(path / "saved_model.pbtxt"):
        raise ModelFileError(
            f"Cannot load {str(path)!r}: its graph is text (saved_model.pbtxt). Save it without as_text=True."
        )
    if _exists(path / "keras_metadata.pb") or _exists(path / "variables/variables.index"):
        raise ModelFileError(f"The file 'saved_model.pb' is missing from {str(path)!r}.")
    versions = [file.parent for file in path.glob("*/saved_model.pb") if file.parent.name.isdecimal()]
    if versions:
        choices = ", ".join(repr(str(x)) for x in sorted(versions, key=lambda x: int(x.name)))
        raise ModelFileError(
            f"{str(path)!r} holds numbered versions of a model. Load one of them: {choices}."
        )
    return None


def find_checkpoint(path: Path) -> Path | None:
    """The prefix of a checkpoint, given that, one of its files or its folder. None for anything else."""
    if _is_folder(path):
        return _in_folder(path)
    if _is_file(path):
        if path.name == "checkpoint" and not _exists(f"{path}.index") and _is_state(path):
            return _latest(path.parent)
        prefix = _CHECKPOINT_SUFFIX.sub("", str(path))
        if prefix != str(path):
            return Path(prefix)
        return path if path.name == "checkpoint" and _exists(f"{path}.index") else None
    is_begun = _exists(f"{path}.index") or _exists(f"{path}.data-00000-of-00001")
    return path if is_begun else None


def _is_state(path: Path) -> bool:
    with ExitStack() as closer:
        return b"model_checkpoint_path" in open_inside(path.parent, path.name, closer).read(0, 256)


def _in_folder(folder: Path) -> Path | None:
    if _is_file(folder / "checkpoint"):
        return _latest(folder)
    if _exists(folder / "variables/variables.index"):
        return folder / "variables/variables"
    prefixes = [file.with_suffix("") for file in sorted(folder.glob("*.index"))]
    if len(prefixes) > 1:
        choices = ", ".join(repr(str(prefix)) for prefix in prefixes)
        raise ModelFileError(f"{str(folder)!r} holds several checkpoints. Name one of them: {choices}.")
    return prefixes[0] if prefixes else None


def _latest(folder: Path) -> Path:
    with ExitStack() as closer:
        file = open_inside(folder, "checkpoint", closer)
        recorded = parse_text("CheckpointState", file.read_text(), file.label).model_checkpoint_path
    # The path may be one on the machine that trained. Only its last part counts, whichever slashes it has.
    name = PureWindowsPath(recorded).name
    if name in ("", ".."):
        raise damaged(file.label, "it names no checkpoint")
    return folder / name
