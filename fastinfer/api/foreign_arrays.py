"""NumPy arrays from those of pandas, SciPy, PyTorch and TensorFlow, none of which is imported."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.util.nest import flatten, map_structure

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
    if hasattr(kind, "__cuda_array_interface__") and hasattr(kind, "get"):  # CuPy copies only when told to
        return item.get()
    if hasattr(kind, "dense_shape"):
        values = np.asarray(item.values)
        dense = np.zeros(np.asarray(item.dense_shape), values.dtype)
        dense[tuple(np.asarray(item.indices).T)] = values
        return dense
    return item


def refuse_gradient_tracking(x: Any) -> None:
    """For `model(x)`, whose result would be cut off from the caller's gradients without a word."""
    if any(_is_tracked(item) for item in flatten(x) if not isinstance(item, np.ndarray | float | int | str)):
        raise UnsupportedError(
            "the input is watched by a GradientTape or requires a gradient, and fastinfer passes none back. "
            "Use model.gradient() or model.jacobian(), or model.predict(x) if none is wanted"
        )


def _is_tracked(item: Any) -> bool:
    if hasattr(type(item), "requires_grad"):
        return bool(item.requires_grad) and (
            "torch" not in sys.modules or sys.modules["torch"].is_grad_enabled()
        )
    # TensorFlow has no public way to ask. A variable is watched once it is read.
    tapes, tf = sys.modules.get("tensorflow.python.eager.record"), sys.modules.get("tensorflow")
    if not (tapes and tf and tapes.could_possibly_record()):
        return False
    is_dense = isinstance(item, tf.Tensor | tf.Variable) or hasattr(type(item), "__tf_tensor__")
    return is_dense and bool(tapes.should_record_backprop([tf.convert_to_tensor(item)]))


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
