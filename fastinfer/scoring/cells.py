"""From the cells of one column to an array, or to an error that names the cell."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.layers import Port
from fastinfer.scoring import numbers
from fastinfer.scoring.parts import Request
from fastinfer.scoring.table import Table

_NUMERIC = (
    pa.types.is_floating,
    pa.types.is_integer,
    pa.types.is_boolean,
    pa.types.is_decimal,
    pa.types.is_null,
)


class _BadCell(Exception):
    """Its arguments are an index into a flattened column, and the problem."""


def is_list(column: pa.Array) -> bool:
    return hasattr(column, "value_lengths")


def _is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


class Cells:
    """Turns columns into arrays, and remembers which decimal mark the file uses."""

    def __init__(self, request: Request) -> None:
        self._request, self._mark = request, request.decimal or None

    def learn_mark(self, columns: Iterable[pa.Array]) -> None:
        """From the first part that shows one."""
        if self._mark is None:
            marked = (x.filter(pc.match_substring_regex(x, "[.,]")) for x in columns if _is_text(x))
            self._mark = numbers.evident_mark(cell for column in marked for cell in column.to_pylist())
            self._mark = self._mark or ("." if self._request.decimal == "" else None)

    def array(self, table: Table, position: int, port: Port) -> Array:
        column, shape = table.columns[position], [len(table.row_numbers)]

        def error(index: int, problem: str) -> InputError:
            return table.error(position, index // max(math.prod(shape[1:]), 1), problem)

        column = getattr(column, "storage", column)
        while is_list(column):
            lengths = np.asarray(column.value_lengths().fill_null(0))
            if (other := np.flatnonzero(lengths != lengths[0])).size:
                raise error(
                    other[0], f"a list has {lengths[other[0]]} items, and an earlier one {lengths[0]}"
                )
            column, shape = column.flatten(), [*shape, int(lengths[0])]
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        try:
            values = self._strings(column) if port.dtype == "string" else self._numbers(column, port)
        except _BadCell as bad:
            raise error(*bad.args) from None
        return values.reshape(shape)

    def _strings(self, column: pa.Array) -> Array:
        if column.null_count:
            raise _BadCell(pc.index(column.is_null(), True).as_py(), "the text is missing")
        if not (_is_text(column) or pa.types.is_binary(column.type) or pa.types.is_integer(column.type)):
            raise _BadCell(0, f"the model takes text here, not {column.type}")
        column = column.cast(pa.string()) if pa.types.is_integer(column.type) else column
        return np.asarray(column.cast(pa.large_binary()))

    def _numbers(self, column: pa.Array, port: Port) -> Array:
        if _is_text(column):
            column = self._parsed(column, "int" in port.dtype)
        elif not any(test(column.type) for test in _NUMERIC):
            raise _BadCell(0, f"{column.type} is not a kind of number")
        if column.null_count and self._request.missing is None:
            first = pc.index(column.is_null(), True).as_py()
            raise _BadCell(first, "the value is missing. Fill it in, or pass --missing with a number or nan")
        if column.null_count or pa.types.is_decimal(column.type):
            column = column.cast(pa.float64(), safe=False).fill_null(self._request.missing or 0)
        # Keras rounds to float32 too.
        with np.errstate(over="ignore"):
            return np.asarray(column) if "int" in port.dtype else np.asarray(column).astype("float32")

    def _parsed(self, column: pa.Array, is_integer: bool) -> pa.Array:
        """pyarrow takes the plain spellings, and Python the rest."""
        if is_integer and pc.all(pc.ascii_is_decimal(column)).as_py():
            with suppress(pa.ArrowInvalid):
                return column.cast(pa.int64())  # exact beyond 2**53
        if self._mark == "." or not pc.any(pc.match_substring(column, ".")).as_py():
            with suppress(pa.ArrowInvalid):
                pointed = pc.replace_substring(column, ",", ".") if self._mark == "," else column
                return pointed.cast(pa.float64())
        values = []
        for index, cell in enumerate(column.to_pylist()):
            try:
                values.append(numbers.parse(cell or "", self._mark, is_certain=bool(self._request.decimal)))
            except ValueError as error:
                raise _BadCell(index, str(error)) from None
        return pa.array(values, pa.float64())
