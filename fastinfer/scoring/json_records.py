"""Reads JSON and JSON Lines. A row is an object, a list or a single value."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from fastinfer.errors import InputError
from fastinfer.scoring.parts import Request
from fastinfer.scoring.table import Table

_SPACE = re.compile(r"[\s\ufeff]*")
_READ_CHARACTERS = 1 << 20
_LONGEST_ROW = 1 << 28  # characters. A value that is still unfinished there is taken for a mistake


def read(path: Path, as_lines: bool, request: Request) -> Iterator[Table]:
    with path.open(encoding=request.encoding) as file:
        stream = _Stream(file)
        rows, names, first = _rows_of_lines(stream) if as_lines else _rows_of_document(stream), None, 1
        while part := list(itertools.islice(rows, request.rows)):
            table = _table(part, names, first)
            names, first = table.names, first + len(part)
            yield table
    if names is None:
        raise InputError("the input has no rows")


class _Stream:
    """Python's decoder, one value at a time. Streaming parsers refuse the NaN that Python writes."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._position, self._lines_before = file, "", 0, 0
        self._decode = json.JSONDecoder(object_pairs_hook=self._object).raw_decode

    def peek(self) -> str:
        """The next character but for white space, or "" at the end."""
        while True:
            self._position = _SPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, expected: str) -> str:
        if not (found := self.peek()) or found not in expected:
            raise self.error(f"expected one of {expected!r}", self._position)
        self._position += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (may_be_cut and len(self._text) < _LONGEST_ROW and self._read_more()):
                    raise self.error(error.msg, error.pos) from None
            except (RecursionError, ValueError) as error:
                raise self.error(str(error), self._position) from None
            else:
                if end < len(self._text) - 2 or not self._read_more():  # "1e-5" may have been cut to "1e-"
                    self._position = end
                    return value

    def values(self) -> Iterator[Any]:
        while self.peek():
            yield self.value()

    def elements(self) -> Iterator[Any]:
        self.take("[")
        if self.peek() == "]":
            self.take("]")
            return
        yield self.value()
        while self.take(",]") == ",":
            yield self.value()

    def error(self, problem: str, position: int | None = None) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, position or self._position) + 1
        return InputError(f"line {line} is not valid JSON: {problem}")

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f"the key {max(found, key=keys.count)!r} appears twice")
        return found

    def _read_more(self) -> bool:
        if more := self._file.read(max(_READ_CHARACTERS, len(self._text) - self._position)):
            self._lines_before += self._text.count("\n", 0, self._position)
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


def _rows_of_lines(stream: _Stream) -> Iterator[Any]:
    for value in stream.values():  # a list of objects is no row, but a JSON file under another name
        yield from value if isinstance(value, list) and value and isinstance(value[0], dict) else [value]


def _rows_of_document(stream: _Stream) -> Iterator[Any]:
    if stream.peek() == "[":
        yield from stream.elements()
    elif stream.peek():
        yield from _rows_of_object(stream.value())
    if stream.peek():
        raise stream.error("more follows the first value. For JSON Lines, pass --input-format jsonl")


def _rows_of_object(document: Any) -> list[Any]:
    """An object at the top is read whole."""
    match document:
        case {"instances": list(rows)}:  # a request to TensorFlow Serving
            return rows
        case {"columns": list(names), "data": list(rows)}:  # pandas, orient="split"
            if all(isinstance(row, list) and len(row) == len(names) for row in rows):
                return [dict(zip(map(str, names), row, strict=True)) for row in rows]
        case dict() if document:
            values = list(document.values())
            lists = [value for value in values if isinstance(value, list)]
            if len(lists) == 1 and lists[0] and all(isinstance(row, dict) for row in lists[0]):
                return lists[0]
            if len(lists) == len(values) and len(set(map(len, lists))) == 1:
                return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
            if all(isinstance(x, dict) and x.keys() == values[0].keys() for x in values):
                raise InputError(
                    "an object of objects may hold rows or columns: write a list of rows instead, "
                    "in pandas with orient='records'"
                )
    return [document]


def _table(rows: list[Any], names: list[str] | None, first: int) -> Table:
    """`names` are those of the earlier rows: their order holds for all."""
    numbers = np.arange(first, first + len(rows))
    if not all(isinstance(row, dict) for row in rows):
        rows = [row if isinstance(row, dict) else _numbered(row) for row in rows]
    names = names or list(dict.fromkeys(key for row in rows for key in row))
    known = set(names)
    for number, row in zip(numbers, rows, strict=True):
        if not row.keys() <= known:
            raise InputError(f"row {number} has {sorted(row.keys() - known)}, which the first rows lack")
    return Table(names, [_column([row.get(name) for row in rows], name, first) for name in names], numbers)


def _numbered(row: Any) -> dict[str, Any]:
    """A flat list is so many columns. A nested one is a single cell, which keeps its shape."""
    is_flat = isinstance(row, list) and not (row and isinstance(row[0], list))
    return {str(i): cell for i, cell in enumerate(row, 1)} if is_flat else {"1": row}


def _column(cells: list[Any], name: str, first: int) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):
        pass
    for number, cell in enumerate(cells, first):
        if isinstance(cell, list | dict):
            try:
                pa.array([cells[0], cell])
            except (pa.ArrowException, OverflowError):
                raise InputError(f"row {number}, column {name!r}: it mixes kinds of values") from None
    return pa.array([cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in cells])
