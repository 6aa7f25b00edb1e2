"""The readers' options, and the parts of a file that they yield."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port

ENCODING_ADVICE = "Name its encoding: for a file from Windows, try --encoding cp1252"


@dataclass(frozen=True)
class Request:
    """The options for reading a file. A None is inferred from the file, or refused if that is ambiguous."""

    ports: Sequence[Port]
    rows: int  # in every part but the last, or a multiple of it
    columns: Sequence[str] = ()  # each is "a,b,c", or "input=a,b,c"
    keep: Sequence[str] = ()
    missing: float | None = None  # stands in for an empty cell
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    encoding: str | None = None
    is_multiline: bool = False  # whether a quoted cell may hold lines that look like rows

    def chosen_columns(self) -> dict[str, list[str]]:
        """The columns chosen for each input, by its name. Those given no input are for the first."""
        chosen: dict[str, list[str]] = {}
        for text in self.columns:
            name, _, listed = text.partition("=")
            if not (listed and any(port.name == name for port in self.ports)):
                name, listed = self.ports[0].name, text
            chosen.setdefault(name, []).extend(split_names(listed))
        return chosen

    def names(self) -> set[str]:
        """Every column name that the model or the user mentions, in lower case."""
        chosen = (name for names in self.chosen_columns().values() for name in names)
        return {name.casefold() for name in (*chosen, *self.keep, *(port.name for port in self.ports))}


@dataclass(frozen=True)
class Part:
    inputs: list[Array]  # one for each of the model's
    kept: dict[str, Any]  # arrays of NumPy or Arrow
    row_numbers: Array  # as the file's user counts them


def is_undecoded(text: str) -> bool:
    """Whether `text` holds bytes that the "surrogateescape" handler let through."""
    return bool(re.search("[\udc80-\udcff]", text))


def row_size(port: Port) -> int:
    """The number of values in a row, with each open size at 1."""
    return math.prod(size or 1 for size in port.shape[1:])


def split_names(text: str) -> list[str]:
    """Splits a list of names at its commas. A name that holds a comma is quoted, as in CSV."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]
