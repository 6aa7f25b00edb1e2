"""Runs a compiled model as native code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fastinfer.errors import InputError
from fastinfer.runtime.compiled import Array, Compiled, evaluate
from fastinfer.runtime.engine import Engine, converted
from fastinfer.runtime.native import Executable
from fastinfer.runtime.progress import Advance, unwatched
from fastinfer.runtime.state import State

_PART_BYTES = 8 << 20  # of an input that NumPy has to convert, so that its copy stays small


class NativeEngine(Engine):
    """Calls an `Executable`, or in an exported wheel the library that stands in for one."""

    executable: Executable

    def __init__(self, compiled: Compiled, executable: Any, threads: int, state: State | None) -> None:
        super().__init__(compiled.signature, state)
        self.compiled, self.executable, self._threads = compiled, executable, threads

    def _run_independent(self, arrays: Sequence[Array], advance: Advance) -> list[Array]:
        if (results := self._checked(self.executable.run(list(arrays), advance))) is not None:
            return results
        rows, sizes = len(arrays[0]), self._sizes_for(arrays)
        block = evaluate(self.compiled.block_rows, sizes) * self._threads
        step = block * (_PART_BYTES * rows // (block * max(sum(x.nbytes for x in arrays), 1)) + 1)
        if step >= rows:
            return self._run_batch(arrays, advance)
        results = self._empty_results(arrays)
        for first in range(0, rows, step):
            part = self._run_batch([x[first : first + step] for x in arrays], advance)
            for whole, y in zip(results, part, strict=True):
                whole[first : first + step] = y
        return results

    def _run_batch(self, arrays: Sequence[Array], advance: Advance = unwatched) -> list[Array]:
        inputs = [
            converted(x, declared.dtype) for x, declared in zip(arrays, self.signature.inputs, strict=True)
        ]
        results = self._checked(self.executable.run(inputs, advance))
        if results is None:
            self._sizes_for(arrays)
            raise InputError(f"arrays of the shapes {[x.shape for x in arrays]} do not fit the model")
        return results

    def with_weights(self, packed: Array) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other.compiled, other.executable = (
            self.compiled.having(weights=packed),
            self.executable.with_weights(packed),
        )
        return other

    def _checked(self, outcome: Array | list[Array] | int | None) -> list[Array] | None:
        if isinstance(outcome, int):
            raise InputError(self.compiled.failures[outcome - 1])
        return [outcome] if isinstance(outcome, np.ndarray) else outcome


class CpuEngine(NativeEngine):
    def __init__(
        self,
        compiled: Compiled,
        threads: int,
        seed: int | None,
        state: State | None,
        ticks: Array | None = None,
    ) -> None:
        """Prepares the calls. `ticks` takes the counters of code that was compiled to time itself."""
        state = state or State(compiled.signature.states)
        ports, memory = native_ports(compiled), (compiled.weights, state.buffer)
        executable = Executable(compiled.code, *ports, len(compiled.symbols), *memory, threads, seed, ticks)
        super().__init__(compiled, executable, threads, state)


def native_ports(compiled: Compiled) -> tuple[list[tuple[str, list[int]]], list[tuple[str, list[int]]]]:
    """The dtype and shape of each port. -1 - i stands for symbol i. Of outputs, the rank counts."""
    signature, symbols = compiled.signature, compiled.symbols
    inputs = [
        (x.dtype, [n if isinstance(n, int) else -1 - symbols.index(str(n)) for n in x.shape])
        for x in signature.inputs
    ]
    return inputs, [(y.dtype, [0] * len(y.shape)) for y in signature.outputs]
