"""A model's results for parts of a file, under the names that they get as columns."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.scoring.parts import Part
from fastinfer.util.nest import flatten

if TYPE_CHECKING:
    from fastinfer.api.model import Model

_VALUES_IN_A_PART = 1 << 18
_OPEN_SIZE = 128  # stands in for a length or image size that the model leaves open


def rows_in_a_part(model: Model, batch_size: int) -> int:
    """The number of rows to read at a time: whole batches, if the model's results depend on them."""
    ports = (*model.inputs, *model.outputs)
    values = sum(math.prod(size or _OPEN_SIZE for size in port.shape[1:]) for port in ports)
    unit = 1 if model._built.rows_are_independent else batch_size
    return unit * max(min(_VALUES_IN_A_PART // values, 1 << 15) // unit, 1)


def output_names(model: Model, taken: Collection[str] = ()) -> list[str]:
    """The outputs' dict keys or else layer names, made to differ from each other and from `taken`."""
    outputs, names = model._built.lowered.outputs, list[str]()
    is_keyed = isinstance(outputs, dict) and len(outputs) == len(model.outputs)
    for name in sorted(outputs) if is_keyed else model.output_names:
        spellings = (f"{name}.{i}" if i else name for i in range(len(names) + len(taken) + 1))
        names.append(next(x for x in spellings if x not in names and x not in taken))
    return names


def flat_columns(name: str, y: Array) -> dict[str, Array]:
    """Splits a result into columns: "y" for one value a row, or else "y_0", "y_1", or "y_0_0", ..."""
    if math.prod(y.shape[1:]) == 1:
        return {name: y.reshape(-1)}
    return {"_".join(map(str, (name, *index))): y[:, *index] for index in np.ndindex(y.shape[1:])}


def predict_part(model: Model, part: Part, batch_size: int | None) -> list[Array]:
    """Runs the model on a part. An error names the first row that causes it."""
    model._built.host_arrays_for(part.inputs)  # `predict` would compile a Sequential for other shapes
    try:
        results = flatten(model.predict(part.inputs, batch_size, verbose=0))
    except InputError as error:
        if not (model._built.rows_are_independent and len(part.row_numbers)):
            raise
        raise InputError(f"row {part.row_numbers[_first_refused(model, part.inputs)]}: {error}") from None
    if any(y.shape[:1] != (len(part.row_numbers),) for y in results):
        raise InputError("the model does not give one result for each row, so they make no table")
    return results


def _first_refused(model: Model, inputs: list[Array]) -> int:
    low, high = 0, len(inputs[0])
    while high - low > 1:
        middle = (low + high) // 2
        try:
            model.predict([x[low:middle] for x in inputs], verbose=0)
            low = middle
        except InputError:
            high = middle
    return low
