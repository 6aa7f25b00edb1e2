"""Writes results part by part. A writer always gets at least one part, which may have no rows."""

from __future__ import annotations

import csv
import io
import json
import math
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryFile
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
    header = None
    for part in parts:
        text = io.StringIO()
        writer = csv.writer(text, delimiter=delimiter)  # it quotes a lone \r only with its own line ending
        names, columns = list(part.kept), [[_inert(x) for x in each.tolist()] for each in part.kept.values()]
        for name, y in part.outputs.items():
            flat = flat_columns(name, y.astype(str))
            names += flat
            columns += [column.tolist() for column in flat.values()]
        if header is None:
            header = names
            writer.writerow(map(_inert, header))
        elif names != header:
            raise InputError("the rows give results of different sizes: write JSON Lines or Parquet instead")
        writer.writerows(zip(*columns, strict=True))
        file.write(text.getvalue().encode(errors="backslashreplace"))


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    cell = _as_text(cell) if isinstance(cell, bytes) else cell
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _as_text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _json_rows(parts: Iterable[Scored]) -> Iterator[bytes]:
    encode = json.JSONEncoder(separators=(",", ":"), default=_as_text).encode
    for part in parts:
        columns = {name: [_finite(x) for x in column.tolist()] for name, column in part.kept.items()}
        columns |= {name: _json_values(y) for name, y in part.outputs.items()}
        for row in zip(*columns.values(), strict=True):
            yield encode(dict(zip(columns, row, strict=True))).encode()


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json_values(y: Array) -> Any:
    """With the digits of their own dtype, and null for what JSON has no word for."""
    if y.dtype.kind != "f":
        return y.tolist()
    return np.where(np.isfinite(y), y.astype(str).astype("float64"), np.array(None)).tolist()


def _write_json_lines(file: IO[bytes], parts: Iterable[Scored]) -> None:
    file.writelines(row + b"\n" for row in _json_rows(parts))


def _write_json(file: IO[bytes], parts: Iterable[Scored]) -> None:
    before = b"[\n"
    for row in _json_rows(parts):
        file.write(before + row)
        before = b",\n"
    file.write(b"[]\n" if before == b"[\n" else b"\n]\n")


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
    """A .npy file starts with its number of rows, so the rows wait in temporary files."""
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
