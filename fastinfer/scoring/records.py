"""The records of CSV text, as Python's reader parts them. A stray quote may not join several into one."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator

from fastinfer.errors import InputError
from fastinfer.scoring.numbers import is_missing, looks_numeric

Record = tuple[int, list[str]]  # its number, as a spreadsheet shows it, and its cells

_LONGEST_CELL = 1 << 26  # characters
_MOST_LONE_LINES = 20  # of a cell in a file of one column, where any line could be a record


def records(lines: Iterable[str], delimiter: str, first: int, is_multiline: bool) -> Iterator[Record]:
    """Yields numbered records, and reads no further in `lines` than the last one that it has given."""
    taken: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line
        taken.append("")  # only a record with an open quote asks for more

    csv.field_size_limit(max(_LONGEST_CELL, csv.field_size_limit()))
    number = first
    try:
        for cells in csv.reader(noted(), delimiter=delimiter):
            if len(taken) > 1:
                next(csv.reader(taken, delimiter=delimiter, strict=True))
                if not is_multiline and _are_records(taken, cells, delimiter):
                    raise InputError(
                        f"row {number} opens a quote that takes in {len(taken)} lines, which look like rows. "
                        "Remove the quote, or pass --multiline if they are one cell"
                    )
            yield number, cells
            number += 1
            taken.clear()
    except csv.Error:
        raise InputError(f"row {number} opens a quote that is not closed: {taken[0][:60]!r}") from None


def _are_records(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Whether most lines, without their odd quote, have the record's width and no text under its numbers."""
    if len(cells) == 1:
        return len(lines) > _MOST_LONE_LINES
    mended = ("".join(x.rsplit('"', x.count('"') % 2)) for x in lines if x.strip())
    numeric = [i for i, cell in enumerate(cells) if looks_numeric(cell)]
    are_alike = [
        len(row) == len(cells) and all(looks_numeric(row[i]) or is_missing(row[i]) for i in numeric)
        for row in csv.reader(mended, delimiter=delimiter)
    ]
    return sum(are_alike) > 0.8 * len(are_alike)
