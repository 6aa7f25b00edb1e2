"""Tells what kind of file an input is, and hands it to its reader."""

from __future__ import annotations

import gzip
import json
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.graph.oracle import Array
from fastinfer.scoring.arrays import read_npy, read_npz
from fastinfer.scoring.layout import layout_of
from fastinfer.scoring.parts import ENCODING_ADVICE, Part, Request

FORMATS = ("csv", "tsv", "json", "jsonl", "parquet", "npy", "npz")

_MAGIC = {b"\x93NUMPY": "npy", b"PK\x03\x04": "npz", b"PAR1": "parquet"}
_OTHER_SUFFIXES = {"ndjson": "jsonl", "pq": "parquet", "tab": "tsv"}
_HEAD_BYTES = 1 << 22  # for the first line of a JSON Lines file


def format_of_name(path: Path) -> str | None:
    suffix = path.suffix.lower().removeprefix(".")
    return suffix if suffix in FORMATS else _OTHER_SUFFIXES.get(suffix)


def require_pyarrow() -> None:
    if find_spec("pyarrow") is None:
        raise UnsupportedError("tables need pyarrow: pip install 'fastinfer[tables]'")


@contextmanager
def read_parts(source: Path, kind: str | None, request: Request) -> Iterator[Iterator[Part]]:
    """Opens a file of any format as an iterator of parts. `source` may be "-" for standard input."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        path = _plain_file(source, folder)
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        # JSON's own rule serves any text: a byte-order mark or zero bytes say which UTF it is.
        request = replace(request, encoding=request.encoding or json.detect_encoding(head))
        named = format_of_name(source.with_suffix("") if source.suffix == ".gz" else source)
        try:
            kind = kind or _format_of_content(head, named, str(request.encoding))
            if kind in ("npy", "npz"):
                yield read_npy(path, request) if kind == "npy" else read_npz(path, folder, request)
            else:
                yield _read_table(path, kind, request)
        except UnicodeError as error:
            raise InputError(
                f"{source} is not {request.encoding} text ({getattr(error, 'reason', error)}). "
                f"{ENCODING_ADVICE}"
            ) from None


def first_rows(path: Path, request: Request) -> list[Array]:
    with read_parts(path, None, request) as parts:
        return [x[: request.rows].copy() for x in next(parts).inputs]


def _read_table(path: Path, kind: str, request: Request) -> Iterator[Part]:
    require_pyarrow()
    from fastinfer.scoring import columns, delimited, json_records, parquet

    if kind in ("csv", "tsv"):
        layout = layout_of(path, request)
        mark = None if layout.delimiter in ";\t|" else "."
        return columns.parts_of(delimited.read(path, layout, request), request, mark)
    tables = (
        parquet.read(path, request)
        if kind == "parquet"
        else json_records.read(path, kind == "jsonl", request)
    )
    return columns.parts_of(tables, request, ".")


def _plain_file(source: Path, folder: Path) -> Path:
    """A seekable file with the content of `source`. A pipe or a compressed file is copied to the disk."""
    path = source
    if str(source) == "-" or not source.is_file():
        with nullcontext(sys.stdin.buffer) if str(source) == "-" else source.open("rb") as pipe:
            path = _copy(pipe, folder / "input")
    with path.open("rb") as file:
        if file.read(2) != b"\x1f\x8b":
            return path
    try:
        with gzip.open(path) as compressed:
            return _copy(compressed, folder / "inflated")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{source} is a damaged gzip file: {error}") from None


def _copy(stream: Any, path: Path) -> Path:
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return path


def _format_of_content(head: bytes, named: str | None, encoding: str) -> str:
    for magic, kind in _MAGIC.items():
        if head.startswith(magic):
            return kind
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError("the input is an Excel workbook: save the sheet as CSV")
    if named not in (None, "json"):
        return str(named)
    text = head.decode(encoding, "replace").lstrip("\ufeff \t\r\n")
    if named is None and not text.startswith(("[", "{")):
        return "csv"
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return "json"
    return "jsonl" if text[end:].strip() else "json"
