"""The weights that a `weightsManifest` lists. A group's files, joined, hold its weights end to end."""

from __future__ import annotations

import math
import reprlib
from bisect import bisect_right
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats import limits
from fastinfer.formats.diagnosis import DOWNLOAD_AGAIN
from fastinfer.formats.files import File, open_inside
from fastinfer.formats.stored import StoredArray, enforce_budgets
from fastinfer.formats.tensorflow.messages import damaged, refuse_stand_in
from fastinfer.formats.tensorflow.tensors import checked_shape

_DTYPES = ("float32", "int32", "bool", "complex64", "float16", "uint8", "uint16")


def read_manifest(document: dict[str, Any], file: File, closer: ExitStack) -> list[StoredArray]:
    """The model's weights, once the shards are known to be of the right size. An optimizer's are left out."""
    groups = document.get("weightsManifest")
    if not isinstance(groups, list):
        raise ModelFileError(f"Cannot load {file.label}: it has no weightsManifest, and so no weights.")
    arrays: list[StoredArray] = []
    for group in groups:
        match group:
            case {"paths": list(paths), "weights": list(entries)} if all(isinstance(x, str) for x in paths):
                limits.enforce(
                    "MAX_NODES", len(arrays) + len(entries), f"The number of weights in {file.label}"
                )
                shards = _Shards(file, paths, closer)
                found = [(entry, shards.next_array(entry)) for entry in entries]
                shards.check_size()
                arrays += [array for entry, array in found if entry.get("group") != "optimizer"]
            case _:
                raise damaged(file.label, "a group of its weightsManifest lacks paths or weights")
    enforce_budgets(arrays)
    return arrays


class _Shards:
    """The files of one group."""

    def __init__(self, manifest: File, paths: list[str], closer: ExitStack) -> None:
        if manifest.path is None:
            raise ModelFileError(
                "A TensorFlow.js model must be given by path, for its weights lie beside it."
            )
        self._label = manifest.label
        self._files = [open_inside(manifest.path.parent, path, closer) for path in paths]
        self._starts = [0, *accumulate(file.size for file in self._files)]
        self._position = 0

    def next_array(self, entry: Any) -> StoredArray:
        match entry:
            case {"name": str(name), "shape": list(sizes), "dtype": str(dtype)}:
                shape = checked_shape(sizes, self._label)
            case _:
                raise damaged(self._label, f"the weight {reprlib.repr(entry)} lacks a name, shape or dtype")
        if dtype == "string":
            return StoredArray(name, shape, np.dtype(object), self._next_strings(shape).copy)
        stored, scale, low = self._quantization(name, dtype, entry.get("quantization"))
        if dtype not in _DTYPES or stored not in _DTYPES:
            raise UnsupportedError(f"The weight {name!r} in {self._label} has the dtype {dtype!r}.")
        start, size = self._position, math.prod(shape) * np.dtype(stored).itemsize
        self._position += size
        read = partial(self._read_array, start, size, shape, stored, dtype, scale, low)
        return StoredArray(name, shape, np.dtype(dtype), read)

    def check_size(self) -> None:
        if self._position != self._starts[-1]:
            raise self._size_error()

    def _size_error(self) -> ModelFileError:
        """All shards but the last are equally long, which tells the odd one out."""
        if not self._files:
            return damaged(self._label, "it names no file for its weights")
        for file in self._files:
            refuse_stand_in(file.label, file.read(0, 256))
        # Of two sizes that are as common, the larger counts: files are more often cut off than extended.
        sizes = Counter(file.size for file in self._files[:-1])
        usual = max(sizes, key=lambda size: (sizes[size], size), default=0)
        if len(self._files) == 2:
            usual = max(usual, self._files[-1].size)
        suspect = next((file for file in self._files[:-1] if file.size != usual), self._files[-1])
        return ModelFileError(
            f"Cannot load {suspect.label}: the weights that {self._label} lists take "
            f"{self._position:,} bytes, but their files have {self._starts[-1]:,}. "
            f"It is cut off, or belongs to another model. {DOWNLOAD_AGAIN}"
        )

    def _quantization(self, name: str, dtype: str, entry: Any) -> tuple[str, float | None, float]:
        """The stored dtype, the scale (None if there is none) and the value of zero."""
        match entry:
            case None:
                return dtype, None, 0
            case {"dtype": "float16"} if dtype == "float32":
                return "float16", None, 0
            case {
                "dtype": "uint8" | "uint16" as stored,
                "scale": int() | float() as scale,
                "min": int() | float() as low,
            }:
                if dtype in ("float32", "int32") and abs(scale) < 1e39 and abs(low) < 1e39:
                    return stored, float(scale), float(low)
        raise damaged(self._label, f"the weight {name!r} has the quantization {reprlib.repr(entry)}")

    def _read_array(
        self,
        start: int,
        size: int,
        shape: tuple[int, ...],
        stored: str,
        dtype: str,
        scale: float | None,
        low: float,
    ) -> NDArray[Any]:
        values = np.frombuffer(self._read(start, size), stored)
        with np.errstate(over="ignore", invalid="ignore"):
            if scale is not None:  # in float64, as JavaScript computes
                values = values * scale + low
                values = np.floor(values + 0.5) if dtype == "int32" else values
            return values.astype(dtype).reshape(shape)

    def _next_strings(self, shape: tuple[int, ...]) -> NDArray[Any]:
        """Each string follows its length, so only reading them tells where the next weight starts."""
        strings, start = [], self._position
        for _ in range(math.prod(shape)):
            length = int.from_bytes(self._take(4), "little")
            limits.enforce(
                "MAX_TEXT_BYTES", self._position + length - start, "The size of a weight's strings"
            )
            strings.append(self._take(length))
        return np.array(strings, object).reshape(shape)

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > self._starts[-1]:
            raise self._size_error()
        return self._read(self._position - size, size)

    def _read(self, start: int, size: int) -> bytes:
        pieces, end = [], start + size
        while start < end:
            number = bisect_right(self._starts, start) - 1
            count = min(end, self._starts[number + 1]) - start
            pieces.append(self._files[number].read(start - self._starts[number], count))
            if len(pieces[-1]) != count:
                raise damaged(self._files[number].label, "it shrank while it was read")
            start += count
        return b"".join(pieces)
