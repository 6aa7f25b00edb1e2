"""Reads NumPy's .npy and .npz files. Neither is ever unpickled."""

from __future__ import annotations

import shutil
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np

from fastinfer.api.arguments import arrays_for
from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.scoring.parts import Part, Request


def read_npy(path: Path, request: Request) -> Iterator[Part]:
    if request.columns or request.keep:
        raise InputError("a .npy file has no named columns to choose or keep")
    if len(request.ports) > 1:
        raise InputError(f"the model takes {len(request.ports)} inputs: give them in a .npz file, by name")
    return _parts([path], {}, request)


def read_npz(path: Path, folder: Path, request: Request) -> Iterator[Part]:
    """Yields the parts of a .npz file, after unpacking the arrays that are needed into `folder`."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            if not names:
                raise InputError(
                    "the input is a zip file with no arrays. If it is a workbook, save it as CSV"
                )
            fed, files = _names_of_inputs(names, request), {}
            for number, name in enumerate(dict.fromkeys([*fed, *request.keep])):
                if name not in names:
                    raise InputError(f"the input has no array {name!r}, only {names}")
                files[name] = folder / f"{number}.npy"
                with archive.open(f"{name}.npy") as packed, files[name].open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, ValueError) as error:
        raise InputError(f"the input is no readable .npz file: {error}") from None
    return _parts([files[name] for name in fed], {name: files[name] for name in request.keep}, request)


def _names_of_inputs(names: list[str], request: Request) -> list[str]:
    chosen, wanted = request.chosen_columns(), [port.name for port in request.ports]
    unkept = [name for name in names if name not in request.keep]
    if any(len(arrays) != 1 for arrays in chosen.values()):
        raise InputError("in a .npz file, --columns names one array for each input")
    if chosen or set(wanted) <= set(names):
        return [chosen.get(name, [name])[0] for name in wanted]
    if unkept == [f"arr_{i}" for i in range(len(wanted))] or len(unkept) == len(wanted) == 1:
        return unkept
    raise InputError(f"the inputs are {wanted} and the arrays {names}: match them with --columns INPUT=ARRAY")


def _parts(inputs: list[Path], kept: dict[str, Path], request: Request) -> Iterator[Part]:
    wholes = [_mapped(path) for path in inputs]
    ports = [  # a port without a shape takes any
        port if port.shape else replace(port, shape=(None, *x.shape[1:]))
        for port, x in zip(request.ports, wholes, strict=True)
    ]
    rows = len(arrays_for(ports, wholes)[0])
    for name, path in kept.items():
        if (shape := _mapped(path).shape) != (rows,):
            raise InputError(f"to be kept, {name!r} must have the shape {(rows,)}, not {shape}")
    for first in range(0, max(rows, 1), request.rows):
        part = slice(first, first + request.rows)
        yield Part(
            [
                _in_range(port, np.array(_mapped(path)[part]), first)
                for port, path in zip(ports, inputs, strict=True)
            ],
            {name: np.array(_mapped(path)[part]) for name, path in kept.items()},
            np.arange(first, min(part.stop, rows)) + 1,
        )


def _in_range(port: Port, rows: Array, first: int) -> Array:
    """A cast to the input's integers would wrap around, and make some number of a NaN."""
    if "int" in port.dtype and rows.dtype.kind in "fiu" and not np.can_cast(rows.dtype, port.dtype):
        limits, whole = (
            np.iinfo(port.dtype),
            np.trunc(rows, dtype="float64") if rows.dtype.kind == "f" else rows,
        )
        if len(wrong := np.argwhere(~((whole >= limits.min) & (whole < limits.max + 1)))):
            place, number = first + wrong[0][0] + 1, rows[tuple(wrong[0])]
            raise InputError(f"row {place}, input {port.name!r}: {number} is out of range for {port.dtype}")
    return rows


def _mapped(path: Path) -> Array:
    """Memory-maps a .npy file. Each part maps it anew, so that earlier pages leave the resident set."""
    try:  # its header is Python
        return np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, SyntaxError, TokenError, TypeError, OverflowError) as error:
        raise InputError(f"the input is no readable .npy array: {error}") from None
