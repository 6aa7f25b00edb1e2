"""Reads CSV and its kin. pyarrow splits lines that are plain records, and Python's reader takes the rest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastinfer.errors import InputError
from fastinfer.scoring.layout import Layout, lines_of
from fastinfer.scoring.parts import Request
from fastinfer.scoring.records import Record, records
from fastinfer.scoring.table import Table


def read(path: Path, layout: Layout, request: Request) -> Iterator[Table]:
    """Yields a file's records as tables of text. Bytes that could not be decoded stay as they are."""
    lines, number, width = lines_of(path, layout.delimiter, request), layout.first_row, len(layout.names)
    for _ in itertools.islice(records(lines, layout.delimiter, 1, request.is_multiline), number - 1):
        pass
    if request.missing is None:
        lines = _without_padding(lines, layout.delimiter)
    while (block := list(itertools.islice(lines, request.rows))) or number == layout.first_row:
        if (cells := _split(block, layout)) is not None:
            numbers = np.arange(number, number + len(block))
        else:
            found = records(itertools.chain(block, lines), layout.delimiter, number, request.is_multiline)
            if (
                not (rows := list(itertools.islice(_of_width(found, layout), request.rows)))
                and number > layout.first_row
            ):
                return
            numbers = np.array([number for number, _ in rows], int)
            texts = [cell.encode(errors="surrogateescape") for _, row in rows for cell in row]
            cells = pa.array(texts, pa.binary()).view(pa.string())
        table = Table(layout.names, cells, numbers)
        yield table if len(layout.used) == width else _without_margins(table, layout.used)
        number = numbers[-1] + 1 if len(numbers) else number + 1


def _without_padding(lines: Iterator[str], delimiter: str) -> Iterator[str]:
    """Drops the empty rows at the end, which spreadsheets leave there. No result depends on their place."""
    blank, waiting = f"{delimiter} \t\r\n", []
    for line in lines:
        waiting.append(line)
        if line.lstrip(blank):
            yield from waiting
            waiting.clear()


def _split(lines: list[str], layout: Layout) -> pa.Array | None:
    """Splits lines into cells. Gives None unless each is one full record, with quotes around whole cells."""
    text = "".join(lines).encode(errors="surrogateescape")
    rows = pc.split_pattern(pa.array(text.splitlines(), pa.binary()), layout.delimiter)
    if len(rows) != len(lines) or (np.asarray(rows.value_lengths()) != len(layout.names)).any():
        return None
    cells = rows.flatten().view(pa.string())
    if b'"' not in text:
        return cells
    is_wrapped = np.asarray(pc.and_(pc.starts_with(cells, '"'), pc.ends_with(cells, '"')))
    wrapped = np.count_nonzero(is_wrapped & (np.asarray(pc.binary_length(cells)) > 1))
    return pc.ascii_trim(cells, '"') if 2 * wrapped == text.count(b'"') else None


def _of_width(found: Iterator[Record], layout: Layout) -> Iterator[Record]:
    """Fits records to the table's width. An empty line counts only in a table of one column."""
    width = len(layout.names)
    for number, cells in found:
        if len(cells) == width:
            yield number, cells
        elif text := "".join(cells).strip():
            cause = ". It has a quote that runs over several lines" if "\n" in text or "\r" in text else ""
            raise InputError(
                f"row {number} has {len(cells)} cells where the table has {width}, taking "
                f"{layout.delimiter!r} as the delimiter: {layout.delimiter.join(cells)[:60]!r}{cause}"
            )
        elif len(cells) > 1 or width == 1:
            yield number, [""] * width


def _without_margins(table: Table, used: range) -> Table:
    ((margins, outside),) = table.groups(np.r_[: used.start, used.stop : len(table.names)])
    if (stray := np.flatnonzero(pc.binary_length(pc.ascii_trim_whitespace(outside)))).size:
        row, column = divmod(stray[0], len(margins))
        raise table.error(margins[column], row, "the first rows leave this column empty. Pass --columns")
    cells = table.groups(np.arange(used.start, used.stop))[0][1]
    return Table(table.names[used.start : used.stop], cells, table.row_numbers)
