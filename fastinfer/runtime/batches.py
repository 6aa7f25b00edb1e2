"""Keras's batches, for the models whose results depend on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fastinfer.errors import InputError
from fastinfer.runtime.compiled import Array

DEFAULT_BATCH_SIZE = 32  # Keras's


def batches(arrays: Sequence[Array], batch_size: int | None) -> list[list[Array]]:
    rows = arrays[0].shape[0]
    step = batch_size or rows
    return [[x[first : first + step] for x in arrays] for first in range(0, rows, step)]


def concatenated(parts: Sequence[Array]) -> Array:
    return np.concatenate([np.atleast_1d(y) for y in parts])


def joined(
    results: Sequence[list[Array]], concatenate: Callable[[Sequence[Array]], Array] = concatenated
) -> list[Array]:
    """One array for each output, from the outputs of each batch."""
    if len(results) == 1:
        return results[0]
    by_output = list(zip(*results, strict=True))
    for parts in by_output:
        if len(shapes := {y.shape[1:] for y in parts}) > 1:  # Keras would return a ragged tensor
            raise InputError(
                f"the batches give rows of different shapes, {sorted(shapes)}: "
                "pass a batch_size that takes all rows at once"
            )
    return [concatenate(parts) for parts in by_output]
