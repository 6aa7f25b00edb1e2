"""Calls of a signature, whose inputs may be scalars, of any rank, or without a common batch axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastinfer.api.arguments import match_inputs
from fastinfer.api.foreign_arrays import as_array
from fastinfer.formats.traces import Shape, Whole
from fastinfer.lowering.feeds import Port
from fastinfer.util.nest import flatten


def layouts_for(whole: Whole, ports: Any, x: Any) -> Iterator[tuple[list[Shape], list[Any]]]:
    """The shapes of the ports that might take `x`, the most general first, each with the inputs to give.

    There are none if `x` does not have the ranks that the signature declares.
    """
    flat: list[Port] = flatten(ports)
    items = [with_shape(port, item) for port, item in zip(flat, match_inputs(ports, x), strict=True)]
    given = [tuple(item.shape) for item in items]
    pairs = list(zip(whole.input_shapes or (), given, strict=True))
    if any(shape is not None and len(shape) != len(sizes) for shape, sizes in pairs):
        return
    opened = [(None,) * len(sizes) if shape is None else shape for shape, sizes in pairs]
    exact = [(None, *sizes[1:])[: len(sizes)] if shape is None else shape for shape, sizes in pairs]
    has_rows = len({sizes[:1] for sizes in given}) == 1
    for shapes in [opened] if opened == exact else [opened, exact]:
        batched = whole.batched(shapes, has_rows)
        yield batched, _as_one_row(flat, items) if whole.takes_one_row(batched) else items


def with_shape(port: Port, item: Any) -> Any:
    """An array of NumPy's own strings would pad each to the longest."""
    if hasattr(item, "shape"):
        return item
    return np.array(item, object) if port.dtype == "string" else as_array(port.name, item)


def _as_one_row(ports: Sequence[Port], items: Sequence[Any]) -> list[Any]:
    return [as_array(port.name, item)[None] for port, item in zip(ports, items, strict=True)]
