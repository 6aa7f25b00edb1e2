"""The sorted string table of a checkpoint's .index file, which has LevelDB's layout.

A footer points to the index block, whose values point to the data blocks. A block is its entries, the
offsets of those that spell their whole key, and the number of such offsets. A byte for the compression and a
checksum follow it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fastinfer.formats import limits
from fastinfer.formats.files import File
from fastinfer.formats.tensorflow.messages import damaged, refuse_stand_in

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_PLAIN, _SNAPPY = 0, 1


def checksum(*parts: Any) -> int:
    """The masked CRC-32C of `parts`, which are bytes or arrays of uint8."""
    import google_crc32c

    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, part)
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class Cursor:
    """Reads through bytes from their start, and never past their end."""

    def __init__(self, data: bytes, label: str) -> None:
        self._data, self._label = data, label
        self._position = 0

    @property
    def remaining(self) -> int:
        return len(self._data) - self._position

    def take(self, count: int) -> bytes:
        if count > self.remaining:
            raise damaged(self._label, "an entry runs past the end")
        self._position += count
        return self._data[self._position - count : self._position]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            [byte] = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise damaged(self._label, "a number has no end")


def read_table(file: File) -> dict[bytes, bytes]:
    return _Reader(file).entries()


class _Reader:
    def __init__(self, file: File) -> None:
        self._data, self._label = file.read_text(), file.label
        self._bytes = 0  # of blocks and keys, which compression and shared prefixes both let grow

    def entries(self) -> dict[bytes, bytes]:
        if len(self._data) < _FOOTER_BYTES or not self._data.endswith(MAGIC):
            refuse_stand_in(self._label, self._data[:256])
            raise damaged(self._label, "it does not end as a checkpoint's index does")
        footer = Cursor(self._data[-_FOOTER_BYTES:], self._label)
        self._block(footer)  # LevelDB's filters, of which TensorFlow writes none
        entries: dict[bytes, bytes] = {}
        count = 0
        for _, handle in self._entries(self._block(footer)):
            for key, value in self._entries(self._block(Cursor(handle, self._label))):
                entries[key] = value
                count += 1
                limits.enforce("MAX_NODES", count, f"The number of tensors in {self._label}")
        return entries

    def _count(self, size: int) -> None:
        self._bytes += size
        limits.enforce("MAX_TEXT_BYTES", self._bytes, f"The inflated size of {self._label}")

    def _block(self, handle: Cursor) -> bytes:
        start, size = handle.varint(), handle.varint()
        stored = self._data[start : start + size + 5]
        self._count(max(len(stored), _FOOTER_BYTES))
        if len(stored) != size + 5 or checksum(stored[:-4]) != int.from_bytes(stored[-4:], "little"):
            raise damaged(self._label, "a block does not match its checksum")
        if stored[size] not in (_PLAIN, _SNAPPY):
            raise damaged(self._label, "a block has an unknown compression")
        return stored[:size] if stored[size] == _PLAIN else self._inflated(stored[:size])

    def _inflated(self, block: bytes) -> bytes:
        import cramjam

        self._count(Cursor(block, self._label).varint())  # Snappy starts with the inflated size
        try:
            return bytes(cramjam.snappy.decompress_raw(block))
        except cramjam.DecompressionError as error:
            raise damaged(self._label, str(error)) from None

    def _entries(self, block: bytes) -> Iterator[tuple[bytes, bytes]]:
        end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
        if end < 0:
            raise damaged(self._label, "a block is too short")
        cursor, key = Cursor(block[:end], self._label), b""
        while cursor.remaining:
            shared, unshared, size = cursor.varint(), cursor.varint(), cursor.varint()
            key = key[:shared] + cursor.take(unshared)
            self._count(len(key))
            yield key, cursor.take(size)
