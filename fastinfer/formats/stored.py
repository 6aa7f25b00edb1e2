"""Arrays that are still in the file, and matching them to the weights that a layer needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import ModelFileError
from fastinfer.formats import limits
from fastinfer.formats.architecture import Layer, Needs, OtherLayout, WeightSpec
from fastinfer.util.record import Record

# The variables of these classes only keep running totals for training or for `adapt`.
TALLYING_CLASSES = ("AddMetric", "Discretization")

Found = tuple[str, tuple[int, ...], str]  # the folder, shape and dtype of a `WeightSpec`


class StoredArray(Record, eq=False, frozen=False):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], NDArray[Any]]
    inflated_bytes: int = 0  # zero unless it is compressed

    def found_in(self, folder: str) -> Found:
        return (
            folder,
            self.shape,
            "int64" if self.dtype == "uint64" else self.dtype.name * (self.dtype.kind in "iub"),
        )

    @property
    def is_numeric(self) -> bool:
        is_bfloat16 = self.dtype == np.dtype("V2")
        return is_bfloat16 or (self.dtype.kind in "fiub" and self.dtype.itemsize <= 8)


class Binding(Record):
    """The stored arrays that give one layer's weights, in the order of `specs` or else of `layout`."""

    specs: Sequence[WeightSpec]
    arrays: Sequence[StoredArray]
    layout: OtherLayout | None = None

    def read(self) -> dict[WeightSpec, NDArray[Any]]:
        values = [array.read() for array in self.arrays]
        return dict(zip(self.specs, self.layout.convert(values) if self.layout else values, strict=True))


class WeightStore(Protocol):
    """The weights of one network, arranged as one of the two file layouts has them."""

    def arrays(self) -> list[StoredArray]:
        """The layers' arrays, those of the first layer first."""

    def found_for(self, layer: Layer) -> list[Found]:
        """Each array of a layer whose class does not say what it needs."""

    def forget(self, layers: Collection[Layer]) -> None:
        """Leaves out the arrays of layers that have been cut from the network."""

    def bind(self, needs: Mapping[Layer, Needs]) -> list[Binding]:
        """Accounts for every needed weight and every stored one, without reading any."""


def bind_layer(layer: Layer, needs: Needs, specs: list[WeightSpec], arrays: list[StoredArray]) -> Binding:
    """Matches `arrays` to `specs`, which are the layer's weights in the file's order."""
    for array in arrays:
        if not array.is_numeric:
            raise ModelFileError(f"The weight {array.name!r} of {layer} holds {array.dtype}, not numbers.")
    shapes = [array.shape for array in arrays]
    if shapes == [spec.shape for spec in specs]:
        return Binding(specs, arrays)
    for layout in needs.other_layouts:
        if shapes == list(layout.shapes):
            return Binding(needs.weights, arrays, layout)
    needed = ", ".join(f"{spec.name} {spec.shape}" for spec in specs) or "none"
    stored = ", ".join(map(str, shapes)) or "none"
    advice = "Check that the weights were saved from this architecture."
    if any(x.dtype == "int8" for x in arrays) and not layer.config.get("quantization_mode"):
        advice = "They are quantized, but its config is not. Save it in floats, and use precision='int8'."
    raise ModelFileError(
        f"The weights in the file do not fit {layer}: it needs {needed}, and the file has {stored}. {advice}"
    )


def left_over_error(array: StoredArray, where: object) -> ModelFileError:
    return ModelFileError(
        f"The weight {array.name!r} {array.shape} of {where} is left over: no layer has a use for it. "
        "Check that the weights were saved from this architecture."
    )


def enforce_budgets(arrays: Iterable[StoredArray]) -> None:
    total = inflated = 0
    for array in arrays:
        total += math.prod(array.shape) * array.dtype.itemsize
        inflated += array.inflated_bytes
    limits.enforce("MAX_WEIGHT_BYTES", total, "The size of the weights")
    limits.enforce("MAX_INFLATED_BYTES", inflated, "The inflated size of the weights")
