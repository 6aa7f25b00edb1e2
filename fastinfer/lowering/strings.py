"""Layers that only rearrange strings, such as a slice or a Concatenate before a lookup.

The layer is lowered as usual, on integers that stand for the strings. If it only moves them about, then at
each call the same moves on their positions tell which string goes where.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import toposort
from fastinfer.graph.oracle import Oracle
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.feeds import Text


class _Rearranged(Text):
    positions: Tensor = field(kw_only=True)


class StandIns:
    """Turns the strings of one model into tensors for a lowering, and its results back."""

    def __init__(self) -> None:
        self._inputs: dict[Tensor, Text] = {}

    def tensor_for(self, text: Text) -> Tensor:
        if isinstance(text, _Rearranged):
            return text.positions
        stand_in = Tensor(p.Input(len(self._inputs)), (), text.shape, "int64", (text.name,))
        self._inputs[stand_in] = text
        return stand_in

    def value_of(self, call: LayerCall, result: Tensor) -> Tensor | Text:
        """`result` itself if it holds no strings, as the shape of some does."""
        steps, holds_strings = toposort([result]), set[Tensor]()
        for x in steps:
            moved = x.inputs[:1] if isinstance(x.op, p.Gather) else x.inputs
            if x in self._inputs or not holds_strings.isdisjoint(x.inputs):
                is_move = isinstance(x.op, p.Input | p.View | p.Reshape | p.Concat | p.Gather | p.Require)
                if not is_move or [y for y in x.inputs if y in holds_strings] != list(moved):
                    raise refusal(call)
                holds_strings.add(x)
        if not holds_strings:
            return result
        sources = {x: self._inputs[x] for x in steps if x in self._inputs}
        known = dims.symbols_in(*(size for x in sources for size in x.shape))
        for x in steps:
            is_foreign = isinstance(x.op, p.Input | p.Weight | p.State) and x not in sources
            if is_foreign or not dims.symbols_in(*x.shape, *x.op.sizes()) <= known:
                raise call.unsupported("how it arranges strings depends on other inputs, or on weights")
        name = next(iter(sources.values())).name
        return _Rearranged(name, result.shape, partial(_read, sources, result), positions=result)


def refusal(call: LayerCall) -> Exception:
    return call.unsupported(
        "it computes with strings, which can only be rearranged, looked up, hashed or vectorized"
    )


def _read(sources: dict[Tensor, Text], positions: Tensor, given: Sequence[Any]) -> NDArray[np.object_]:
    arrays = [text.read(given) for text in sources.values()]
    numbered: Any = {}  # by the index of each stand-in
    symbols, first = dict[str, int](), 0
    for x, array in zip(sources, arrays, strict=True):
        assert isinstance(x.op, p.Input)
        numbered[x.op.index] = np.arange(first, first + array.size).reshape(array.shape)
        symbols |= dict(zip(map(str, x.shape), array.shape, strict=True))
        first += array.size
    picks = next(Oracle(inputs=numbered, symbols=symbols).values([positions]))
    return np.asarray(np.concatenate([array.ravel() for array in arrays])[picks], object)
