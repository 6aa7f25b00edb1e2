"""From the columns of a table to the inputs of a model."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.layers import Port
from fastinfer.scoring.cells import Cells, is_list
from fastinfer.scoring.parts import Part, Request
from fastinfer.scoring.table import Table

_TOTAL = re.compile(r"\s*(grand |sub)?(total|sum|gesamt)", re.IGNORECASE)


def parts_of(tables: Iterable[Table], request: Request) -> Iterator[Part]:
    """A `request.decimal` of "" means a point, unless the cells show otherwise."""
    cells, sum_so_far = None, 0.0
    for table in tables:
        if cells is None:
            kept = {name: _position(table.names, name) for name in request.keep}
            fed = _columns_of_inputs(table.names, set(kept.values()), request)
            cells = Cells(request)
        pairs = list(zip(request.ports, fed, strict=True))
        cells.learn_mark(table.columns[i] for port, chosen in pairs if port.dtype != "string" for i in chosen)
        inputs = [_input(table, port, chosen, cells) for port, chosen in pairs]
        if inputs[0].dtype != object and len(inputs[0]):
            sum_so_far += inputs[0].sum(dtype="float64")
            _refuse_totals(table, inputs[0][-1].sum(dtype="float64"), sum_so_far)
        yield Part(inputs, {name: table.columns[i] for name, i in kept.items()}, table.row_numbers)


def _refuse_totals(table: Table, of_last_row: float, of_all_rows: float) -> None:
    """A last row that is called a total, and is one."""
    if of_last_row and math.isclose(2 * of_last_row, of_all_rows, rel_tol=1e-4):
        for position, column in enumerate(table.columns):
            if _TOTAL.match(str(column[-1].as_py())):
                raise table.error(position, -1, "this row holds the totals of those above. Remove it")


def _columns_of_inputs(names: list[str], kept: set[int], request: Request) -> list[list[int]]:
    chosen, fed = request.chosen_columns(), []
    for port in request.ports:
        if port.name in chosen:
            fed.append([i for item in chosen[port.name] for i in _positions(names, item)])
        elif port.name in names:
            fed.append([_position(names, port.name)])
        elif len(request.ports) == 1:
            fed.append([i for i in range(len(names)) if i not in kept])
        else:
            raise InputError(f"no column has the name of input {port.name!r}: pass --columns {port.name}=A,B")
    return fed


def _positions(names: list[str], item: str) -> Sequence[int]:
    """Of one name, or of a range "first:last"."""
    first, colon, last = item.partition(":")
    if item in names or not colon:
        return [_position(names, item)]
    if not (positions := range(_position(names, first), _position(names, last) + 1)):
        raise InputError(f"the column {last!r} comes before {first!r}")
    return positions


def _position(names: list[str], name: str) -> int:
    found = [i for i, each in enumerate(names) if each == name]
    found = found or [i for i, each in enumerate(names) if each.strip().casefold() == name.casefold()]
    if len(found) != 1:
        problem = f"{len(found)} columns have" if found else "no column has"
        raise InputError(f"{problem} the name {name!r}. The columns are {_listed(names)}")
    return found[0]


def _listed(names: Sequence[str]) -> str:
    shown = [repr(name[:30]) for name in names]
    return ", ".join(shown if len(shown) <= 8 else [*shown[:5], "...", *shown[-2:]]) or "none"


def _input(table: Table, port: Port, chosen: list[int], cells: Cells) -> Array:
    rows, sizes = len(table.row_numbers), port.shape[1:]
    known = math.prod(size or 1 for size in sizes)

    def require_width(width: int) -> None:
        if not (width == known or (sizes.count(None) == 1 and width and width % known == 0)):
            raise InputError(
                f"input {port.name!r} has the shape {port.shape}, but a row gives it {width} values, from "
                f"{_listed([table.names[i] for i in chosen])}. "
                "Choose them with --columns, or set ids aside with --keep"
            )

    if not any(is_list(table.columns[i]) for i in chosen):
        require_width(len(chosen))  # first: it explains an id column better than "not a number" does
    if not rows:
        return np.empty((0, *(size or 1 for size in sizes)), object if port.dtype == "string" else "float32")
    arrays = [cells.array(table, i, port) for i in chosen]
    if len(arrays) == 1 and arrays[0].ndim > 2:
        return arrays[0]  # nested lists have a shape of their own, which `predict` checks
    flat = np.concatenate([array.reshape(rows, -1).T for array in arrays]).T
    require_width(flat.shape[1])
    return flat.reshape(rows, *(size or flat.shape[1] // known for size in sizes))
