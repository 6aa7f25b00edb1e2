"""Checks the heaps that hold an HDF5 file's string attributes, as the library is about to parse them.

It steps through a heap by the lengths of its objects, and one wrong length can make it loop for ever.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastinfer.formats.files import File, Window

_SIGNATURE = b"GCOL\x01"
_HEADER = struct.Struct("<H6xQ")  # an object's number and length. The heap's own header ends in a length too


class HeapCheckingStream(Window):
    def __init__(self, file: File) -> None:
        super().__init__(file.stream, 0, file.size)
        self._file = file
        self._is_checking = True

    @contextmanager
    def unchecked(self) -> Iterator[None]:
        """For reading a weight, which may begin with any bytes."""
        self._is_checking = False
        try:
            yield
        finally:
            self._is_checking = True

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer)
        if self._is_checking and memoryview(buffer)[: len(_SIGNATURE)] == _SIGNATURE:
            self._check_heap(start)
        return count

    def _check_heap(self, start: int) -> None:
        end, position = start + self._header(start)[1], start + _HEADER.size
        while position + _HEADER.size <= end:
            number, length = self._header(position)
            # Object 0 is the free space, whose length includes its header. Others are padded to 8 bytes.
            step = _HEADER.size + -(-length // 8) * 8 if number else length
            if not _HEADER.size <= step <= end - position:
                raise ValueError("a wrong length in the heap of strings")
            position += step

    def _header(self, position: int) -> tuple[int, int]:
        return _HEADER.unpack(self._file.read(position, _HEADER.size).ljust(_HEADER.size, b"\0"))
