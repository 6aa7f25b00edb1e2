"""Runs a trace with open sizes beside one with known sizes, which is what Keras's `predict` makes.

Code may ask whether a size is known, and then take it from `tf.shape`, or else leave out a step. Only the
numbers tell the two apart.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from fastinfer.formats.traces import Spec

_ROWS, _SIZES = 2, (8, 32)  # the second is for code that pools or crops too much for the first
_NOT_REPEATABLE = ("Assign", "Random", "Rng", "ResourceScatter", "Truncated", "Multinomial")


def differs_at_known_sizes(concrete_for: Callable[[Sequence[Spec]], Any], specs: Sequence[Spec]) -> bool:
    """False also where no run can tell, as for code that draws random numbers or assigns variables."""
    opened = concrete_for(specs)
    for size in _SIZES if _is_repeatable(opened) else ():
        known = [
            x._replace(shape=tuple(n or (size if axis else _ROWS) for axis, n in enumerate(x.shape)))
            for x in specs
        ]
        with suppress(Exception):  # the user's code need not take these sizes or values
            if not _is_repeatable(fixed := concrete_for(known)):
                return True
            inputs = list(map(_sample, known))
            return not all(map(_are_close, opened(*inputs), fixed(*inputs)))
    return False


def _is_repeatable(concrete: Any) -> bool:
    graph = concrete.graph
    nodes = [node for each in graph._functions.values() for node in each.cached_definition.node_def]
    operations = {*(op.type for op in graph.get_operations()), *(node.op for node in nodes)}
    return not any(word in name for name in operations for word in _NOT_REPEATABLE)


def _sample(spec: Spec) -> Any:
    """Values that nearly any code takes: floats below 1, the ids 0 and 1, and masks that hide nothing."""
    if spec.dtype in ("bool", "string"):
        return tf.fill(spec.shape, True if spec.dtype == "bool" else "a")
    values = np.random.default_rng(0).uniform(0.1, 1, [n or 0 for n in spec.shape])
    return tf.cast(values if "float" in spec.dtype else values > 0.3, spec.dtype)


def _are_close(a: Any, b: Any) -> bool:
    if a.shape != b.shape or not b.dtype.is_floating:
        return np.array_equal(a, b)
    got: NDArray[Any] = a.numpy().astype("float64")
    want: NDArray[Any] = b.numpy().astype("float64")
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(got, want, 0, scale * (0.05 if b.dtype.size == 2 else 1e-3), equal_nan=True)
