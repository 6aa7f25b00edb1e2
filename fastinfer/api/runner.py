"""An engine with Keras's view of it: structured inputs and outputs, and text.

An exported wheel carries this code, so it must not come to need the compiler.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import length_hint
from typing import Any, Protocol, Self

import numpy as np

from fastinfer.api.arguments import arrays_for
from fastinfer.api.foreign_arrays import as_array
from fastinfer.errors import InputError
from fastinfer.lowering.feeds import Port
from fastinfer.runtime.batches import batches, joined
from fastinfer.runtime.compiled import Array
from fastinfer.runtime.engine import Engine
from fastinfer.runtime.progress import Advance, unwatched
from fastinfer.util.nest import flatten, map_structure

_PART_ROWS, _PART_CHARACTERS = 1024, 1 << 20  # of text that is encoded at a time


class Ends(Protocol):
    """The part of a `Lowered` that a call needs."""

    @property
    def inputs(self) -> Any: ...
    @property
    def outputs(self) -> Any: ...
    @property
    def prepare(self) -> Callable[[Sequence[Any]], list[Array]] | None: ...
    @property
    def pads_to_longest(self) -> bool: ...


class Runner:
    lowered: Ends
    engine: Engine

    @property
    def is_signature(self) -> bool:
        """Whether the model is a signature of a SavedModel."""
        raise NotImplementedError

    def accept(self, x: Any, on_host: bool = False) -> tuple[Runner, list[Array]]:
        """The arrays of a call, with the runner that takes them."""
        return self.accept_as_is(x, on_host)

    def accept_as_is(self, x: Any, on_host: bool) -> tuple[Self, list[Array]]:
        return self, self.host_arrays_for(x) if on_host else self.arrays_for(x)

    def arrays_for(self, x: Any) -> list[Array]:
        """Those that are on a GPU stay there, unless Python has to see the inputs or to round the results."""
        ports = flatten([self.lowered.inputs, self.lowered.outputs])
        if self.lowered.prepare or any("float16" in port.dtype for port in ports):
            return self.host_arrays_for(x)
        return arrays_for(self.lowered.inputs, x, self._adopted)

    def _adopted(self, port: Port, item: Any) -> Array:
        on_device = self.engine.adopt(port.name, port.dtype, item)
        return as_array(port.name, item) if on_device is None else on_device

    def host_arrays_for(self, x: Any) -> list[Array]:
        return arrays_for(self.lowered.inputs, x, on_the_host)

    def encode(self, arrays: list[Array]) -> list[Array]:
        """The graph's inputs: text as numbers, and halves rounded as Keras rounds them."""
        ports = flatten(self.lowered.inputs)
        arrays = [_narrowed(x, port) for x, port in zip(arrays, ports, strict=True)]
        return self.lowered.prepare(arrays) if self.lowered.prepare else arrays

    def run(self, arrays: list[Array], batch_size: int | None, advance: Advance = unwatched) -> list[Array]:
        if not arrays[0].shape[0] and not self.rows_are_independent:
            for port in flatten(self.lowered.outputs):
                if port.shape[:1] not in ((None,), flatten(self.lowered.inputs)[0].shape[:1]):
                    raise InputError(f"there are no rows, but the output {port.name!r} is made of all rows")
        if self.is_signature:  # one call, with as many rows as it takes
            batch_size = flatten(self.lowered.inputs)[0].shape[0]
        if not self.lowered.prepare or len(arrays[0]) <= 1:
            results = self.engine.run(self.encode(arrays), batch_size, advance)
        elif self.rows_are_independent:
            results = self._run_in_parts(arrays, advance)
        elif self.lowered.pads_to_longest or not self.engine.state.specs:
            parts = batches(arrays, batch_size)
            results = joined([self.engine.run(self.encode(batch), None, advance) for batch in parts])
        else:  # bad text must be refused before any batch has changed the state
            results = self.engine.run(self.encode(arrays), batch_size, advance)
        return [_narrowed(y, port) for y, port in zip(results, flatten(self.lowered.outputs), strict=True)]

    def _run_in_parts(self, arrays: list[Array], advance: Advance) -> list[Array]:
        """Text grows as it becomes numbers, so only a part of it is encoded at a time."""
        rows, results = len(arrays[0]), list[Array]()
        is_padded = any(not isinstance(n, int) for x in self.engine.signature.inputs for n in x.shape[1:])
        for part in _parts(arrays, is_padded):
            outputs = self.engine.run(self.encode([x[part] for x in arrays]), None, advance)
            if part.stop - part.start == rows:
                return outputs
            results = results or [np.empty((rows, *y.shape[1:]), y.dtype) for y in outputs]
            for whole, y in zip(results, outputs, strict=True):
                whole[part] = y
        return results

    def structured(self, results: Sequence[Array]) -> Any:
        """The results of `run` as Keras returns them."""
        remaining = iter(results)
        shaped = map_structure(lambda _: next(remaining), self.lowered.outputs)
        return shaped[0] if isinstance(shaped, list) and len(shaped) == 1 else shaped

    @property
    def rows_are_independent(self) -> bool:
        return self.engine.signature.rows_are_independent and not self.lowered.pads_to_longest


def on_the_host(port: Port, item: Any) -> Array:
    """NumPy's own strings would pad each text of a list to the length of the longest."""
    if port.dtype == "string" and isinstance(item, list | tuple):
        with suppress(ValueError):  # `as_array` has the message
            return np.array(item, object)
    return as_array(port.name, item)


def _parts(arrays: list[Array], is_padded: bool) -> Iterator[slice]:
    """Runs of rows that stay small, also if each is padded to the longest."""
    texts, first = [x for x in arrays if is_padded and x.dtype.kind in "OSTU"], 0
    while first < len(arrays[0]):
        count = min(_PART_ROWS, len(arrays[0]) - first)
        for x in texts:
            lengths = list(map(length_hint, x[first : first + count].flat))
            if lengths and max(lengths) * len(lengths) > _PART_CHARACTERS:
                longest = np.maximum.accumulate(np.reshape(lengths, (count, -1)).sum(axis=1))
                count = max(int(np.sum(longest * np.arange(1, count + 1) <= _PART_CHARACTERS)), 1)
        yield slice(first, first := first + count)


def _narrowed(array: Array, port: Port) -> Array:
    """The graph holds float16 as float32. bfloat16 stays so, since NumPy has no such dtype."""
    with np.errstate(over="ignore"):
        return array.astype("float16") if port.dtype == "float16" else array
