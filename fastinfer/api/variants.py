"""Calls that Keras accepts although they do not fit the model's declared inputs.

An optional input may be None, a Sequential model takes any size that its layers do, and a subclassed one any
dtype and rank too. Each such kind of call gets a graph of its own on first use, so that the declared kind
keeps its specialised code.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from fastinfer.api.arguments import match_inputs
from fastinfer.api.foreign_arrays import as_array
from fastinfer.api.signature_calls import with_shape
from fastinfer.errors import InputError
from fastinfer.formats import Network
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.lowering.lower import optional_inputs
from fastinfer.util.nest import flatten
from fastinfer.util.record import Record


class Variant(Record):
    """Inputs go by their position in the model's flattened inputs."""

    absent: frozenset[int] = frozenset()
    input_shapes: tuple[tuple[int, tuple[int | None, ...]], ...] = ()
    input_dtypes: tuple[tuple[int, str], ...] = ()


def variants_for(
    network: Network, outputs: Sequence[str] | None, ports: Any, x: Any
) -> Iterator[tuple[Variant, Any]]:
    """The variants that might take `x`, the most general first, each with the inputs to give it."""
    flat: list[Port] = flatten(ports)
    if len(flat) > 1 and (optional := optional_inputs(network, outputs)):
        items = _with_gaps(ports, optional, x)
        absent = frozenset(i for i, item in enumerate(items) if item is None)
        if absent and absent <= optional and len(absent) < len(flat):
            yield Variant(absent), [item for item in items if item is not None]
    elif not network.checks_input_shape:
        pairs = zip(flat, match_inputs(ports, x), strict=True)
        shapes = [
            tuple(getattr(item, "shape", None) or as_array(port.name, item).shape) for port, item in pairs
        ]
        if [len(shape) for shape in shapes] == [len(port.shape) for port in flat] and all(map(all, shapes)):
            opened = [_opened(port, shape) for port, shape in zip(flat, shapes, strict=True)]
            exact = [(port.shape[0], *shape[1:]) for port, shape in zip(flat, shapes, strict=True)]
            if opened != [port.shape for port in flat]:
                yield from ((Variant(input_shapes=tuple(enumerate(each))), x) for each in (opened, exact))


def for_other_ranks(ports: Any, x: Any) -> list[Variant]:
    """The variants of a subclassed model for inputs with other numbers of axes, the most general first."""
    pairs = list(zip(flatten(ports), match_inputs(ports, x), strict=True))
    shapes = [tuple(with_shape(port, item).shape) for port, item in pairs]
    others = {i: shape for i, shape in enumerate(shapes) if shape and len(shape) != len(pairs[i][0].shape)}
    if any(isinstance(x, list | tuple) and x and hasattr(x[0], "shape") for _, x in pairs):
        return []  # to Keras, a list of arrays is several inputs

    def keeping(count: int) -> Variant:
        """The last `count` sizes stay fixed."""
        kept = {i: shape[max(len(shape) - count, 1) :] for i, shape in others.items()}
        return Variant(
            input_shapes=tuple((i, (None,) * (len(others[i]) - len(n)) + n) for i, n in kept.items())
        )

    return [keeping(1), keeping(max(map(len, shapes)))] if others else []


def other_dtypes(ports: Any, x: Any) -> dict[int, Array]:
    """The inputs of a subclassed model that its code would see in another dtype than at its first call."""
    pairs = enumerate(zip(flatten(ports), match_inputs(ports, x), strict=True))
    given = {  # floats for a port of floats may be on a GPU, where they stay
        i: (port, as_array(port.name, item))
        for i, (port, item) in pairs
        if is_exact(port) or (port.dtype != "string" and "float" not in str(getattr(item, "dtype", "")))
    }
    return {i: array for i, (port, array) in given.items() if is_other_dtype(port, array)}


def is_other_dtype(port: Port, array: Array) -> bool:
    """Keras casts floats of any width to the model's own."""
    return array.dtype.kind in ("fiub" if is_exact(port) else "iub") and array.dtype != port.dtype


def is_exact(port: Port) -> bool:
    return "int" in port.dtype or port.dtype == "bool"


def _with_gaps(ports: Any, optional: set[int], x: Any) -> list[Any]:
    """An item for each input, with None for those that `x` leaves out. Empty if it makes no sense."""
    flat: list[Port] = flatten(ports)
    if isinstance(x, Mapping):
        keys = sorted(ports) if isinstance(ports, dict) and not x.keys().isdisjoint(ports) else []
        x = dict.fromkeys(keys or [port.name for port in flat]) | dict(x)
    with suppress(InputError):
        return match_inputs(ports, x)
    with suppress(InputError):  # a list of only those that are needed
        needed = iter(match_inputs([port for i, port in enumerate(flat) if i not in optional], x))
        return [None if i in optional else next(needed) for i in range(len(flat))]
    return []


def _opened(port: Port, shape: tuple[int, ...]) -> tuple[int | None, ...]:
    pairs = zip(port.shape[1:], shape[1:], strict=True)
    return (port.shape[0], *(size if size == given else None for size, given in pairs))
