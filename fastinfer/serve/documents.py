"""Parses the JSON of requests. A large one is parsed in pieces, and only as far as it is needed.

Python's objects take up to 30 times the room of their text, and the parser holds the GIL while it makes them.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import orjson

from fastinfer.errors import InputError
from fastinfer.serve.nested import cuts_of

LARGE_BYTES = 1 << 20  # a request of more is read off the event loop

_PIECE_BYTES = 1 << 18
_MOST_LEVELS = 40  # of large values in each other, since each level is scanned anew. A tensor has up to 32
_SPACE = re.compile(rb"[ \t\r\n]*")
_KEY = re.compile(rb'[ \t\r\n]*("(?:[^"\\]++|\\.)*+")[ \t\r\n]*:')


class LongList:
    """A list whose items have been counted, but not parsed."""

    def __init__(self, text: bytes, cuts: list[int], length: int, level: int) -> None:
        self._text, self._cuts, self._length, self._level = text, cuts, length, level

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (item for piece in self.pieces() for item in piece)

    def pieces(self) -> Iterator[list[Any]]:
        """Parses and yields the items, some at a time. A large item comes alone."""
        for start, end in pairwise(self._cuts):
            if end - start > _PIECE_BYTES:
                yield [_large_value(self._text, start + 1, end, self._level + 1)]
            else:
                yield _piece(b"[%b]" % self._text[start + 1 : end])


def parse_object(text: bytes) -> dict[str, Any]:
    """Parses a request's JSON object. In a large text, each long list becomes a `LongList`."""
    parsed = _parse(text) if len(text) <= LARGE_BYTES else _large_value(text, 0, len(text), 0)
    if type(parsed) is not dict:
        raise InputError("the request must be a JSON object")
    return parsed


def _parse(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        problem = str(error)
    try:
        if b"NaN" in text or b"Infinity" in text:  # the protocol has them bare, which orjson refuses
            return json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise InputError(f"JSON Parse error: {problem}")


def _piece(text: bytes) -> Any:
    if not (items := _parse(text)):
        raise InputError("JSON Parse error: a comma lacks its item")
    return items


def _large_value(text: bytes, start: int, end: int, level: int) -> Any:
    start = _after_space(text, start)
    if text[start : start + 1] not in (b"[", b"{"):
        return _parse(text[start:end])
    if level > _MOST_LEVELS:
        raise InputError(f"JSON Parse error: large values are nested more than {_MOST_LEVELS} deep")
    cuts, length = cuts_of(text, start, end, _PIECE_BYTES)
    brackets = bytes((text[start], text[cuts[-1]]))
    if len(cuts) < 2 or brackets not in (b"[]", b"{}") or _after_space(text, cuts[-1] + 1) != end:
        raise InputError(f"JSON Parse error: the value at byte {start} does not end where it should")
    if cuts[-1] - start <= _PIECE_BYTES:
        return _parse(text[start : cuts[-1] + 1])
    if brackets == b"[]":
        return LongList(text, cuts, length, level)
    members = {}
    for first, last in pairwise(cuts):
        if last - first <= _PIECE_BYTES:
            members.update(_piece(b"{%b}" % text[first + 1 : last]))
        elif key := _KEY.match(text, first + 1, last):
            members[_parse(key[1])] = _large_value(text, key.end(), last, level + 1)
        else:
            raise InputError(f"JSON Parse error: expected a key at byte {first + 1}")
    return members


def _after_space(text: bytes, start: int) -> int:
    return _SPACE.match(text, start).end()  # type: ignore[union-attr]
