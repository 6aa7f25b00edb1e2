"""Atomic writes: a file appears whole or not at all."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO


@contextmanager
def replacing(path: Path, holds_streams: bool = False) -> Iterator[IO[bytes]]:
    """Opens `path` for an atomic write. Pipes, devices and "-" are written at once, unless they are held."""
    if str(path) == "-" or (path.exists() and not path.is_file()):
        with nullcontext(sys.stdout.buffer) if str(path) == "-" else path.open("wb") as stream:
            with TemporaryFile() if holds_streams else nullcontext(stream) as held:
                yield held
                if holds_streams:
                    held.seek(0)
                    shutil.copyfileobj(held, stream)
        return
    target = path.resolve()  # a link goes on pointing to the new file
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.part")
    try:
        file = draft.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
