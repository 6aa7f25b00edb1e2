"""The graph's inputs, and how each comes from the arguments of `predict`.

Strings never enter the graph. A layer that turns them into numbers does so in Python, and its result
becomes one more input.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import DTYPES, Tensor
from fastinfer.lowering.call import Masked
from fastinfer.lowering.dtypes import HALVES
from fastinfer.util.record import Record

Reader: TypeAlias = Callable[[Sequence[Any]], NDArray[Any]]  # of the flat list of `predict`'s inputs


class Port(Record):
    """An input or output as Keras shows it."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str


class Text(Record):
    """A tensor of strings. `read` gives it as an object array of UTF-8 `bytes`."""

    name: str  # of the model's input
    shape: dims.Shape
    read: Reader
    read_as_given: Reader | None = None  # quicker, where there is one: the items are not checked or encoded


class Feeds(Record, frozen=False):
    tensors: list[Tensor] = field(default_factory=list)
    readers: list[Reader] = field(default_factory=list)  # one for each tensor
    needs_python: bool = False
    pads_to_longest: bool = False  # of a batch, so that a row's result depends on its batch
    has_one_row: bool = False  # as the inputs are declared
    first_states: dict[int, NDArray[Any]] = field(default_factory=dict)  # as in `Lowered`

    def connect(self, port: Port, position: int) -> Masked:
        """The value of the model's input number `position`."""
        half = port.dtype if port.dtype in HALVES else None
        if not port.shape or not (half or port.dtype in (*DTYPES, "string")):
            raise UnsupportedError(f"input {port.name!r}: {port.dtype}{list(port.shape)} is not supported")
        shape = tuple(
            dims.BATCH if axis == 0 else dims.symbol(f"in{position}_{axis}") if size is None else size
            for axis, size in enumerate(port.shape)
        )
        self.has_one_row = port.shape[0] == 1
        if port.dtype == "string":
            self.needs_python = True

            def items(given: Sequence[Any]) -> NDArray[np.object_]:
                return _shaped(port, given[position])

            return Masked(Text(port.name, shape, lambda given: encoded(port.name, items(given)), items))
        dtype = "float32" if half else port.dtype
        return Masked(self._add(port.name, shape, dtype, itemgetter(position)), half=half)

    def computed(self, name: str, shape: Sequence[dims.Dim | None], dtype: str, read: Reader) -> Tensor:
        """A new input that Python computes. None stands for a size that the values decide."""
        self.needs_python = True
        self.pads_to_longest |= None in shape
        sizes = [dims.symbol(f"text{len(self.tensors)}") if size is None else size for size in shape]
        if self.has_one_row and str(dims.BATCH) not in dims.symbols_in(*sizes):  # it comes from `only_row`
            return _only_row(self._add(name, (dims.BATCH, *sizes), dtype, lambda given: read(given)[None]))
        return self._add(name, tuple(sizes), dtype, read)

    def open_size(self) -> dims.Symbolic:
        """A size of the next computed input that the values decide, but no result depends on."""
        return dims.symbol(f"padded{len(self.tensors)}")

    def numbered(self, text: Text, number: Callable[[bytes], int]) -> Tensor:
        """A new input that holds the number of each string."""

        def read(given: Sequence[Any]) -> NDArray[np.int64]:
            tokens = text.read(given)
            return np.fromiter(map(number, tokens.flat), np.int64, tokens.size).reshape(tokens.shape)

        return self.computed(text.name, text.shape, "int64", read)

    def prepare(self) -> Callable[[Sequence[Any]], list[NDArray[Any]]] | None:
        readers = tuple(self.readers)
        return (lambda given: [read(given) for read in readers]) if self.needs_python else None

    def _add(self, name: str, shape: dims.Shape, dtype: str, read: Reader) -> Tensor:
        self.tensors.append(Tensor(p.Input(len(self.tensors)), (), shape, dtype, (name,)))
        self.readers.append(read)
        return self.tensors[-1]


def only_row(port: Port, x: Masked) -> Masked:
    """The value of an input that is no batch, and has come as the one row of one."""
    if isinstance(text := x.value, Text):
        return Masked(Text(port.name, text.shape[1:], lambda given: text.read(given)[0, ...]))
    return Masked(_only_row(x.value), half=x.half)


def _only_row(x: Tensor) -> Tensor:
    checked = ops.require(x, dims.BATCH, "==", 1, "its inputs are no batch, so they make one row")
    return ops.reshape(checked, x.shape[1:])


def _shaped(port: Port, given: Any) -> NDArray[np.object_]:
    array = np.asarray(given, dtype=object)
    shape = array.shape
    # Like Keras, allow a last axis of size 1 too few or too many.
    if len(shape) == len(port.shape) - 1 and port.shape[-1] == 1:
        shape = (*shape, 1)
    elif len(shape) == len(port.shape) + 1 and shape[-1] == 1:
        shape = shape[:-1]
    pairs = zip(port.shape[1:], shape[1:], strict=False)
    if len(shape) != len(port.shape) or any(wanted not in (None, size) for wanted, size in pairs):
        raise InputError(f"input {port.name!r} must have the shape {port.shape}, not {array.shape}")
    return array.reshape(shape)


def encoded(name: str, array: NDArray[np.object_]) -> NDArray[np.object_]:
    """The strings of the input with that name, in UTF-8."""
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    if others := sorted(kind.__name__ for kind in kinds if not issubclass(kind, str | bytes)):
        raise InputError(f"input {name!r} must hold strings, not {others[0]}")
    encode: Any = str.encode if kinds == {str} else lambda x: x.encode() if isinstance(x, str) else bytes(x)
    try:
        tokens = items if kinds == {bytes} else list(map(encode, items))
    except UnicodeEncodeError as error:
        raise InputError(f"input {name!r} holds a string that is not Unicode: {error}") from None
    return np.fromiter(tokens, object, len(tokens)).reshape(array.shape)
