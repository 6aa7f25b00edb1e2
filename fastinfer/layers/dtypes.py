"""The dtype in which Keras 3 combines operands. Keras 2 only ever combines equal ones."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

HALVES = ("float16", "bfloat16")


def common_dtype(dtypes: Iterable[str]) -> str:
    """NumPy's choice, except that integers never widen a float."""
    given = set(dtypes)
    floats = {dtype for dtype in given if dtype.startswith("float")}
    return np.result_type(*(floats or given)).name
