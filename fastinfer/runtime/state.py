"""The arrays that a stateful model keeps from one call to the next."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fastinfer.runtime.compiled import Array, Spec, evaluate
from fastinfer.util.fork_lock import unforked

ALIGNMENT = 64  # bytes: a cache line, and the widest vector


class State:
    """The states of a model, aligned in one buffer. Its engines share it, and take turns."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.specs, self._lock = specs, threading.Lock()
        shapes = [[evaluate(size, {}) for size in spec.shape] for spec in specs]
        sizes = [
            math.prod(shape) * np.dtype(x.dtype).itemsize for shape, x in zip(shapes, specs, strict=True)
        ]
        *starts, end = np.cumsum([0, *(size + -size % ALIGNMENT for size in sizes)]).tolist()
        self.buffer = aligned_zeros(end)
        self.views: list[Array] = [
            np.ndarray(shape, x.dtype, self.buffer, start)
            for shape, x, start in zip(shapes, specs, starts, strict=True)
        ]

    @contextmanager
    def held(self) -> Iterator[None]:
        with unforked, self._lock:
            yield

    def get(self) -> list[Array]:
        with self.held():
            return [view.copy() for view in self.views]

    def set(self, values: Sequence[Array | float]) -> None:
        with self.held():
            for view, value in zip(self.views, values, strict=True):
                view[...] = value


def aligned_zeros(nbytes: int) -> Array:
    spare = np.zeros(nbytes + ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % ALIGNMENT :][:nbytes]
