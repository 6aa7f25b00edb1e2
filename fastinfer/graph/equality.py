"""The test of whether two graphs are the same computation."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

from fastinfer.graph import primitives as p
from fastinfer.graph.graph import toposort
from fastinfer.graph.tensor import Tensor


def are_equal(left: Sequence[Tensor], right: Sequence[Tensor], leaves: Collection[Tensor] = ()) -> bool:
    """Whether each pair is made by the same steps. `leaves` are shared tensors that need no looking into."""
    numbers: dict[Tensor, int] = {}  # equal for equal tensors
    seen: dict[Hashable, int] = {}
    for x in toposort([*left, *right], descend=lambda x: x not in leaves):
        key = x if x in leaves else (_settings(x.op), x.shape, x.dtype, *(numbers[y] for y in x.inputs))
        numbers[x] = seen.setdefault(key, len(seen))
    return [numbers[x] for x in left] == [numbers[x] for x in right]


def _settings(op: p.Primitive) -> Hashable:
    if isinstance(op, p.Constant):
        return op.array.tobytes()
    if isinstance(op, p.UserKernel):  # one that is defined in a function is a new object each time
        return op.function.__code__
    return repr(op)  # a loop compares by its identity, and prints as its length
