"""The dtypes in which Keras computes, where operands differ in theirs."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

HALVES = ("float16", "bfloat16")  # computed as float32


def common_dtype(dtypes: Iterable[str]) -> str:
    """Keras 3's choice: NumPy's, except that integers never widen a float. Keras 2 mixes no dtypes."""
    given = set(dtypes)
    floats = {dtype for dtype in given if dtype.startswith("float")}
    return np.result_type(*(floats or given)).name
