"""Consecutive rows of a table, whatever file they came from."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array


@dataclass(frozen=True)
class Table:
    names: list[str]  # "1", "2", ... where the file has none. They may repeat
    # An array for each column, or one for all, row after row. Then a column costs nothing but its cells.
    cells: list[pa.Array] | pa.Array
    row_numbers: Array
    key_orders: Collection[tuple[str, ...]] = ()  # that the objects of a JSON file have

    def column(self, position: int) -> pa.Array:
        return self.groups(np.array([position]))[0][1]

    def groups(self, positions: Array) -> list[tuple[Array, pa.Array]]:
        """The cells of these columns in as few arrays as can be, each with the positions that it holds."""
        if isinstance(self.cells, list):
            return [(position, self.cells[position[0]]) for position in positions[:, None]]
        if np.array_equal(positions, np.arange(len(self.names))):
            return [(positions, self.cells)]
        starts = np.arange(len(self.row_numbers))[:, None] * len(self.names)
        return [(positions, self.cells.take((starts + positions).ravel()))]

    def error(self, column: int, row: int, problem: str) -> InputError:
        return InputError(f"row {self.row_numbers[row]}, column {self.names[column]!r}: {problem}")


def is_list(column: pa.Array) -> bool:
    return hasattr(getattr(column, "storage", column), "value_lengths")


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string())
