"""The test of whether a graph can be streamed: no step's result may depend on a later step.

Time is axis 1 of every input, and its length is a symbol. Like the test for rows, this one is cautious.
"""

from __future__ import annotations

from enum import Enum, auto

from fastinfer.errors import UnsupportedError
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import BATCH, Dim
from fastinfer.graph.graph import Graph
from fastinfer.graph.rows import keeps_rows_apart
from fastinfer.graph.tensor import Tensor

_NOT_CAUSAL = "it looks ahead, or depends on the length of the sequence or a place in it"
_OPAQUE = "its Numba kernel sees all steps at once, and may look ahead"


class Kind(Enum):
    """The way in which a tensor depends on time."""

    TIMELESS = auto()  # it depends on no input
    STEPS = auto()  # [batch, time, ...]
    FOLDED = auto()  # [batch * time, ...]
    EXTENDED = auto()  # [batch, some earlier steps + time, ...]
    LATEST = auto()  # what holds after the last step
    IN_LOOP = auto()


def kinds_of(graph: Graph) -> dict[Tensor, Kind]:
    """The kind of each tensor. Raises an error that names the first layer that cannot be streamed."""
    analysis = _Analysis({x.shape[1] for x in graph.inputs})
    needed = set(graph.outputs)
    for x in reversed(graph.tensors()):  # the flags of a check may look where they like
        needed.update(
            () if x not in needed or x.is_static else x.inputs[: 1 if isinstance(x.op, p.Check) else None]
        )
    for x in filter(needed.__contains__, graph.tensors()):
        kind = Kind.TIMELESS if x.is_static else analysis.kind_of(x)
        if kind is None or (kind in (Kind.FOLDED, Kind.EXTENDED) and x in graph.outputs):
            raise refusal(x.layers, _OPAQUE if isinstance(x.op, p.UserKernel) else _NOT_CAUSAL)
        analysis.kinds[x] = kind
    for condition in graph.conditions:
        need = condition.requirement
        gap = analysis.at_length(need.left - need.right, dims.symbol("time"))
        if "time" in dims.symbols_in(gap) and not (
            need.relation == ">=" and dims.surely_at_least(dims.substitute(gap, dims.symbol("time"), 1), 0)
        ):
            raise refusal(condition.layers)
    return analysis.kinds


def refusal(layers: tuple[str, ...], reason: str = _NOT_CAUSAL) -> UnsupportedError:
    who = f"layer {layers[0]!r}" if layers else "the model"
    return UnsupportedError(f"{who} cannot be streamed: {reason}")


class _Analysis:
    def __init__(self, lengths: set[Dim]) -> None:
        self._lengths, self._names = lengths, dims.symbols_in(*lengths)
        self.kinds: dict[Tensor, Kind] = {}

    def at_length(self, size: Dim, length: Dim) -> Dim:
        values = {
            name: length if name in self._names else dims.symbol(name) for name in dims.symbols_in(size)
        }
        result: Dim = dims.evaluate(size, values, dims.minimum, dims.maximum)
        return result

    def _varies(self, *sizes: Dim) -> bool:
        return not self._names.isdisjoint(dims.symbols_in(*sizes))

    def _leads(self, x: Tensor) -> Kind | None:
        """The kind that the shape of `x` allows."""
        if x.shape[:1] == (BATCH,) and x.shape[1:2] and x.shape[1] in self._lengths:
            return None if self._varies(*x.shape[2:]) else Kind.STEPS
        is_folded = x.rank and any(x.shape[0] == BATCH * length for length in self._lengths)
        return Kind.FOLDED if is_folded and not self._varies(*x.shape[1:]) else None

    def kind_of(self, x: Tensor) -> Kind | None:
        if isinstance(x.op, p.Check):
            return self.kinds[x.inputs[0]]
        given = {self.kinds[y] for y in x.inputs} - {Kind.TIMELESS}
        match x.op:
            case p.Input():
                return Kind.STEPS
            case p.Current():
                return Kind.IN_LOOP if given == {Kind.STEPS} else None
            case p.Carry():
                return None if given else Kind.IN_LOOP
            case p.History():
                return Kind.EXTENDED
            case p.Final():
                return Kind.LATEST
        if x.loop or isinstance(x.op, p.Scan):
            return Kind.IN_LOOP if given <= {Kind.IN_LOOP} else None
        if (
            not given
            and isinstance(x.op, p.View)
            and x.op.axes[:2] == (None, None)
            and self._leads(x) is Kind.STEPS
        ):
            return None if self._varies(*x.op.start) else Kind.STEPS  # the same at every step
        if given <= {Kind.LATEST}:
            is_free_of_time = not self._varies(*x.shape, *x.op.sizes()) and keeps_rows_apart(x)
            return (given.pop() if given else Kind.TIMELESS) if is_free_of_time else None
        if given == {Kind.EXTENDED}:
            return Kind.STEPS if self._leads(x) is Kind.STEPS and self._slides(x) else None
        if given == {Kind.FOLDED}:
            return self._of_folded(x)
        return self._of_steps(x) if given == {Kind.STEPS} else None

    def _slides(self, x: Tensor) -> bool:
        """Whether step t reads only the earlier steps and step t of its extended operand."""
        if isinstance(x.op, p.Conv):
            return x.op.strides[0] == 1 and x.inputs[1].is_static
        if not isinstance(x.op, p.View) or self._varies(*x.op.start):
            return False
        return (x.op.axes[:2], x.op.steps[:2]) == ((0, 1), (1, 1)) and 0 not in x.op.axes[2:]

    def _of_folded(self, x: Tensor) -> Kind | None:
        if isinstance(x.op, p.Reshape):
            return self._leads(x)
        is_stepwise = (
            self._leads(x) is Kind.FOLDED and keeps_rows_apart(x) and not self._varies(*x.op.sizes())
        )
        return Kind.FOLDED if is_stepwise else None

    def _of_steps(self, x: Tensor) -> Kind | None:
        source = x.inputs[0]
        match x.op:
            case p.Reshape():
                return self._leads(x)
            case p.Pad(before, _) if before[1] != 0 and isinstance(before[1], int):
                is_causal = x.shape[:2] == (BATCH, source.shape[1] + before[1])
                return Kind.EXTENDED if is_causal and not self._varies(*x.shape[2:], *before) else None
            case p.View(start, axes, _) if start[1] == source.shape[1] - 1:
                is_still = all(size == 1 for axis, size in zip(axes, x.shape, strict=True) if axis == 1)
                is_plain = not self._varies(*x.shape, *start[2:]) and keeps_rows_apart(x)
                return Kind.LATEST if is_still and is_plain else None
        return Kind.STEPS if self._leads(x) is Kind.STEPS and self._is_stepwise(x) else None

    def _is_stepwise(self, x: Tensor) -> bool:
        timed = [y.shape if self.kinds[y] is Kind.STEPS else None for y in x.inputs]
        return not self._varies(*x.op.sizes()) and all(x.op.keeps_axis(i, x.shape, timed) for i in (0, 1))
