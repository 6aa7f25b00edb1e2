"""Finds the images that files, folders and patterns name."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fastinfer.errors import InputError

# HEIC cannot be read, but a phone's photos must not be passed over in silence.
_SUFFIX = re.compile(r"\.(avif|bmp|gif|hei[cf]|jfif|jpe?g|png|p[bgnp]m|tiff?|webp)", re.IGNORECASE)
_MAGIC = (b"\x89PNG", b"\xff\xd8\xff")


def are_images(inputs: Sequence[Path]) -> bool:
    first = inputs[0]
    if len(inputs) > 1 or first.is_dir() or _is_pattern(first) or _SUFFIX.fullmatch(first.suffix):
        return True
    if not first.is_file():  # a pipe can be read only once
        return False
    with first.open("rb") as file:
        return file.read(4).startswith(_MAGIC)


def find(inputs: Sequence[Path]) -> list[str]:
    """Each image once, in sorted order. A file that is named outright is taken whatever its suffix."""
    found: set[Path] = set()
    for path in inputs:
        if _is_pattern(path) or path.is_dir():
            matches = glob.glob(str(path), recursive=True) if _is_pattern(path) else [path]  # noqa: PTH207
            if not (images := [image for match in matches for image in _images_in(Path(match), frozenset())]):
                raise InputError(f"there is no image in {path}. A table must be named as one file")
            found.update(images)
        else:
            path.stat()
            found.add(path)
    return sorted(map(str, found))


def _is_pattern(path: Path) -> bool:
    return bool(set("*?[") & set(str(path))) and not path.exists()


def _images_in(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Passes over hidden files, such as the "._cat.png" of macOS, and links that lead back up."""
    if not path.is_dir():
        yield from [path] * bool(_SUFFIX.fullmatch(path.suffix))
    elif (real := path.resolve()) not in above:
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _images_in(child, above | {real})
