"""Maps the columns of a table to the inputs of a model."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.scoring.cells import Cells
from fastinfer.scoring.parts import ENCODING_ADVICE, Part, Request, is_undecoded, row_size
from fastinfer.scoring.table import Table, is_list, is_text

_TOTAL = re.compile(rb"\s*(grand |sub)?(total|sum|gesamt)", re.IGNORECASE)
_NUMBERED = re.compile(r"(\D+)(\d{1,9})")


def parts_of(tables: Iterable[Table], request: Request, usual_mark: str | None) -> Iterator[Part]:
    """Turns tables into model inputs. `usual_mark` is the decimal mark, unless cells show another."""
    names, mark, sum_so_far = None, request.decimal, 0.0
    for table in tables:
        if names is None:
            names, kept = table.names, {name: _position(table.names, name) for name in request.keep}
            fed = [np.array(_columns_of(x, table, set(kept.values()), request), int) for x in request.ports]
        if table.names != names:
            raise InputError(f"row {table.row_numbers[0]} has other columns than the first rows")
        groups = [[Cells(table, *group) for group in table.groups(chosen)] for chosen in fed]
        pairs = list(zip(request.ports, groups, strict=True))
        numeric = (cells for port, group in pairs if port.dtype != "string" for cells in group)
        mark = mark or next(filter(None, map(Cells.evident_mark, numeric)), usual_mark)
        inputs = [_input(table, port, group, mark, request) for port, group in pairs]
        if inputs[0].dtype != object and len(inputs[0]):
            with np.errstate(invalid="ignore", over="ignore"):
                sum_so_far += inputs[0].sum(dtype="float64")
                _refuse_totals(table, inputs[0][-1].sum(dtype="float64"), sum_so_far)
        columns = {name: table.column(i) for name, i in kept.items()}
        for name, column in columns.items():
            if is_text(column):
                Cells(table, np.array([kept[name]]), column).require_decoded()
        yield Part(inputs, columns, table.row_numbers)


def _refuse_totals(table: Table, of_last_row: float, of_all_rows: float) -> None:
    """Refuses a last row that is labelled as a total, and is the sum of the others."""
    if of_last_row and math.isclose(2 * of_last_row, of_all_rows, rel_tol=1e-4):
        for position, column in enumerate(map(table.column, range(len(table.names)))):
            if is_text(column) and _TOTAL.match(column[-1].as_buffer() or b""):
                raise table.error(position, -1, "this row holds the totals of those above. Remove it")


def _columns_of(port: Port, table: Table, kept: set[int], request: Request) -> list[int]:
    names, is_only = table.names, len(request.ports) == 1
    if items := request.chosen_columns().get(port.name):
        chosen = [i for item in items for i in _positions(names, item)]
        if len(chosen) > len(items):
            _require_one_order(table, [name for i, name in enumerate(names) if i not in kept])
        return chosen
    if _matches(names, port.name):
        position = _position(names, port.name)
        if not is_only or row_size(port) == 1 or is_list(table.column(position)):  # x may be one of x, y, z
            return [position]
    elif not is_only:
        raise InputError(
            f"no column has the name of input {port.name!r}: pass --columns {port.name}=A,B. "
            + _present(names)
        )
    chosen = [i for i in range(len(names)) if i not in kept]
    _require_one_order(table, [names[i] for i in chosen])
    series = [_NUMBERED.fullmatch(names[i]) for i in chosen]
    counts = [int(x[2]) for x in series if x]
    if len({x and x[1] for x in series}) == 1 and sorted(counts) not in (counts, counts[::-1]):
        raise InputError(f"the columns are numbered, but out of order: pass --columns. {_present(names)}")
    return chosen


def _require_one_order(table: Table, names: list[str]) -> None:
    """Refuses JSON objects whose key orders disagree, unless the first one's keys are sorted."""
    places = {name: i for i, name in enumerate(names)}
    orders = [[places[key] for key in keys if key in places] for keys in table.key_orders]
    is_agreed = list(range(len(names))) in orders and all(order == sorted(order) for order in orders)
    if orders and not is_agreed and names != sorted(names):
        raise InputError(
            f"the rows have their keys in different orders: list them all in --columns. {_present(names)}"
        )


def _positions(names: list[str], item: str) -> Sequence[int]:
    """The positions of the columns that `item` selects: one name, or a range "first:last"."""
    first, colon, last = item.partition(":")
    if not colon or _matches(names, item):
        return [_position(names, item)]
    if not (positions := range(_position(names, first), _position(names, last) + 1)):
        raise InputError(f"the column {last!r} comes before {first!r}")
    return positions


def _matches(names: list[str], name: str) -> list[int]:
    if names.count(name) == 1:
        return [names.index(name)]
    return [i for i, each in enumerate(names) if each.strip().casefold() == name.casefold()]


def _position(names: list[str], name: str) -> int:
    if len(found := _matches(names, name)) != 1:
        problem = f"{len(found)} columns have" if found else "no column has"
        raise InputError(f"{problem} the name {name!r}. {_present(names)}")
    return found[0]


def _present(names: Sequence[str]) -> str:
    shown = [repr(name[:30]) for name in names]
    listed = ", ".join(shown if len(shown) <= 8 else [*shown[:5], "...", *shown[-2:]]) or "none"
    advice = f", which is not UTF-8. {ENCODING_ADVICE}" if is_undecoded("".join(names)) else ""
    return f"The columns are {listed}{advice}"


def _input(table: Table, port: Port, groups: list[Cells], mark: str | None, request: Request) -> Array:
    rows, sizes, known = len(table.row_numbers), port.shape[1:], row_size(port)
    width = sum(math.prod(cells.shape[1:]) for cells in groups)
    is_shaped = len(groups) == 1 and len(groups[0].shape) > 3  # nested lists, whose shape `predict` checks
    is_unknown = not rows and any(len(cells.shape) > 2 for cells in groups)
    if not (
        is_shaped or is_unknown or width == known or (sizes.count(None) == 1 and width and width % known == 0)
    ):
        raise InputError(
            f"input {port.name!r} has the shape {port.shape}, but a row gives it {width} values. Choose them "
            "with --columns, or set ids aside with --keep. "
            + _present([table.names[i] for cells in groups for i in cells.positions])
        )
    if not rows:
        return np.empty((0, *(size or 1 for size in sizes)), object if port.dtype == "string" else "float32")
    arrays = [x.strings() if port.dtype == "string" else x.numbers(port.dtype, mark, request) for x in groups]
    if is_shaped:
        return arrays[0][:, 0]
    flat = np.concatenate([x.reshape(rows, -1).T for x in arrays]).T if len(arrays) > 1 else arrays[0]
    return flat.reshape(rows, *(size or width // known for size in sizes))
