"""The part of Python's marshal format that a simple function needs, read within bounds."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

_DEEPEST, _MOST_VALUES = 8, 4096  # a value that is referred to counts again each time
_REMEMBERED = 0x80
_SINGLETONS = {"N": None, "T": True, "F": False, ".": ...}
_TEXT_LENGTHS = {"z": "B", "Z": "B", "a": "<I", "A": "<I", "t": "<I", "u": "<I"}
_FREE = 0x80  # the kind of a local name, from Python 3.11 on


class Unreadable(Exception):
    """Says why, in words that follow the layer's name."""


class OtherVersion(Unreadable):
    """The bytes make no sense in the version of Python that was tried."""


@dataclass(frozen=True)
class Code:
    argument_count: int
    keyword_only_count: int
    flags: int
    instructions: bytes
    constants: tuple[Any, ...]
    names: tuple[str, ...]
    local_names: tuple[str, ...]
    free_names: tuple[str, ...]


def read_code(data: bytes, version: int) -> Code:
    """`version` is the minor one of Python 3."""
    reader = _Reader(data)
    if (kind := reader.number("B")) & ~_REMEMBERED != ord("c"):
        raise OtherVersion
    reader.remembered += [None] * bool(kind & _REMEMBERED)
    numbers = [reader.number("<i") for _ in range(6 if 8 <= version <= 10 else 5)]
    instructions, constants, names, local_names = (reader.typed(x) for x in (bytes, tuple, tuple, tuple))
    if version < 11:
        free_names, _ = reader.typed(tuple), reader.typed(tuple)
    else:
        kinds = reader.typed(bytes)
        free_names = tuple(name for name, kind in zip(local_names, kinds, strict=False) if kind & _FREE)
    for _ in range(2 if version < 11 else 3):  # the names of the file and the function
        reader.typed(str)
    reader.number("<i")
    for _ in range(1 if version < 11 else 2):  # the tables of lines and of exception handlers
        table = reader.typed(bytes)
    identifiers = (*names, *local_names, *free_names)
    if reader.position != len(data) or not all(isinstance(x, str) and x.isidentifier() for x in identifiers):
        raise OtherVersion
    if version >= 11 and table:
        raise Unreadable("its function handles exceptions")
    keyword_only = numbers[1 if version < 8 else 2]
    return Code(
        numbers[0], keyword_only, numbers[-1], instructions, constants, names, local_names, free_names
    )


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self.position, self._count = data, 0, 0
        self.remembered: list[tuple[Any, int] | None] = []  # each with the number of values in it

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > len(self._data):
            raise OtherVersion
        return self._data[self.position - count : self.position]

    def number(self, layout: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def typed(self, kind: type) -> Any:
        if type(value := self._value(0)) is not kind:
            raise OtherVersion
        return value

    def _value(self, depth: int) -> Any:
        flagged, slot, count_before = self.number("B"), len(self.remembered), self._count
        self._count += 1
        if depth > _DEEPEST or self._count > _MOST_VALUES:
            raise Unreadable("its function has too many constants")
        self.remembered += [None] * bool(flagged & _REMEMBERED)
        value = self._of_kind(chr(flagged & ~_REMEMBERED), depth)
        if flagged & _REMEMBERED:
            self.remembered[slot] = value, self._count - count_before
        return value

    def _of_kind(self, kind: str, depth: int) -> Any:
        match kind:
            case _ if kind in _SINGLETONS:
                return _SINGLETONS[kind]
            case "i" | "g":
                return self.number("<i" if kind == "i" else "<d")
            case "l" if abs(count := self.number("<i")) <= 5:  # in digits of 15 bits
                return sum(self.number("<H") << 15 * i for i in range(abs(count))) * (-1 if count < 0 else 1)
            case "s":
                return self.take(self.number("<I"))
            case _ if kind in _TEXT_LENGTHS:
                return self.take(self.number(_TEXT_LENGTHS[kind])).decode(errors="replace")
            case "(" | ")":
                return tuple(self._value(depth + 1) for _ in range(self.number("<I" if kind == "(" else "B")))
            case "r" if (slot := self.number("<I")) < len(self.remembered) and (
                known := self.remembered[slot]
            ):
                self._count += known[1]
                return known[0]
            case "c" if depth:
                raise Unreadable("its function holds another function, or a comprehension")
        raise OtherVersion
