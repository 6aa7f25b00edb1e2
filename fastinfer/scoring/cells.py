"""Converts the cells of a table to an array of an input's dtype. An error names the cell."""

from __future__ import annotations

import math
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.scoring import numbers
from fastinfer.scoring.parts import ENCODING_ADVICE, Request, is_undecoded
from fastinfer.scoring.table import Table, is_list, is_text


class Cells:
    """The cells of some columns in row-major order, with nested lists flattened."""

    def __init__(self, table: Table, positions: Array, column: pa.Array) -> None:
        self._table, self.positions = table, positions
        self.shape, self.values = [len(table.row_numbers), len(positions)], getattr(column, "storage", column)
        while is_list(self.values):
            lengths = np.asarray(self.values.value_lengths().fill_null(0))
            length = int(lengths[:1].sum())
            self._refuse(lengths != length, f"the list does not have {length} items, as an earlier one does")
            self.shape, self.values = [*self.shape, length], self.values.flatten()
        if pa.types.is_dictionary(self.values.type):
            self.values = self.values.dictionary_decode()

    def evident_mark(self) -> str | None:
        """The decimal mark of the first cell that can be read with only one of the marks."""
        if not (is_text(self.values) and _may_hold(self.values, b".,")):
            return None
        marked = self.values.filter(pc.match_substring_regex(self.values, "[.,]"))
        fitting = (numbers.marks_that_fit(_text(cell)) for cell in marked)
        return next((marks[0] for marks in fitting if len(marks) == 1), None)

    def strings(self) -> Array:
        self._refuse(np.asarray(self.values.is_null()), "the text is missing")
        column = self.values.cast(pa.string()) if pa.types.is_integer(self.values.type) else self.values
        if not (is_text(column) or pa.types.is_binary(column.type)):
            raise self._error(0, f"the model takes text here, not {column.type}")
        self.require_decoded()
        return np.asarray(column.cast(pa.large_binary())).reshape(self.shape)

    def require_decoded(self) -> None:
        """Refuses text that is not UTF-8. Its code page cannot be told, though numbers read in any."""
        try:
            self.values.validate(full=True)
        except pa.ArrowInvalid:
            is_bad = np.array([is_undecoded(_text(cell)) for cell in self.values])
            self._refuse(is_bad, f"the text is not UTF-8. {ENCODING_ADVICE}")

    def numbers(self, dtype: str, mark: str | None, request: Request) -> Array:
        """Converts the cells to `dtype`. Integers never pass through a float, so ids keep their digits."""
        column, is_integer = self.values, "int" in dtype
        if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
            column = self._parsed(column.cast(pa.string()), is_integer, ".", is_certain=True)
        elif is_text(column):
            column = self._parsed(column, is_integer, mark, is_certain=bool(request.decimal))
        elif not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
            if not pa.types.is_boolean(column.type):
                raise self._error(0, f"{column.type} is not a kind of number")
            column = column.cast(pa.int8())
        is_missing = np.asarray(column.is_null(nan_is_null=is_integer))
        values = np.asarray(column.fill_null(0) if column.null_count else column)
        if request.missing is None:
            self._refuse(
                is_missing, "the value is missing. Fill it in, or pass --missing with a number or nan"
            )
        if is_integer:
            least, beyond = np.iinfo(dtype).min, np.iinfo(dtype).max + 1
            values = np.where(is_missing, 0, values.astype("float64") if values.dtype.kind == "f" else values)
            self._refuse((values < least) | (values >= beyond), f"the number is out of range for {dtype}")
            if request.missing is not None and not least <= request.missing < beyond:
                self._refuse(
                    is_missing, f"the value is missing, and --missing {request.missing} is no {dtype}"
                )
        with np.errstate(over="ignore"):  # Keras rounds to float32 too
            values = values.astype(dtype if is_integer or dtype == "float64" else "float32")
            if is_missing.any():
                values[is_missing] = request.missing
        return values.reshape(self.shape)

    def _parsed(self, column: pa.Array, is_integer: bool, mark: str | None, is_certain: bool) -> pa.Array:
        """Parses text as numbers with pyarrow, after Python has normalised any unusual spellings."""
        kind = pa.int64() if is_integer else pa.float64()
        # To pyarrow, 0x10 is an integer, and a point is the decimal mark.
        if not _may_hold(column, b"xX" if is_integer else b"" if mark == "." else b"."):
            with suppress(pa.ArrowInvalid):
                return (pc.replace_substring(column, ",", ".") if mark == "," else column).cast(kind)
        column, fraction = pc.ascii_trim_whitespace(column), rf"([{mark}]\d+)?" if mark else ""
        usual = pc.match_substring_regex(column, r"^-?\d{1,18}$" if is_integer else rf"^-?\d+{fraction}$")
        is_odd, respelled = pc.invert(usual.fill_null(True)), []
        for index in np.flatnonzero(is_odd):
            try:
                plain = numbers.normalized(_text(column[index]), mark, is_certain)
                respelled.append(_truncated(plain) if plain and is_integer else plain)
            except ValueError as error:
                raise self._error(int(index), str(error)) from None
        column = pc.replace_with_mask(column, is_odd, pa.array(respelled, column.type))
        return pc.replace_substring(column, ",", ".").cast(kind)

    def _refuse(self, is_bad: Array, problem: str) -> None:
        if is_bad.any():
            raise self._error(int(is_bad.argmax()), problem)

    def _error(self, index: int, problem: str) -> InputError:
        row, column = divmod(index // max(math.prod(self.shape[2:]), 1), len(self.positions))
        return self._table.error(self.positions[column], row, problem)


def _may_hold(column: pa.Array, characters: bytes) -> bool:
    text = bytes(column.buffers()[2] or b"")
    return any(character in text for character in characters)


def _text(cell: pa.Scalar) -> str:
    return bytes(cell.as_buffer() or b"").decode(errors="surrogateescape")


def _truncated(plain: str) -> str | None:
    """The integer part of a number, as text, or None for NaN. Keras truncates too."""
    if (number := Decimal(plain)).is_nan():
        return None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{plain[:40]} is out of range for int64")
    return str(int(number))
