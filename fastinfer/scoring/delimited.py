"""Reads CSV and its kin: finds where the table is in the first rows, and then streams it with pyarrow."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastinfer.errors import InputError
from fastinfer.scoring.numbers import is_missing, looks_numeric
from fastinfer.scoring.parts import Request
from fastinfer.scoring.table import Table, regrouped

_DELIMITERS = "\t;|,"  # a tie goes to the earlier, since commas may be decimal marks
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 21
_BLOCK_BYTES = 1 << 18  # pyarrow reads some dozens of blocks ahead

Row = tuple[int, list[str]]  # its number, as a spreadsheet shows it, and its cells


@dataclass(frozen=True)
class Layout:
    delimiter: str
    width: int  # of a row in the file
    used: range  # the columns that are not just margin
    names: list[str]
    first_row: int  # the number of the first that holds data
    row_bytes: int  # of the longest one seen


def layout_of(path: Path, request: Request) -> Layout:
    with path.open(encoding=request.encoding, newline="") as file:
        text = file.read(_SAMPLE_CHARACTERS) + "".join(file.readline() for _ in range(2))
    text = text.removeprefix("\ufeff")
    if "\0" in text:
        raise InputError("the input is binary, and in none of the formats that can be read")
    delimiter = request.delimiter or _delimiter(text, request)
    rows = _rows(text, delimiter, request)
    if not rows:
        raise InputError("the input has no rows")

    width, fullest = _usual_width(rows)[0], max(_filled(cells) for _, cells in rows)
    is_full = (len(cells) == width and 2 * _filled(cells) > fullest for _, cells in rows)
    start = next((i for i, full in enumerate(is_full) if full), 0)
    number, top = rows[start]
    body = [cells for _, cells in rows[start + 1 :] if len(cells) == width]
    has_header = _has_header(number, top, body, request)
    if not has_header:  # only a line of plain text is a title. Anything else is data, and judged as such
        number = next((n for n, x in rows[:start] if len(x) == width or any(map(looks_numeric, x))), number)

    filled = [i for i in range(width) if any(i < len(cells) and cells[i] for cells in (top, *body))]
    used = range(filled[0], filled[-1] + 1)
    names = [(has_header and top[i]) or str(i - used.start + 1) for i in used]
    row_bytes = 4 * max(sum(map(len, cells)) + len(cells) for _, cells in rows)
    return Layout(delimiter, width, used, names, number + has_header, row_bytes)


def _rows(text: str, delimiter: str, request: Request) -> list[Row]:
    """The first rows that are not blank."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    records = enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), 1)
    rows = ((n, [cell.strip() for cell in cells]) for n, cells in records if n > request.skip_rows)
    return list(itertools.islice(((n, cells) for n, cells in rows if any(cells)), _SAMPLE_ROWS))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """And how many rows have it. Titles and notes are narrower than the table, and may outnumber its rows."""
    counts = Counter(len(cells) for _, cells in rows if any(map(looks_numeric, cells)))
    counts = counts or Counter(len(cells) for _, cells in rows)
    width = max(counts, key=lambda width: (counts[width], width), default=1)
    return width, sum(len(cells) == width for _, cells in rows)


def _delimiter(text: str, request: Request) -> str:
    def regularity(delimiter: str) -> int:
        rows = _rows(text, delimiter, request) if delimiter in text else []
        width, count = _usual_width(rows)
        return count if width > 1 and 2 * count >= sum(any(map(looks_numeric, x)) for _, x in rows) else 0

    best = max(_DELIMITERS, key=regularity)
    if regularity(best):
        return best
    is_savetxt = re.fullmatch(r"(#.*\n)*([-+.\deEnaif]+( [-+.\deEnaif]+)+\r?\n?)+", text[:1000].strip())
    return " " if is_savetxt else ","


def _has_header(number: int, top: list[str], body: list[list[str]], request: Request) -> bool:
    """A header has text above the columns of numbers."""
    if request.header is not None:
        return request.header
    named = [*request.keep, *itertools.chain(*request.chosen_columns().values())]
    if any(name in top and not name.isdecimal() for name in (*named, *(x.name for x in request.ports))):
        return True
    columns = zip(top, *body, strict=False)
    above = [
        first for first, *rest in columns if sum(map(looks_numeric, rest)) * 2 > _filled(rest) or not body
    ]
    is_text = [not looks_numeric(cell) for cell in above if not is_missing(cell)]
    # pandas names columns 0, 1, 2, ... and leaves the cell above its index empty.
    is_counting = len(is_text) > 1 and [x for x in above if x] == [str(i) for i in range(len(is_text))]
    if is_counting and not top[0]:
        return True
    if is_text and all(is_text):
        if body or all(port.dtype != "string" for port in request.ports):
            return True
    elif above and not (is_counting and body) and (not any(is_text) or not body):
        return False
    shown = ", ".join(map(repr, top[:4])) + ", ..." * (len(top) > 4)
    if any(is_text) and not all(is_text):
        odd = [
            x for x in above if not is_missing(x) and looks_numeric(x) == (2 * sum(is_text) > len(is_text))
        ]
        shown += f", with {odd[0]!r} in column {top.index(odd[0]) + 1}"
    raise InputError(f"row {number} ({shown}) may be a header or data: pass --header or --no-header")


def read(path: Path, layout: Layout, request: Request) -> Iterator[Table]:
    return regrouped(_tables(path, layout, request), request.rows)


def _tables(path: Path, layout: Layout, request: Request) -> Iterator[Table]:
    left_out: list[int] = []  # the numbers of rows of another width that do no harm
    misfits: list[pyarrow.csv.InvalidRow] = []

    def on_other_width(row: pyarrow.csv.InvalidRow) -> str:
        if row.number < layout.first_row or not row.text.replace(layout.delimiter, "").strip(' \t"'):
            left_out.append(row.number)
            return "skip"
        misfits.append(row)
        return "error"

    fields = [str(i) for i in range(layout.width)]
    block, encoding = max(_BLOCK_BYTES, 4 * layout.row_bytes), str(request.encoding).replace("-8-sig", "-8")
    options = (
        pyarrow.csv.ReadOptions(use_threads=False, block_size=block, column_names=fields, encoding=encoding),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,  # so that they are counted
            invalid_row_handler=on_other_width,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(fields, pa.string())),
    )
    yield Table(layout.names, [pa.array([], pa.string())] * len(layout.names), np.arange(0))
    try:
        next_number = 1
        for batch in pyarrow.csv.open_csv(path, *options):
            candidates = np.arange(next_number, next_number + len(batch) + len(left_out))
            numbers = np.setdiff1d(candidates, left_out, assume_unique=True)[: len(batch)]
            next_number = numbers[-1] + 1 if len(batch) else next_number
            left_out[:] = [number for number in left_out if number >= next_number]
            yield _without_blanks(batch.columns, numbers, layout)
    except pa.ArrowInvalid as error:
        if "UTF8" in str(error):
            raise UnicodeError(str(error)) from None
        if not misfits:
            raise InputError(f"the input is no readable table: {error}") from None
        raise InputError(
            f"row {misfits[0].number} has {misfits[0].actual_columns} cells where the table has "
            f"{layout.width}, taking {layout.delimiter!r} as the delimiter: {misfits[0].text[:60]!r}"
        ) from None


def _without_blanks(columns: list[pa.Array], numbers: np.ndarray, layout: Layout) -> Table:
    is_data = numbers >= layout.first_row
    is_blank = is_data.copy()
    for column in columns:
        if is_blank.any():
            is_blank &= _is_blank(column)
    is_data &= ~is_blank
    for i, column in enumerate(columns):
        if i not in layout.used and (stray := np.flatnonzero(is_data & ~_is_blank(column))).size:
            raise InputError(f"row {numbers[stray[0]]} has {column[stray[0]].as_py()!r} outside the table")
    kept = [columns[i] if is_data.all() else columns[i].filter(is_data) for i in layout.used]
    return Table(layout.names, kept, numbers[is_data])


def _is_blank(column: pa.Array) -> np.ndarray:
    return np.asarray(pc.equal(pc.utf8_trim_whitespace(column), ""))
