"""Writes results part by part. A writer always gets at least one part, which may have no rows."""

from __future__ import annotations

import csv
import json
import math
import re
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryFile
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.scoring.results import flat_columns

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")  # with their full-width forms
_SIGNED_NUMBER = re.compile(r"[-+]\d+([.,]\d+)?([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Scored:
    kept: dict[str, Any]  # arrays of NumPy or Arrow
    outputs: dict[str, Array]


def _write_delimited(file: IO[bytes], parts: Iterable[Scored], delimiter: str) -> None:
    def lines(rows: Iterable[Iterable[Any]]) -> list[str]:
        written: list[str] = []  # the writer quotes a lone \r only with its own line ending
        csv.writer(SimpleNamespace(write=written.append), delimiter=delimiter).writerows(rows)
        return written

    shapes = None
    for part in parts:
        if shapes is None:
            shapes = [y.shape[1:] for y in part.outputs.values()]
            names = [x for name, y in part.outputs.items() for x in flat_columns(name, y)]
            file.write(lines([map(_escaped, [*part.kept, *names])])[0].encode(errors="backslashreplace"))
        elif shapes != [y.shape[1:] for y in part.outputs.values()]:
            raise InputError("the rows give results of different sizes: write JSON Lines or Parquet instead")
        kept = lines(
            ("", *map(_escaped, x)) for x in zip(*(x.tolist() for x in part.kept.values()), strict=True)
        )
        cells = [np.array([line[1:-2] for line in kept], object)[:, None]] if part.kept else []
        cells += map(_formatted, part.outputs.values())
        file.write(_filled(delimiter.join(["%s"] * sum(x.shape[1] for x in cells)) + "\r\n", cells))


def _formatted(y: Array) -> Array:
    """The text of each value in each row, with the fewest digits that read back the same."""
    y = y.reshape(len(y), math.prod(y.shape[1:]))
    # pyarrow is several times quicker, but only a table is worth the time of importing it.
    if not (pa := sys.modules.get("pyarrow")) or y.dtype.name not in ("float32", "float64"):
        return y.astype(str).astype(object)
    texts = np.array(pa.array(y.ravel()).cast(pa.string())).reshape(y.shape)
    texts[(y == np.trunc(y)) & (abs(y) < 1e10)] += ".0"  # beyond that, it writes an exponent
    return texts


def _filled(row: str, cells: list[Array]) -> bytes:
    """Formats each row of `cells` with the template `row`, which has a %s for each column."""
    return (row * len(cells[0]) % tuple(np.hstack(cells).ravel().tolist())).encode(errors="backslashreplace")


def _escaped(cell: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    cell = _as_text(cell) if isinstance(cell, bytes) else cell
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _as_text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _json_rows(part: Scored, before: str, after: str) -> bytes:
    """Formats a part's rows as JSON objects. NaN and infinity become null."""
    encode = json.JSONEncoder(separators=(",", ":"), default=_as_text).encode
    cells = [
        np.array([encode(_finite(x)) for x in each.tolist()], object)[:, None] for each in part.kept.values()
    ]
    forms = dict.fromkeys(part.kept, "%s")
    for name, y in part.outputs.items():
        forms[name] = encode(np.zeros(y.shape[1:], int).tolist()).replace("0", "%s")
        cells.append(_formatted(np.where(y, "true", "false") if y.dtype == bool else y))
        cells[-1][~np.isfinite(y).reshape(cells[-1].shape)] = "null"
    members = (f"{encode(name).replace('%', '%%')}:{form}" for name, form in forms.items())
    return _filled(before + "{" + ",".join(members) + "}" + after, cells)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_json_lines(file: IO[bytes], parts: Iterable[Scored]) -> None:
    file.writelines(_json_rows(part, "", "\n") for part in parts)


def _write_json(file: IO[bytes], parts: Iterable[Scored]) -> None:
    texts = filter(None, (_json_rows(part, ",\n", "") for part in parts))
    file.write(b"[" + (first := next(texts, b""))[1:])
    file.writelines(texts)
    file.write(b"\n]\n" if first else b"]\n")


def _write_parquet(file: IO[bytes], parts: Iterable[Scored]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def nested(y: Array) -> pa.Array:
        column = pa.array(y.ravel())
        for axis in range(y.ndim - 1, 0, -1):
            starts = np.arange(math.prod(y.shape[:axis]) + 1, dtype="int32") * y.shape[axis]
            column = pa.ListArray.from_arrays(starts, column)
        return column

    with ExitStack() as closer:
        writer = None
        for part in parts:
            table = pa.table(part.kept | {name: nested(y) for name, y in part.outputs.items()})
            writer = writer or closer.enter_context(pq.ParquetWriter(file, table.schema))
            try:
                writer.write_table(table.cast(writer.schema))
            except pa.ArrowException as error:
                raise InputError(
                    f"a kept column changes its type, which Parquet cannot hold: {error}"
                ) from None


def _write_arrays(file: IO[bytes], parts: Iterable[Scored], zipped: bool) -> None:
    """Writes .npy or .npz. The header needs the number of rows, so the rows wait in temporary files."""
    with ExitStack() as closer:
        bodies: dict[str, IO[bytes]] = {}
        examples: dict[str, Array] = {}
        rows = 0
        for part in parts:
            for name, y in part.outputs.items():
                if name not in bodies:
                    bodies[name], examples[name] = closer.enter_context(TemporaryFile()), y[:0].copy()
                if y.shape[1:] != examples[name].shape[1:]:
                    raise InputError("the rows give results of different sizes: write JSON Lines or Parquet")
                bodies[name].write(y.tobytes())
            rows += len(y)
        archive = closer.enter_context(zipfile.ZipFile(file, "w")) if zipped else None
        for name, body in bodies.items():
            header = np.lib.format.header_data_from_array_1_0(examples[name])
            with (
                archive.open(f"{name}.npy", "w", force_zip64=True) if archive else nullcontext(file) as member
            ):
                np.lib.format.write_array_header_1_0(member, header | {"shape": (rows, *header["shape"][1:])})
                body.seek(0)
                shutil.copyfileobj(body, member)


WRITERS: dict[str, Callable[[IO[bytes], Iterable[Scored]], None]] = {
    "csv": partial(_write_delimited, delimiter=","),
    "tsv": partial(_write_delimited, delimiter="\t"),
    "json": _write_json,
    "jsonl": _write_json_lines,
    "parquet": _write_parquet,
    "npy": partial(_write_arrays, zipped=False),
    "npz": partial(_write_arrays, zipped=True),
}
