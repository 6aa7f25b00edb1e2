"""Whatever the caller hands over, as a seekable binary file."""

from __future__ import annotations

import io
import os
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from fastinfer.errors import InputError, ModelFileError
from fastinfer.formats import limits
from fastinfer.util.record import Record

FileSource = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


class _MissingFileError(ModelFileError, FileNotFoundError):
    """Lets callers catch a wrong path in either of the ways that they would expect."""


class File(Record):
    stream: IO[bytes]
    label: str  # how messages refer to it
    path: Path | None = None

    @property
    def size(self) -> int:
        self.stream.seek(0, io.SEEK_END)
        return self.stream.tell()

    def read(self, start: int, count: int) -> bytes:
        self.stream.seek(start)
        return self.stream.read(count)

    def read_text(self) -> bytes:
        size = self.size
        limits.enforce("MAX_TEXT_BYTES", size, f"The size of {self.label}")
        return self.read(0, size)


def open_file(source: FileSource, closer: ExitStack) -> File:
    """Opens `source`. A file that the caller opened is read from its start and left open."""
    if isinstance(source, bytes | bytearray | memoryview):
        return File(io.BytesIO(source), "the given data")
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source), closer)
    if not hasattr(source, "read") or not isinstance(source.read(0), bytes):
        raise InputError(f"Expected a path, bytes or a file opened with 'rb', not a {type(source).__name__}.")
    return File(_seekable(source), "the given file")


def rereadable(source: FileSource) -> FileSource:
    """`source` in a form that can be opened more than once."""
    return open_file(source, ExitStack()).stream if hasattr(source, "read") else source


def _open_path(path: Path, closer: ExitStack) -> File:
    label = repr(str(path))
    try:
        return File(_seekable(closer.enter_context(path.open("rb"))), label, path)
    except FileNotFoundError:
        raise _MissingFileError(f"There is no file {label}.") from None
    except (OSError, ValueError) as error:
        raise ModelFileError(f"Cannot open {label[:300]}: {getattr(error, 'strerror', error)}.") from None


def open_inside(folder: Path, name: str, closer: ExitStack) -> File:
    """Opens a file that a model names, provided that it is a regular file within the model's folder."""
    try:
        path = (folder / name).resolve()
        is_inside = path.is_relative_to(folder.resolve())
        is_regular = is_inside and path.is_file()
    except (OSError, RuntimeError, ValueError):  # a loop of links, or a name that no file can have
        is_inside, is_regular = True, False
    if not is_inside:
        raise ModelFileError(
            f"{name!r} leads out of the model's folder {str(folder)!r}, so it is not read. "
            "If it is a symbolic link that you trust, put a copy of the file in its place."
        )
    if not is_regular:
        raise ModelFileError(f"The file {name!r} is missing from {str(folder)!r}.")
    return _open_path(path, closer)


def _seekable(stream: IO[bytes]) -> IO[bytes]:
    if hasattr(stream, "seekable") and stream.seekable():
        if isinstance(stream, io.RawIOBase):  # its reads may fall short, which h5py and zipfile do not expect
            return Window(stream, 0, File(stream, "").size)
        return stream
    copy = io.BytesIO()
    while chunk := stream.read(1 << 20):
        copy.write(chunk)
        limits.enforce("MAX_WEIGHT_BYTES", copy.tell(), "The size of the stream so far")
    return copy


class Window(io.BufferedReader):
    """A stretch of another file, as a file of its own. The stretch must lie within that file."""

    def __init__(self, outer: IO[bytes], start: int, size: int) -> None:
        if isinstance(outer, Window):  # reading past it saves a copy
            start, outer = outer._start + start, outer._outer
        self._outer: IO[bytes] = outer
        self._start: int = start
        super().__init__(_Stretch(outer, start, size))


class _Stretch(io.RawIOBase):
    def __init__(self, outer: IO[bytes], start: int, size: int) -> None:
        self._outer, self._start, self._size = outer, start, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        # A short read is allowed, and spares a second copy of a large weight.
        count = max(min(len(buffer), self._size - self._position, 1 << 20), 0)
        self._outer.seek(self._start + self._position)
        data = self._outer.read(count)
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)
