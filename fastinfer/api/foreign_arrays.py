"""NumPy arrays from those of pandas, SciPy, PyTorch and TensorFlow, none of which is imported."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import InputError
from fastinfer.util.nest import map_structure

_DENSE_ELEMENTS = 1 << 21  # of a sparse matrix, made dense at a time


def as_array(name: str, item: Any) -> NDArray[Any]:
    try:
        return np.asarray(item if isinstance(item, np.ndarray | list) else _plainer(item))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"input {name!r}: this {type(item).__name__} does not make an array: {error}"
        ) from error


def _plainer(item: Any) -> Any:
    kind = type(item)  # a DataFrame itself has an attribute for each of its columns
    if hasattr(kind, "toarray"):
        return item.toarray()
    if hasattr(kind, "iloc"):  # NumPy makes objects of a mix of booleans and numbers, or of nullable ones
        array, dtypes = np.asarray(item), list(item.dtypes) if item.ndim == 2 else [item.dtype]
        is_numeric = all(dtype.kind in "fiub" for dtype in dtypes)
        return item.to_numpy("float64", na_value=np.nan) if is_numeric and array.dtype == object else array
    if hasattr(kind, "detach"):
        tensor = item.detach().cpu().to_dense()
        return tensor.float() if str(tensor.dtype).endswith("bfloat16") else tensor
    if hasattr(kind, "dense_shape"):
        values = np.asarray(item.values)
        dense = np.zeros(np.asarray(item.dense_shape), values.dtype)
        dense[tuple(np.asarray(item.indices).T)] = values
        return dense
    return item


def dense_parts(x: Any, batch_size: int) -> tuple[int, Iterator[Any]] | None:
    """If `x` has SciPy matrices too large to make dense at once: its rows, and parts of whole batches."""
    items: Any = [*x.values()] if isinstance(x, dict) else x if isinstance(x, list | tuple) else [x]
    elements = sum(math.prod(item.shape) for item in items if hasattr(type(item), "tocsr"))
    if elements <= _DENSE_ELEMENTS or len({getattr(item, "shape", ())[:1] for item in items}) > 1:
        return None
    rows = items[0].shape[0]
    step = batch_size * (_DENSE_ELEMENTS * rows // (elements * batch_size) + 1)
    by_rows = map_structure(lambda item: item.tocsr() if hasattr(type(item), "tocsr") else item, x)

    def part(first: int) -> Any:
        return map_structure(lambda item: item[first : first + step], by_rows)

    return rows, map(part, range(0, rows, step))
