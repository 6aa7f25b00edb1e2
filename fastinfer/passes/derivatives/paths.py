"""The paths along which some tensors change others. One through an unknown derivative is refused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from fastinfer.errors import UnsupportedError
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import failure, toposort
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.derivatives.rules import RULES, operands_that_count

OF_LOOPS = (p.Current, p.Carry, p.Scan, p.History, p.Final)


def between(sources: Collection[Tensor], results: Collection[Tensor]) -> set[Tensor]:
    """The tensors on a path from a source to a result. A path may go round a loop any number of times."""
    scans = [x for x in toposort(results) if isinstance(x.op, p.Scan)]
    following = {carry: value for scan in scans for carry, value in scan.carries()}

    def read_by(y: Tensor) -> Iterable[Tensor]:
        return (*y.inputs, following[y]) if y in following else y.inputs

    def changed_by(y: Tensor) -> Iterable[Tensor]:
        if not y.is_float:
            return ()
        if isinstance(y.op, p.History | p.Final):
            return [y.inputs[0].inputs[y.op.index]]
        if y in following:
            return read_by(y)
        if not _is_known(
            y
        ):  # it may have a slope even by what it rounds, as a straight-through estimator does
            return [x for x in _reached(y.inputs, read_by) if x in sources]
        return [y.inputs[i] for i in operands_that_count(y)]

    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    upstream = _reached(results, changed_by)
    for y in upstream:
        for x in changed_by(y):
            readers[x].append(y)
    found = _reached([x for x in sources if x in upstream], readers.__getitem__)
    for y in toposort(results):
        if y in found and y.inputs and not _is_known(y):
            raise _refusal(y)
    return found


def _is_known(y: Tensor) -> bool:
    return type(y.op) in RULES or isinstance(y.op, OF_LOOPS)


def _reached(roots: Iterable[Tensor], neighbours: Callable[[Tensor], Iterable[Tensor]]) -> set[Tensor]:
    found = set(roots)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def _refusal(y: Tensor) -> UnsupportedError:
    match y.op:
        case p.Opaque(what):
            name = what
        case p.UserKernel(function):
            name = f"the kernel {function.__name__}"
        case _:
            name = f"the primitive {type(y.op).__name__}"
    return UnsupportedError(failure(y.layers, f"fastinfer has no derivative for {name}"))
