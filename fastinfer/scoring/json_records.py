"""Reads JSON and JSON Lines. A row is an object, a list or a single value."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.json

from fastinfer.errors import InputError
from fastinfer.scoring.parts import Request
from fastinfer.scoring.table import Table, is_list

_SPACE = re.compile(r"[\s\ufeff]*")
_READ_CHARACTERS = 1 << 20
_LONGEST_ROW = 1 << 28  # characters. A value that is still unfinished there is taken for a mistake
_EXACT = 2**53  # a float holds every integer below this


def read(path: Path, as_lines: bool, request: Request) -> Iterator[Table]:
    """Yields the rows as tables. In JSON Lines, pyarrow parses the parts that have the types seen before."""
    is_exact = any("int" in port.dtype for port in request.ports)
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float_or_text if is_exact else float)
    with path.open(buffering=_READ_CHARACTERS, encoding=request.encoding) as file:
        is_by_line = as_lines and _is_row(file.readline(), decoder)
        is_utf8 = file.encoding == "utf-8" and file.newlines in ("\n", "\r\n")  # as pyarrow reads it
        file.seek(0)
        lines: Any = file.buffer if is_utf8 else map(str.encode, file)
        lines = itertools.filterfalse(bytes.isspace, lines)
        items = lines if is_by_line else _rows(_Stream(file, decoder), as_lines, request)
        array, names, first = None, None, 1
        while part := list(itertools.islice(items, request.rows)):
            numbers, orders = np.arange(first, first + len(part)), []
            if not (is_by_line and array and (array := _parsed_as(array.type, part))):
                rows = (
                    [_decoded(n, x.decode(), decoder) for n, x in enumerate(part, first)]
                    if is_by_line
                    else part
                )
                orders = list(dict.fromkeys(tuple(row) for row in rows if isinstance(row, dict)))
                fullest = max(orders or [()], key=len)
                names = names or list(dict.fromkeys(itertools.chain(fullest, *orders)))
                array = _array(rows, names, first, request)
            yield Table(*_columns(array, first), numbers, orders)
            first += len(part)
    if first == 1:
        raise InputError("the input has no rows")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return found


def _float_or_text(text: str) -> float | str:
    return number if abs(number := float(text)) < _EXACT else text


def _is_row(line: str, decoder: json.JSONDecoder) -> bool:
    with suppress(InputError):
        return not _is_table(_decoded(1, line, decoder))
    return False


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _decoded(number: int, line: str, decoder: json.JSONDecoder) -> Any:
    try:
        return decoder.decode(line.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"row {number} is not valid JSON: {getattr(error, 'msg', error)}") from None


def _parsed_as(kind: pa.DataType, lines: list[bytes]) -> pa.Array | None:
    """Parses lines with pyarrow. Gives None if they are not of `kind`, or Python might disagree."""
    text = b'{"row":%b}' % b'}\n{"row":'.join(lines)  # pyarrow reads only objects
    with suppress(pa.ArrowException):
        rows = pyarrow.json.read_json(
            pa.py_buffer(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(text) + 1, _LONGEST_ROW)),
            pyarrow.json.ParseOptions(pa.schema({"row": kind}), True, unexpected_field_behavior="error"),
        )["row"].combine_chunks()
        rows.validate(full=True)  # pyarrow miscounts lists that hold only nulls
        return rows if len(rows) == len(lines) and not _may_be_rounded(rows) else None
    return None


def _may_be_rounded(values: pa.Array) -> bool:
    if pa.types.is_struct(values.type) or is_list(values):
        return any(map(_may_be_rounded, [values.flatten()] if is_list(values) else values.flatten()))
    return bool(pa.types.is_floating(values.type) and (abs(np.asarray(values)) >= _EXACT).any())


class _Stream:
    """An incremental reader on Python's decoder. Streaming parsers refuse the NaN that Python writes."""

    def __init__(self, file: TextIO, decoder: json.JSONDecoder) -> None:
        self._file, self._text, self._position, self._lines_before = file, "", 0, 0
        self._decode = decoder.raw_decode

    def peek(self) -> str:
        """Returns the next character that is not white space, or "" at the end."""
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

    def _read_more(self) -> bool:
        if more := self._file.read(max(_READ_CHARACTERS, len(self._text) - self._position)):
            self._lines_before += self._text.count("\n", 0, self._position)
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


def _rows(stream: _Stream, as_lines: bool, request: Request) -> Iterator[Any]:
    while as_lines and stream.peek():  # a list of objects is no row, but a JSON file under another name
        yield from value if _is_table(value := stream.value()) else [value]
    if stream.peek() == "[":
        yield from stream.elements()
    elif stream.peek():
        yield from _rows_of_object(stream.value(), request)
    if stream.peek():
        raise stream.error("more follows the first value. For JSON Lines, pass --input-format jsonl")


def _rows_of_object(document: Any, request: Request) -> list[Any]:
    """The rows in a top-level object, which has been read whole."""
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
                is_open = all(None in port.shape[1:] for port in request.ports)
                if is_open and lists[0] and not isinstance(lists[0][0], list):
                    raise InputError(
                        "the object may be one row, or hold columns: write a list of rows instead"
                    )
                return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
            if all(isinstance(x, dict) and x.keys() == values[0].keys() for x in values):
                raise InputError(
                    "an object of objects may hold rows or columns: write a list of rows instead, "
                    "in pandas with orient='records'"
                )
    return [document]


def _array(rows: list[Any], names: list[str], first: int, request: Request) -> pa.Array:
    """Converts rows to an Arrow array. `names` are the keys of objects, in the order that holds for all."""
    known = set(names)
    for number, row in enumerate(rows, first):
        if row is not None and bool(names) != isinstance(row, dict):
            raise InputError(
                f"row {number} is not of the same kind as the others: they mix objects and values"
            )
        if row and names and not row.keys() <= known:
            raise InputError(f"row {number} has {sorted(row.keys() - known)}, which the first rows lack")

    def column(cells: list[Any], name: str) -> pa.Array:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(cells)
        with suppress(pa.ArrowException, RecursionError):
            return pa.array(_as_text(cells, request.decimal or "."))
        raise InputError(f"rows {first} to {first + len(rows) - 1}: {name} mixes kinds of values")

    if not names:
        return column(rows, "the list")
    columns = [column([(row or {}).get(name) for row in rows], f"column {name!r}") for name in names]
    return pa.StructArray.from_arrays(columns, names)


def _as_text(value: Any, mark: str) -> Any:
    """Turns the numbers in `value` into text, for a column that no one numeric type holds."""
    if isinstance(value, list):
        return [_as_text(item, mark) for item in value]
    return json.dumps(value).replace(".", mark) if isinstance(value, int | float) else value


def _columns(rows: pa.Array, first: int) -> tuple[list[str], Any]:
    """Splits rows into columns. A flat list is so many columns, and a nested one is a single cell."""
    if pa.types.is_struct(rows.type):
        return [field.name for field in rows.type], rows.flatten()
    if not is_list(rows) or is_list(rows.values):
        return ["1"], [rows]
    lengths = np.asarray(rows.value_lengths().fill_null(0))
    if (other := np.flatnonzero(lengths != lengths[0])).size:
        raise InputError(
            f"row {first + other[0]} has {lengths[other[0]]} values, and row {first} has {lengths[0]}"
        )
    return _numbered(int(lengths[0])), rows.flatten()


@lru_cache(1)
def _numbered(count: int) -> list[str]:
    return [str(i + 1) for i in range(count)]
