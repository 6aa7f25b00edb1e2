"""The members of a .keras model, zipped or as a folder. Nothing is ever extracted to disk."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

from fastinfer.errors import ModelFileError
from fastinfer.formats import limits
from fastinfer.formats.diagnosis import DOWNLOAD_AGAIN
from fastinfer.formats.files import File, Window, open_inside

# A member up to this size is copied to memory, where HDF5's many small reads are quicker.
_IN_PLACE_BYTES = 16 << 20


class Archive(Protocol):
    label: str

    @property
    def names(self) -> Collection[str]: ...

    def open(self, name: str) -> File: ...

    def read_text(self, name: str) -> bytes: ...


class FolderArchive:
    def __init__(self, folder: Path, closer: ExitStack) -> None:
        self.label = repr(str(folder))
        self._folder, self._closer = folder, closer
        try:
            paths = [*folder.iterdir(), *folder.glob("assets/**/vocabulary.txt")]
        except OSError as error:
            raise ModelFileError(f"Cannot list {self.label}: {error.strerror}.") from None
        self.names = {path.relative_to(folder).as_posix() for path in paths}

    def open(self, name: str) -> File:
        return open_inside(self._folder, name, self._closer)

    def read_text(self, name: str) -> bytes:
        return self.open(name).read_text()


class ZipArchive:
    def __init__(self, file: File, closer: ExitStack) -> None:
        self.label = file.label
        self._file = file
        with self._reading():
            self._zip = closer.enter_context(zipfile.ZipFile(file.stream))
        self._members = {member.filename.replace("\\", "/"): member for member in self._zip.infolist()}
        if len(self._members) != len(self._zip.infolist()):
            # Tools disagree on which of the two counts, so a scanner could pass what is never loaded.
            raise ModelFileError(f"Cannot load {self.label}: two members of the archive have the same name.")
        self.names = self._members.keys()

    def open(self, name: str) -> File:
        member, label = self._members[name], f"{name} in {self.label}"
        if member.compress_type != zipfile.ZIP_STORED:
            limits.enforce("MAX_INFLATED_BYTES", member.file_size, f"The inflated size of {label}")
        elif member.file_size > _IN_PLACE_BYTES:
            return File(self._in_place(member), label)
        return File(self._in_memory(member), label)

    def read_text(self, name: str) -> bytes:
        member = self._members[name]
        limits.enforce("MAX_TEXT_BYTES", member.file_size, f"The size of {name} in {self.label}")
        return self._in_memory(member).getvalue()

    def _in_memory(self, member: zipfile.ZipInfo) -> io.BytesIO:
        # Read piece by piece, these two methods stop at the declared size. The others inflate all at once.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ModelFileError(
                f"Cannot load {self.label}: {member.filename} is compressed by a method other than deflate. "
                "Unpack the archive and load the folder."
            )
        copy = io.BytesIO()
        with self._reading(), self._zip.open(member) as stream:
            while piece := stream.read(1 << 20):
                copy.write(piece)
        return copy

    def _in_place(self, member: zipfile.ZipInfo) -> Window:
        with self._reading():
            with self._zip.open(member) as stream:  # zipfile verifies the checksum once all is read
                while stream.read(1 << 20):
                    pass
            name_size, extra_size = struct.unpack("<26xHH", self._file.read(member.header_offset, 30))
            start = member.header_offset + 30 + name_size + extra_size
            if member.file_size != member.compress_size:
                raise EOFError(f"{member.filename} has two sizes")
        return Window(self._file.stream, start, member.file_size)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (
            zipfile.BadZipFile,
            zlib.error,
            struct.error,
            EOFError,
            OSError,
            OverflowError,
            RuntimeError,
            ValueError,
        ) as error:
            raise ModelFileError(
                f"Cannot load {self.label}: the zip archive is cut off or damaged ({error}). {DOWNLOAD_AGAIN}"
            ) from None
