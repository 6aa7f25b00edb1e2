"""One thing to time: a model file at one batch size, and the inputs that every engine gets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import UnsupportedError
from fastinfer.formats import open_model
from fastinfer.util.nest import flatten

Array = NDArray[Any]

OPEN_AXIS_SIZE = 128  # for a length or image size that the model leaves open
CHECKED_INPUTS = 4

# Calls go round a pool of inputs, so that a branch predictor cannot learn one of them. The pool is kept
# small enough to leave the L2 cache to the weights.
_POOL_BYTES = 128 * 1024
_POOL_LIMIT = 1024
_ALIGNMENT = 64  # bytes. Left to chance, it would differ from one engine's process to the next


class Declined(Exception):
    """An engine or a converter cannot take this case. The message says why."""


@dataclass(frozen=True)
class Case:
    model: Path
    folder: Path  # holds this model's conversions
    shapes: tuple[tuple[int, ...], ...]  # of the inputs, batch axis included
    dtypes: tuple[str, ...]  # as the model declares them
    keys: tuple[str, ...] | None  # if the model takes a dict
    generation: int  # of the Keras that saved the file
    classes: frozenset[str]  # of its layers
    id_limit: int | None  # the rows of its smallest embedding table
    fed_as: str | None = None  # feed 0/1 values of this dtype instead
    precision: str = "float32"  # for the engines that are not float32 ones
    calibration: Path | None = None  # fastinfer's. The peers calibrate on random rows

    @classmethod
    def of(
        cls,
        model: Path,
        batch: int,
        folder: Path = Path(),
        fed_as: str | None = None,
        weights: Path | None = None,
    ) -> Case:
        with open_model(model, weights) as saved:
            network, generation = saved.network, saved.writer.generation
        configs = [source.call.layer.config for source in flatten(network.inputs)]
        dtypes = tuple(config["dtype"] or "float32" for config in configs)
        if "string" in dtypes or any(config["batch_shape"] is None for config in configs):
            raise UnsupportedError("inputs can be made up only for a model that takes numbers of known shape")
        shapes = [(batch, *(size or OPEN_AXIS_SIZE for size in c["batch_shape"][1:])) for c in configs]
        tables = [layer.config["input_dim"] for layer in network.walk() if layer.class_name == "Embedding"]
        keys = tuple(sorted(network.inputs)) if isinstance(network.inputs, dict) else None
        classes = frozenset(layer.class_name for layer in network.walk())
        id_limit = min(tables, default=None)
        return cls(model, folder, tuple(shapes), dtypes, keys, generation, classes, id_limit, fed_as)

    @property
    def batch(self) -> int:
        return self.shapes[0][0]

    @property
    def fed_dtypes(self) -> tuple[str, ...]:
        return tuple(self.fed_as or dtype for dtype in self.dtypes)

    def describe_inputs(self) -> str:
        return ", ".join(
            f"{dtype} {shape}" for dtype, shape in zip(self.fed_dtypes, self.shapes, strict=True)
        )

    def as_declared(self) -> Case:
        return replace(self, fed_as=None)

    def file(self, suffix: str) -> Path:
        """The path of a file that was made for this batch size and these dtypes."""
        return self.folder / f"{self.batch}-{self.fed_as or 'declared'}.{suffix}"

    def structured(self, arrays: Sequence[Any]) -> Any:
        """The inputs as Keras's `predict` takes them."""
        return dict(zip(self.keys, arrays, strict=True)) if self.keys else one_or_list(arrays)

    def pool(self) -> list[list[Array]]:
        """The random inputs of many calls, equal in every process."""
        ports = list(zip(self.shapes, self.fed_dtypes, strict=True))
        call_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in ports)
        count = min(max(_POOL_BYTES // call_bytes, 1), _POOL_LIMIT)
        rng = np.random.default_rng(0)
        return [[_aligned(self._draw(rng, *port)) for port in ports] for _ in range(count)]

    def _draw(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> Array:
        if self.id_limit is None and np.dtype(dtype).kind == "f":
            return rng.standard_normal(shape).astype(dtype)
        return rng.integers(self.id_limit or 2, size=shape).astype(dtype)


def one_or_list(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else list(arrays)


def _aligned(array: Array) -> Array:
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    result = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result
