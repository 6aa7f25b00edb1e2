"""A compiled model, ready to run on arrays: what is the same on every device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from fastinfer.errors import InputError
from fastinfer.runtime.batches import batches, concatenated, joined
from fastinfer.runtime.compiled import Array, Signature, evaluate
from fastinfer.runtime.native import Executable
from fastinfer.runtime.progress import Advance, unwatched
from fastinfer.runtime.state import State


class Engine(ABC):
    executable: Executable | None = None  # if the native shortcut can call it

    def __init__(self, signature: Signature, state: State | None) -> None:
        """Starts from zeros, or goes on from the `state` of another engine of the same model."""
        self.signature, self.state = signature, state or State(signature.states)

    @abstractmethod
    def _run_independent(self, arrays: Sequence[Array], advance: Advance) -> list[Array]:
        """Runs any number of independent rows, in bounded memory."""

    @abstractmethod
    def _run_batch(self, arrays: Sequence[Array], advance: Advance) -> list[Array]:
        """Runs rows that must stay together."""

    def adopt(self, name: str, dtype: str, item: Any) -> Any:
        """Gives a caller's input as `run` takes it if it lies on this engine's device, and else None."""
        return None

    def run_again(self, items: Sequence[Any], batch_size: Any = None) -> list[Array] | None:
        """The outputs by a quicker way, if there is one for such arrays as `run` has taken before."""
        return None

    def _concatenated(self, parts: Sequence[Array]) -> Any:
        return concatenated(parts)

    def run(
        self, arrays: Sequence[Array], batch_size: int | None = None, advance: Advance = unwatched
    ) -> list[Array]:
        """The outputs for arrays of the right shapes. `batch_size` counts only for dependent rows."""
        if arrays[0].shape[0] == 0:
            return self._empty_results(arrays)
        if self.signature.rows_are_independent:
            return self._run_independent(arrays, advance)
        parts = batches(arrays, batch_size)
        self._sizes_for(parts[-1])  # refuse a short last batch before any has changed the state
        with self.state.held() if self.state.specs else nullcontext():
            return joined([self._run_batch(batch, advance) for batch in parts], self._concatenated)

    def _sizes_for(self, arrays: Sequence[Array]) -> dict[str, int]:
        """The value of each symbol. Raises the error of the first condition that they break."""
        declared = (size for x in self.signature.inputs for size in x.shape)
        symbols = dict(zip(map(str, declared), (size for x in arrays for size in x.shape), strict=True))
        for condition in self.signature.conditions if arrays[0].shape[0] else ():
            if problem := condition.violation(symbols):
                raise InputError(f"inputs of the shapes {[x.shape for x in arrays]} do not fit {problem}")
        return symbols

    def _empty_results(self, arrays: Sequence[Array]) -> list[Array]:
        """Allocates the results. With no rows the sizes go untested, so any that comes out negative is 0."""
        symbols, outputs = self._sizes_for(arrays), self.signature.outputs
        shapes = [[max(evaluate(size, symbols), 0) for size in y.shape] for y in outputs]
        if not arrays[0].shape[0]:
            shapes = [[0, *shape[1:]] for shape in shapes]
        return [np.empty(shape, y.dtype) for shape, y in zip(shapes, outputs, strict=True)]


def converted(x: Array, dtype: str) -> Array:
    """`x` as a dense array of `dtype`."""
    is_bfloat16 = x.dtype.kind == "V"
    with np.errstate(all="ignore"):
        return np.require(x.astype("float32") if is_bfloat16 else x, dtype, ["C", "A", "E"])
