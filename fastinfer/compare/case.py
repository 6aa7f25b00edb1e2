"""One thing to time: a model file at one batch size, and the inputs that every engine gets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.api.model import Model
from fastinfer.compare.original import Original
from fastinfer.errors import UnsupportedError
from fastinfer.formats import ModelFile, open_model
from fastinfer.loading.spec import Loaded, ModelSpec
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
    original: Original
    folder: Path  # holds this model's conversions
    shapes: tuple[tuple[int, ...], ...]  # of the inputs, batch axis included
    dtypes: tuple[str, ...]  # as the model declares them
    keys: tuple[str, ...] | None  # if the model takes a dict
    classes: frozenset[str]  # of its layers
    id_limit: int | None  # the rows of its smallest embedding table
    fed_as: str | None = None  # feed 0/1 values of this dtype instead
    precision: str = "float32"  # for the engines that are not float32 ones

    @classmethod
    def of(cls, model: Path, batch: int, folder: Path = Path(), fed_as: str | None = None) -> Case:
        """The case of a Keras file that declares its inputs. It compiles nothing."""
        with open_model(model) as saved:
            network, generation = saved.network, saved.writer.generation
        configs = [source.call.layer.config for source in flatten(network.inputs)]
        dtypes = tuple(config["dtype"] or "float32" for config in configs)
        shapes = _shapes([config["batch_shape"] for config in configs], dtypes, batch)
        original = Original.of_network(ModelSpec(model), network, generation)
        classes = frozenset(layer.class_name for layer in network.walk())
        return cls(original, folder, shapes, dtypes, _keys(network.inputs), classes, _id_limit(saved), fed_as)

    @classmethod
    def of_loaded(cls, spec: ModelSpec, loaded: Loaded, batch: int) -> Case:
        model, saved = loaded.model, loaded.model._built.saved
        dtypes = tuple(port.dtype for port in model.inputs)
        declared = [(None, *each.sizes) for each in loaded.specs] or [port.shape for port in model.inputs]
        shapes, keys = _shapes(declared, dtypes, batch), _keys(model._built.lowered.inputs)
        classes = frozenset(layer.class_name for layer in saved.network.walk())
        return cls(Original.of(spec, model), Path(), shapes, dtypes, keys, classes, _id_limit(saved))

    @property
    def model(self) -> Path:
        return self.original.spec.path

    @property
    def generation(self) -> int:
        return self.original.generation

    def load(self, **options: Any) -> Model:
        """The model in fastinfer. The peers calibrate on random rows, and it on the user's."""
        spec = self.original.spec
        spec = spec if options.get("precision") == "int8" else replace(spec, calibration=None)
        return spec.load(**options).model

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


def _shapes(declared: Sequence[Any], dtypes: Sequence[str], batch: int) -> tuple[tuple[int, ...], ...]:
    if "string" in dtypes or not all(declared):
        raise UnsupportedError("inputs can be made up only for a model that takes numbers of known shape")
    return tuple((batch, *(size or OPEN_AXIS_SIZE for size in shape[1:])) for shape in declared)


def _keys(inputs: Any) -> tuple[str, ...] | None:
    return tuple(sorted(inputs)) if isinstance(inputs, dict) else None


def _id_limit(saved: ModelFile) -> int | None:
    if (live := saved.code.live_model) is not None:  # a traced layer may hold tables too
        layers = live._flatten_layers()
        tables = (x for x in layers if hasattr(x, "embeddings_initializer") and hasattr(x, "input_dim"))
        return min((x.input_dim for x in tables), default=None)
    layers = saved.network.walk()
    return min((x.config["input_dim"] for x in layers if x.class_name == "Embedding"), default=None)


def one_or_list(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else list(arrays)


def _aligned(array: Array) -> Array:
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    result = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result
