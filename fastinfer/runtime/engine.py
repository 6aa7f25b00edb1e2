"""A graph with its weights, ready to run on arrays: what is the same on every device."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from fastinfer.errors import InputError
from fastinfer.graph import dims
from fastinfer.graph.graph import Graph
from fastinfer.graph.memory import aligned_zeros, offsets
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.layers import Port
from fastinfer.options import Options
from fastinfer.runtime.batches import batches, concatenated, joined
from fastinfer.runtime.foreign import as_array
from fastinfer.runtime.native import Executable
from fastinfer.runtime.progress import Advance, unwatched


class Engine(ABC):
    executable: Executable | None = None  # if the native shortcut can call it

    def __init__(
        self, graph: Graph, options: Options, rows_are_independent: bool, like: Engine | None
    ) -> None:
        """`like` is an engine of the same model with other weights, whose state this takes over."""
        self.graph, self.options, self.rows_are_independent = graph, options, rows_are_independent
        *self._state_starts, end = offsets(graph.updates)
        self._state: Array = aligned_zeros(end) if like is None else like._state
        self._state_lock: threading.Lock = threading.Lock() if like is None else like._state_lock

    @abstractmethod
    def kernels(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each launch's kernel, and the layers whose work it does."""

    @abstractmethod
    def profile(self, arrays: Sequence[Array], seconds: float) -> list[tuple[str, tuple[str, ...], float]]:
        """The kernels that ran, each with its time in one call, averaged over `seconds` of calls."""

    @abstractmethod
    def _run_independent(self, arrays: Sequence[Array], advance: Advance) -> list[Array]:
        """Any number of rows, in bounded memory."""

    @abstractmethod
    def _run_batch(self, arrays: Sequence[Array], advance: Advance) -> list[Array]:
        """Rows that must stay together."""

    def adopt(self, port: Port, item: Any) -> Any:
        """One of the caller's items, as an array that `run` takes."""
        return as_array(port.name, item)

    def _concatenated(self, parts: Sequence[Array]) -> Any:
        return concatenated(parts)

    def run(
        self, arrays: Sequence[Array], batch_size: int | None = None, advance: Advance = unwatched
    ) -> list[Array]:
        """The outputs for arrays of the right shapes. `batch_size` counts only for dependent rows."""
        if arrays[0].shape[0] == 0:
            return self._empty_results(arrays)
        if self.rows_are_independent:
            return self._run_independent(arrays, advance)
        parts = batches(arrays, batch_size)
        self._sizes_for(parts[-1])  # refuse a short last batch before any has changed the state
        with self._state_lock if self.graph.updates else nullcontext():
            return joined([self._run_batch(batch, advance) for batch in parts], self._concatenated)

    def _sizes_for(self, arrays: Sequence[Array]) -> dict[str, int]:
        """The value of each symbol. Raises the error of the first condition that they break."""
        declared = (dim for x in self.graph.inputs for dim in x.shape)
        given = (size for x in arrays for size in x.shape)
        oracle = Oracle(symbols={str(dim): size for dim, size in zip(declared, given, strict=True)})
        try:
            for condition in self.graph.conditions if arrays[0].shape[0] else ():
                oracle.require(condition.requirement, condition.layers)
        except InputError as error:
            raise InputError(f"inputs of the shapes {[x.shape for x in arrays]} do not fit {error}") from None
        return oracle.symbols

    def _empty_results(self, arrays: Sequence[Array]) -> list[Array]:
        sizes = self._sizes_for(arrays)
        shapes = [dims.concrete(y.shape, sizes) for y in self.graph.outputs]
        if not arrays[0].shape[0]:
            shapes = [[0, *shape[1:]] for shape in shapes]
        return [np.empty(shape, y.dtype) for shape, y in zip(shapes, self.graph.outputs, strict=True)]

    def reset_states(self) -> None:
        with self._state_lock:
            self._state[:] = 0

    def states(self) -> list[Array]:
        with self._state_lock:
            return [view.copy() for view in self._state_views()]

    def set_states(self, states: Sequence[Array]) -> None:
        with self._state_lock:
            for view, state in zip(self._state_views(), states, strict=True):
                view[...] = state

    def _state_views(self) -> list[Array]:
        placed = zip(self.graph.updates, self._state_starts, strict=True)
        return [np.ndarray([*map(dims.fixed, x.shape)], x.dtype, self._state, start) for x, start in placed]


def converted(x: Array, dtype: str) -> Array:
    """`x` as a dense array of `dtype`."""
    is_bfloat16 = x.dtype.kind == "V"
    with np.errstate(all="ignore"):
        return np.require(x.astype("float32") if is_bfloat16 else x, dtype, ["C", "A", "E"])
