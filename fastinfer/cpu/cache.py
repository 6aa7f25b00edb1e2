"""Compiled models on disk. A cache that is missing, damaged or read-only costs time and nothing else."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

_MAX_BYTES = 256 << 20
_SUFFIX = ".fastinfer"


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """The code for `description`, which must say all that `build` depends on but this package's source."""
    folder = _folder()
    if folder is None:
        return build()
    key = hashlib.sha256(_code_version() + description.encode()).digest()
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
        folder = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastinfer"))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder.stat()) else None
    except (OSError, RuntimeError):  # the latter if there is no home folder
        return None


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


@cache
def _code_version() -> bytes:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for stage in ("cpu", "graph", "kernels"):
        for source in sorted((package / stage).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()


def _checksum(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest()


def _read(path: Path, key: bytes) -> bytes | None:
    try:
        with path.open("rb") as file:
            checksum, code = file.read(len(key)), file.read()
            if checksum != _checksum(key, code) or not _is_private(os.fstat(file.fileno())):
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
