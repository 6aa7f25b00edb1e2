"""The part of Python's marshal format that a simple function needs, read within bounds."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from fastinfer.formats.bytecode.windows import Restoring

_DEEPEST, _MOST_VALUES = 12, 4096  # a value that is referred to counts again each time
_REMEMBERED = 0x80
_SINGLETONS = {"N": None, "T": True, "F": False, ".": ...}
_TEXT_LENGTHS = {"z": "B", "Z": "B", "a": "<I", "A": "<I", "t": "<I", "u": "<I"}
_FREE = 0x80  # the kind of a local name, from Python 3.11 on


class Unreadable(Exception):
    """Says why, in words that follow the layer's name."""


class OtherVersion(Unreadable):
    """The bytes make no sense in the version of Python that was tried."""


@dataclass(frozen=True)
class Slice:
    """A constant slice, from Python 3.14 on. Python's own could not be in a set before 3.12."""

    bounds: tuple[Any, ...]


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
    file_name: str
    name: str
    handles_exceptions: bool


def read_code(data: bytes, version: int, restore: Restoring) -> Code:
    """`version` is the minor one of Python 3."""
    reader = _Reader(data, version, restore)
    code: Code = reader.typed(Code, 0)
    if reader.position != len(data):
        raise OtherVersion
    return code


class _Reader:
    def __init__(self, data: bytes, version: int, restore: Restoring) -> None:
        self._data, self._version, self._restore = data, version, restore
        self.position, self._count = 0, 0
        self.remembered: list[tuple[Any, int] | None] = []  # each with the number of values in it

    def _code(self, depth: int) -> Code:
        version = self._version
        others = 5 if 8 <= version <= 10 else 4
        numbers = (self.number("<i"), *struct.unpack(f"<{others}i", self.take(4 * others)))
        instructions, constants, names, local_names = (
            self.typed(x, depth) for x in (bytes, tuple, tuple, tuple)
        )
        if version < 11:
            free_names, _ = self.typed(tuple, depth), self.typed(tuple, depth)
        else:
            kinds = self.typed(bytes, depth)
            free_names = tuple(name for name, kind in zip(local_names, kinds, strict=False) if kind & _FREE)
        file_name, name, *_ = [self.typed(str, depth) for _ in range(2 if version < 11 else 3)]
        self.take(4)  # the first line's number
        _lines, *handlers = [self.typed(bytes, depth) for _ in range(1 if version < 11 else 2)]
        identifiers = (*names, *local_names, *free_names)
        if depth == 1 and not all(isinstance(x, str) and _is_name(x) for x in identifiers):
            raise OtherVersion
        return Code(
            argument_count=numbers[0],
            keyword_only_count=numbers[1 if version < 8 else 2],
            flags=numbers[-1],
            instructions=instructions,
            constants=constants,
            names=names,
            local_names=local_names,
            free_names=free_names,
            file_name=file_name,
            name=name,
            handles_exceptions=any(handlers),
        )

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > len(self._data):
            raise OtherVersion
        return self._data[self.position - count : self.position]

    def number(self, layout: str) -> Any:
        return struct.unpack(layout, self._restore(self.take(struct.calcsize(layout))))[0]

    def typed(self, kind: type, depth: int) -> Any:
        if type(value := self._value(depth)) is not kind:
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
            case "(" | ")" | ">":
                count = self.number("B" if kind == ")" else "<I")
                items = tuple(self._value(depth + 1) for _ in range(count))
                return frozenset(items) if kind == ">" else items
            case ":" if self._version >= 14:
                return Slice(tuple(self._value(depth + 1) for _ in range(3)))
            case "y":
                return complex(self.number("<d"), self.number("<d"))
            case "r" if (slot := self.number("<I")) < len(self.remembered) and (
                known := self.remembered[slot]
            ):
                self._count += known[1]
                return known[0]
            case "c":
                return self._code(depth + 1)
        raise OtherVersion


def _is_name(text: str) -> bool:
    """Imports have dots in their names, and a relative one may have no name at all."""
    return not text or all(part.isidentifier() for part in text.split("."))
