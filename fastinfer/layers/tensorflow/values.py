"""What flows along the edges of a TensorFlow graph, besides `Tensor`, `Complex` and `Text`.

A constant of strings is a NumPy array of `bytes` objects.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from fastinfer.graph import primitives as p
from fastinfer.graph.graph import toposort
from fastinfer.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Variable:
    """The handle of a variable. An assignment to it is refused, unless one of the switches is on."""

    tensor: Tensor
    is_state: bool = False  # it starts as `tensor`, and keeps what is assigned from one call to the next
    drops_writes: bool = False  # assignments are left out, so its value may serve only as a seed
    resumes: NDArray[Any] | None = None  # a state's value when it was saved, which holds until it is reset


@dataclass(frozen=True, eq=False)
class Table:
    """The handle of a lookup table. Strings are `bytes` objects."""

    keys: NDArray[Any]
    values: NDArray[Any]


class Absorbing:
    """A value that is never computed. Whatever a node makes from one is the same value again."""


class Untaken(Absorbing):
    """The output of a `Switch` that its constant predicate does not choose."""


@dataclass(eq=False)
class Changing(Absorbing):
    """One reading of a variable whose assignments are dropped: it would differ at each call."""

    has_seeded: bool = False


class Refusal(Exception):
    """Why a node cannot be lowered. `Scope` adds the names of the layer and the node."""


def rebuilt(
    roots: Iterable[Tensor], is_inside: Callable[[Tensor], bool], rule: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """`Graph.rebuild` for a part of a graph. `rule` also sees the tensors that border on that part."""
    roots = list(roots)
    new: dict[Tensor, Tensor] = {}
    for x in toposort(roots, is_inside):
        inputs = tuple(new[y] for y in x.inputs) if is_inside(x) else x.inputs
        new[x] = rule(x if inputs == x.inputs else replace(x, inputs=inputs))
    return [new[x] for x in roots]


def fill_value(x: Tensor) -> float | None:
    """The one number of which `x` is a broadcast, if it is."""
    while isinstance(x.op, p.View | p.Reshape | p.Require):
        x = x.inputs[0]
    return x.op.array.item() if isinstance(x.op, p.Constant) and x.op.array.size == 1 else None
