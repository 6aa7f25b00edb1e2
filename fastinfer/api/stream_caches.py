"""The keys and values that a stream keeps for its attention."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastinfer.graph.tensor import Tensor
from fastinfer.runtime.compiled import Array

_LEAST_CAPACITY = 256  # steps. Pages that are never written cost no memory


class Caches:
    """Arrays with room for more steps. Copies of a stream share them, until a second one goes on.

    Steps are only ever added, so each stream's own stay as they are.
    """

    def __init__(self, like: Sequence[Tensor], rows: int, earlier: Sequence[Array], steps: int) -> None:
        """Starts with the `earlier` arrays, which hold that many steps, if any."""
        self._like, self._capacity = like, max(2 * steps, _LEAST_CAPACITY)
        self.arrays = [np.empty(shape_of(x, rows, self._capacity), x.dtype) for x in like]
        for array, old in zip(self.arrays, earlier, strict=False):
            array[tuple(map(slice, old.shape))] = old
        self._free: dict[int, bool] = {}  # the step from which they are free, while no stream is writing

    def claimed(self, rows: int, steps: int, total: int) -> Caches:
        """These, or else a copy of their first `steps`, for the caller alone to fill up to `total`."""
        if total <= self._capacity and self._free.pop(steps, False):  # of two threads, only one gets it
            return self
        return Caches(self._like, rows, self.first(rows, steps), total)

    def release(self, steps: int) -> None:
        self._free[steps] = True

    def first(self, rows: int, steps: int) -> list[Array]:
        pairs = zip(self.arrays, self._like, strict=True)
        return [array[tuple(map(slice, shape_of(x, rows, steps)))] for array, x in pairs]


def shape_of(cache: Tensor, rows: int, steps: int) -> tuple[int, ...]:
    return (rows, *(size if isinstance(size, int) else steps for size in cache.shape[1:]))
