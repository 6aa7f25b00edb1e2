"""The dtypes in which Keras computes, where operands differ in theirs."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fastinfer.formats import Writer

HALVES = ("float16", "bfloat16")  # computed as float32


def common_dtype(writer: Writer, dtypes: Iterable[str]) -> str:
    """Keras 3's choice: NumPy's, except that integers never widen a float. Keras 2 mixes no dtypes."""
    given = set(dtypes)
    floats = {dtype for dtype in given if dtype.startswith("float")}
    dtype = np.result_type(*(floats or given)).name
    is_capped = dtype == "int64" and dtype not in given and writer.promotion_stops_at_int32
    return "int32" if is_capped else dtype


def quotient_dtype(dtype: str) -> str:
    """That of TensorFlow's `/`."""
    return "float64" if dtype in ("int32", "uint32", "int64", "float64") else "float32"
