"""What a lookup table holds, read from the nodes that would fill it. None of them is run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats.files import File
from fastinfer.formats.tensorflow.graph import Edge, Function, Library, Node
from fastinfer.formats.tensorflow.program import Table

_FROM_CONSTANTS = ("LookupTableImport", "LookupTableImportV2", "InitializeTable", "InitializeTableV2")
_FROM_FILE = ("InitializeTableFromTextFile", "InitializeTableFromTextFileV2")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LINE_NUMBER, _WHOLE_LINE = -1, -2
_DTYPES: dict[str, Any] = {"string": object} | {
    x: x for x in ("int32", "int64", "float32", "float64", "bool")
}


@dataclass(frozen=True)
class Asset:
    """The path of a file in assets/."""

    filename: str


THIS_TABLE = object()  # the value of a parameter that is the table's handle


def filled_table(
    table: Node,
    initializer: Function,
    library: Library,
    known: Mapping[str, Any],
    open_asset: Callable[[str], File],
) -> Table:
    """`known` gives the initializer's parameters: arrays, `Asset`s and `THIS_TABLE`."""
    dtypes = [_DTYPES.get(str(table.attributes.get(name))) for name in ("key_dtype", "value_dtype")]
    fillers = [
        (node, rest)
        for node, (handle, *rest) in _fillers(initializer, library, known)
        if handle is THIS_TABLE
    ]
    match fillers:
        case [(node, [np.ndarray() as keys, np.ndarray() as values])] if node.op in _FROM_CONSTANTS:
            return checked_table(table.name, keys, values)
        case [(node, [Asset(filename)])] if node.op in _FROM_FILE and None not in dtypes:
            return checked_table(table.name, *_read_columns(open_asset(filename), node.attributes, dtypes))
    raise UnsupportedError(
        f"The lookup table {table.name!r} is filled neither from constants nor from a file in the model's "
        "assets, and other ways are not implemented."
    )


def checked_table(name: str, keys: NDArray[Any], values: NDArray[Any]) -> Table:
    if keys.ndim != 1 or values.shape[:1] != keys.shape:
        raise ModelFileError(f"The lookup table {name!r} has keys {keys.shape} and values {values.shape}.")
    positions: dict[Any, int] = {}
    for position, key in enumerate(keys.tolist()):
        first = positions.setdefault(key, position)
        if first != position and not np.array_equal(values[first], values[position]):
            raise ModelFileError(
                f"The lookup table {name!r} has two values for {key!r}, as TensorFlow forbids."
            )
    kept = list(positions.values())
    return Table(keys[kept], values[kept])


def _fillers(
    function: Function, library: Library, known: Mapping[str, Any]
) -> Iterator[tuple[Node, list[Any]]]:
    """Each node that fills some table, with the values of its inputs, or None where one is not known."""
    values = dict(known)

    def value(edge: Edge) -> Any:
        chain = {}
        while edge.node not in values and edge.node not in chain:
            node = chain[edge.node] = function.nodes[edge.node]
            if node.op == "Identity" and node.inputs:
                edge = node.inputs[0]
            else:
                values[edge.node] = node.attributes.get("value") if node.op == "Const" else None
        values.update(dict.fromkeys(chain, values.get(edge.node)))
        return values[edge.node]

    for node in function.nodes.values():
        if node.op in (*_FROM_CONSTANTS, *_FROM_FILE) and node.inputs:
            yield node, [value(edge) for edge in node.inputs]
        elif node.op in _CALLS and (callee := library.get(str(node.attributes.get("f")))):
            arguments = dict(zip(callee.parameters, map(value, node.inputs), strict=False))
            yield from _fillers(callee, library, arguments)


def _read_columns(file: File, attributes: dict[str, Any], dtypes: list[Any]) -> list[NDArray[Any]]:
    """The keys and the values. TensorFlow drops every carriage return, and refuses an empty line."""
    lines = file.read_text().replace(b"\r", b"").split(b"\n")
    if not lines[-1]:
        lines.pop()
    try:
        count, offset = attributes.get("vocab_size", -1), attributes.get("offset", 0)
        if len(lines) < count or not lines:
            raise ValueError(f"it has only {len(lines)} lines")
        lines = lines[:count] if count >= 0 else lines
        if b"" in lines:
            raise ValueError(f"line {lines.index(b'') + 1} is empty")
        delimiter = attributes.get("delimiter", "\t").encode(errors="surrogateescape")
        columns = []
        for index, dtype in zip((attributes["key_index"], attributes["value_index"]), dtypes, strict=True):
            if index == _LINE_NUMBER:
                columns.append(np.arange(len(lines), dtype=np.int64) + offset)
                continue
            cells = lines if index == _WHOLE_LINE else [line.split(delimiter)[index] for line in lines]
            if dtype is object:
                columns.append(np.array(cells, object))
            else:
                columns.append(np.array([(float if "float" in dtype else int)(x) for x in cells], dtype))
        return columns
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ModelFileError(f"Cannot fill a lookup table from {file.label}: {error}.") from None
