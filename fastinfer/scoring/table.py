"""Consecutive rows of a table, whatever file they came from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array


@dataclass(frozen=True)
class Table:
    names: list[str]  # "1", "2", ... where the file has none. They may repeat
    columns: list[pa.Array]
    row_numbers: Array

    def error(self, column: int, row: int, problem: str) -> InputError:
        return InputError(f"row {self.row_numbers[row]}, column {self.names[column]!r}: {problem}")

    def slice(self, start: int, stop: int | None = None) -> Table:
        return Table(self.names, [x[start:stop] for x in self.columns], self.row_numbers[start:stop])


def regrouped(tables: Iterable[Table], rows: int) -> Iterator[Table]:
    """Tables of one schema, cut anew to exactly `rows`. The last may be shorter, and an only one empty."""
    waiting: list[Table] = []
    is_first = True
    for table in tables:
        waiting.append(table)
        if (count := sum(len(each.row_numbers) for each in waiting)) >= rows:
            whole = _joined(waiting)
            yield from (whole.slice(start, start + rows) for start in range(0, count - rows + 1, rows))
            waiting, is_first = [whole.slice(count - count % rows)], False
    if is_first or any(len(each.row_numbers) for each in waiting):
        yield _joined(waiting)


def _joined(tables: list[Table]) -> Table:
    columns = [pa.concat_arrays(parts) for parts in zip(*(table.columns for table in tables), strict=True)]
    return Table(tables[0].names, columns, np.concatenate([table.row_numbers for table in tables]))
