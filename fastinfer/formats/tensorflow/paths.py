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
    return None


def refuse_folder_of_models(path: Path) -> None:
    """Lists the SavedModels directly inside, such as numbered versions, if there are any."""
    found = [file.parent for file in path.glob("*/saved_model.pb")]
    if found:
        choices = ", ".join(repr(str(x)) for x in sorted(found, key=lambda x: (len(x.name), x.name)))
        what = "numbered versions of a model" if all(x.name.isdecimal() for x in found) else "SavedModels"
        raise ModelFileError(f"{str(path)!r} holds {what}. Load one of them: {choices}.")


def find_checkpoint(path: Path) -> str | None:
    """A checkpoint's prefix, given that, one of its files or its folder. It may end in a slash."""
    index = _find_index(path)
    return None if index is None else str(index).removesuffix(".index")


def _find_index(path: Path) -> Path | None:
    if _is_folder(path):
        return _in_folder(path)
    if not _is_file(path):
        is_begun = _exists(f"{path}.index") or _exists(f"{path}.data-00000-of-00001")
        return Path(f"{path}.index") if is_begun else None
    if path.name == "checkpoint" and _exists(f"{path}.index"):  # it is the prefix too
        return Path(f"{path}.index")
    if path.name == "checkpoint" and _is_state(path):
        return _latest(path.parent)
    name, count = _CHECKPOINT_SUFFIX.subn(".index", path.name)
    return path.parent / name if count else None


def _is_state(path: Path) -> bool:
    with ExitStack() as closer:
        return b"model_checkpoint_path" in open_inside(path.parent, path.name, closer).read(0, 256)


def _in_folder(folder: Path) -> Path | None:
    if _is_file(folder / "checkpoint"):
        return _latest(folder)
    if _exists(folder / "variables/variables.index"):
        return folder / "variables/variables.index"
    found = sorted(folder.glob("*.index"))
    if len(found) > 1:
        choices = ", ".join(repr(str(index)) for index in found)
        raise ModelFileError(f"{str(folder)!r} holds several checkpoints. Name one of them: {choices}.")
    return found[0] if found else None


def _latest(folder: Path) -> Path:
    with ExitStack() as closer:
        file = open_inside(folder, "checkpoint", closer)
        recorded = parse_text("CheckpointState", file.read_text(), file.label).model_checkpoint_path
    if not recorded:
        raise damaged(file.label, "it names no checkpoint")
    # The path may be one on the machine that trained. Only its last part counts, whichever slashes it has.
    # That is empty, or else ".", after `save_weights("folder/")`.
    return folder / PureWindowsPath(".index" if recorded == "." else f"{recorded}.index").name
