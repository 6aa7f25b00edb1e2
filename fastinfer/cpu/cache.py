"""Compiled models on disk. A cache that is missing, damaged or read-only costs time and nothing else."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

_MAX_BYTES = 256 << 20
_SUFFIX = ".fastinfer"
# The parts of this package that code generation imports. A test holds the list to that.
SOURCES = ("cpu", "graph", "kernels", "passes", "runtime", "schedule", "util")


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """The code for `description`, which must say all that `build` depends on but the compiler itself."""
    folder = _folder()
    if folder is None:
        return build()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    key = hashlib.sha256(_code_version() + repr((settings, description)).encode()).digest()
    path = folder / (key.hex() + _SUFFIX)
    code = _read(path, key)
    if code is None:
        code = build()
        with suppress(OSError):
            _write(path, _checksum(key, code) + code)
            _trim(folder)
    return code


def _folder() -> Path | None:
    """The cache's folder, unless it is switched off, cannot be made, or others could plant code in it."""
    chosen = os.environ.get("FASTINFER_CACHE_DIR")
    if chosen == "":
        return None
    try:
        folder = Path(chosen) if chosen else default_folder(sys.platform)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder, folder.stat()) else None
    except (OSError, RuntimeError):  # the latter if there is no home folder
        return None


def default_folder(platform: str) -> Path:
    """The system's own place for a user's caches. Importing platformdirs would add 8 ms to each start."""
    if platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local", "fastinfer", "Cache")
    usual = "Library/Caches" if platform == "darwin" else ".cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / usual, "fastinfer")


def _is_private(path: Path, status: os.stat_result) -> bool:
    if sys.platform == "win32":
        from fastinfer.runtime.windows import is_private

        # Windows keeps other users out of the profile, but may list its own services and sandboxes there.
        return "FASTINFER_CACHE_DIR" not in os.environ or is_private(path)
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


@cache
def _code_version() -> bytes:
    """A hash of the compiler: our own source, and the versions of the libraries that it runs on."""
    digest = hashlib.sha256(np.__version__.encode())
    for path in _version_files() + _source_files():
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123  # pathlib takes twice as long
            digest.update(file.read())
    return digest.digest()


def _source_files() -> list[str]:
    folders = (each for part in SOURCES for each in os.walk(Path(__file__).parents[1] / part))
    return sorted(
        f"{folder}/{name}" for folder, _, names in folders for name in names if name.endswith(".py")
    )


def _version_files() -> list[str]:
    """The files with Numba's and llvmlite's versions. Importing either, or its metadata, would be slow."""
    specs = map(find_spec, ("numba", "llvmlite"))
    return [str(path) for x in specs if x and x.origin for path in Path(x.origin).parent.glob("_version.py")]


def _checksum(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest()


def _read(path: Path, key: bytes) -> bytes | None:
    try:
        with path.open("rb") as file:
            checksum, code = file.read(len(key)), file.read()
            if checksum != _checksum(key, code) or not _is_private(path, os.fstat(file.fileno())):
                return None
    except OSError:
        return None
    with suppress(OSError):
        path.touch()  # marks it as recently used
    return code


def _write(path: Path, content: bytes) -> None:
    partial = path.with_name(f"partial-{os.getpid()}-{threading.get_ident()}{_SUFFIX}")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    entries = [(path.stat(), path) for path in folder.glob("*" + _SUFFIX)]
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept += status.st_size
        if kept > _MAX_BYTES:
            path.unlink()
