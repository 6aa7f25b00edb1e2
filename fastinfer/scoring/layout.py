"""Finds the table in the first rows of a CSV file, or of its kin."""

from __future__ import annotations

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fastinfer.errors import InputError
from fastinfer.scoring.header import JUDGED_COLUMNS, has_header
from fastinfer.scoring.numbers import is_missing, looks_numeric
from fastinfer.scoring.parts import Request
from fastinfer.scoring.records import records

_DELIMITERS = "\t;|,"  # a tie goes to the earlier, since commas may be decimal marks
_FEWEST_LINES, _MOST_LINES, _SAMPLE_CHARACTERS = 8, 200, 1 << 17  # of the sample


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]  # of all columns
    used: range  # those that are not just margin
    first_row: int  # the number of the first that holds data


def lines_of(path: Path, delimiter: str | None, request: Request) -> Iterator[str]:
    """Yields a file's lines. Undecodable bytes are kept: they matter only in text that is fed or copied."""
    with path.open(encoding=request.encoding, errors="surrogateescape", newline="") as file:
        lines = itertools.chain([file.readline().removeprefix("\ufeff")], file)
        is_aligned = delimiter == " " and not request.delimiter
        yield from map(_squeezed, lines) if is_aligned else lines


def layout_of(path: Path, request: Request) -> Layout:
    sample = _sample(itertools.islice(lines_of(path, None, request), request.skip_rows, None))
    if any("\0" in line for line in sample):
        raise InputError("the input is binary, and in none of the formats that can be read")
    delimiter = request.delimiter or _delimiter([line for line in sample if line.strip()], request)
    found = records(lines_of(path, delimiter, request), delimiter, 1, request.is_multiline)
    found = itertools.islice(found, request.skip_rows, request.skip_rows + len(sample))
    rows = [(number, [cell.strip() for cell in cells] or [""]) for number, cells in found]
    if not (fullest := max((sum(map(bool, cells)) for _, cells in rows), default=0)):
        raise InputError("the input has no rows")

    width = _usual_width([cells for _, cells in rows if any(cells)])
    fitting = [(number, cells) for number, cells in rows if len(cells) == width and any(cells)]
    start = next((i for i, (_, cells) in enumerate(fitting) if 2 * sum(map(bool, cells)) > fullest), 0)
    (number, top), body = fitting[start], [cells for _, cells in fitting[start + 1 :]]
    is_named = has_header(number, top, body, request) if request.header is None else request.header
    has_numbers = any(_has_numbers(cells) for _, cells in fitting)
    rivals = [n for n, cells in rows if n < number and any(cells) and len(cells) in (width - 1, width)]
    if request.header and rivals and _has_numbers(top) == has_numbers:
        raise InputError(
            f"row {rivals[-1]} or row {number} may be the header: pass --skip-rows, or name every column"
        )
    if not is_named:  # only plain text above numbers is a title. Anything else is data, and judged as such
        number = next(
            n for n, x in rows if len(x) == width or _has_numbers(x) or (any(x) and not has_numbers)
        )

    filled = [i for i in range(width) if top[i] or any(cells[i] for cells in body)]
    used = range(width) if request.columns else range(filled[0], filled[-1] + 1)
    return Layout(
        delimiter, [(is_named and top[i]) or str(i + 1) for i in range(width)], used, number + is_named
    )


def _sample(lines: Iterable[str]) -> list[str]:
    sample, characters, count = [], 0, 0
    for line in lines:
        sample.append(line)
        characters, count = characters + len(line), count + (not line.isspace())
        if count >= (_FEWEST_LINES if characters > _SAMPLE_CHARACTERS else _MOST_LINES):
            break
    return sample


def _has_numbers(cells: list[str]) -> bool:
    return any(map(looks_numeric, cells[:JUDGED_COLUMNS]))


def _usual_width(rows: list[list[str]]) -> int:
    """The commonest width among rows with numbers, since titles and notes may outnumber those rows."""
    counts = Counter(map(len, filter(_has_numbers, rows))) or Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _delimiter(lines: list[str], request: Request) -> str:
    def regularity(delimiter: str) -> int:
        with suppress(csv.Error):
            rows = list(csv.reader(lines if delimiter != " " else map(_squeezed, lines), delimiter=delimiter))
            width = _usual_width(rows) if any(len(cells) > 1 for cells in rows) else 1
            count = sum(len(cells) == width for cells in rows)
            return count if width > 1 and 2 * count >= sum(map(_has_numbers, rows)) else 0
        return 0

    if _is_one_column(lines, request):
        return ";" if any("," in line for line in lines) else ","  # any that parts nothing
    scores = {delimiter: regularity(delimiter) for delimiter in _DELIMITERS}
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    return " " if any(x.dtype != "string" for x in request.ports) and regularity(" ") else ","


def _is_one_column(lines: list[str], request: Request) -> bool:
    """Whether the model takes one number, and "1,5" or "1 500" is that number."""
    port, *others = request.ports
    if others or port.dtype == "string" or set(port.shape[1:]) - {1}:
        return False
    body = list(itertools.dropwhile(lambda line: not looks_numeric(line), lines))
    if request.keep or not body or not all(looks_numeric(line) or is_missing(line) for line in body):
        return False
    header = lines[-len(body) - 1] if len(body) < len(lines) else None
    if not (split := next((line.strip() for line in body if "," in line), None)):
        return not request.columns
    if request.decimal or header:
        return request.decimal != "." and "," not in (header or "")
    if not request.columns:
        raise InputError(
            f"{split!r} may have a decimal comma, or be two cells: pass --decimal , or --columns"
        )
    return False


def _squeezed(line: str) -> str:
    return " ".join(line.split()) + "\n"
