"""The test of whether a graph can be streamed: no step's result may depend on a later step.

Time is axis 1 of every input and output, and its length is a symbol. When in doubt, the test says no.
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
from fastinfer.passes.attention import Attention
from fastinfer.passes.mask_bounds import is_always

_NOT_CAUSAL = "it looks ahead, or depends on the length of the sequence"
_OPAQUE = "its Numba kernel sees all steps at once, and may look ahead"


class Kind(Enum):
    """The way in which a tensor depends on time."""

    TIMELESS = auto()  # it depends on no input
    STEPS = auto()  # one axis is time, and no other depends on it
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
        is_presentable = kind in (Kind.TIMELESS, Kind.LATEST) or (kind is Kind.STEPS and analysis.is_usual(x))
        if kind is None or (not is_presentable and x in graph.outputs):
            raise refusal(x.layers, _OPAQUE if isinstance(x.op, p.UserKernel) else _NOT_CAUSAL)
        analysis.kinds[x] = kind
    for condition in graph.conditions:  # a stream tests them on its length so far, which starts at 1
        need = condition.requirement
        gap = analysis.at_length(need.left - need.right, dims.symbol("time"))
        at_first = dims.substitute(gap, dims.symbol("time"), 1)
        if "time" in dims.symbols_in(gap) and not (
            need.relation == ">=" and dims.surely_at_least(at_first, 0)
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

    def is_usual(self, x: Tensor) -> bool:
        """Whether `x` is [batch, time, ...]."""
        return x.shape[:1] == (BATCH,) and self._time_axis(x) == 1

    def _time_axis(self, x: Tensor) -> int | None:
        axes = [axis for axis, size in enumerate(x.shape) if self._varies(size)]
        return axes[0] if len(axes) == 1 and x.shape[axes[0]] in self._lengths else None

    def _leads(self, x: Tensor) -> Kind | None:
        """The kind that the shape of `x` allows."""
        if self._time_axis(x) is not None:
            return Kind.STEPS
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
                return Kind.IN_LOOP if given == {Kind.STEPS} and self.is_usual(x.inputs[0]) else None
            case p.Carry():
                return None if given else Kind.IN_LOOP
            case p.History():
                return Kind.EXTENDED
            case p.Final():
                return Kind.LATEST
        if x.loop or isinstance(x.op, p.Scan):
            return Kind.IN_LOOP if given <= {Kind.IN_LOOP} else None
        if not given and isinstance(x.op, p.View | p.Arange) and self._leads(x) is Kind.STEPS:
            return None if self._varies(*x.op.sizes()) else Kind.STEPS  # from its position, if from anything
        if given <= {Kind.LATEST}:
            is_free_of_time = not self._varies(*x.shape, *x.op.sizes()) and keeps_rows_apart(x)
            return (given.pop() if given else Kind.TIMELESS) if is_free_of_time else None
        if given == {Kind.EXTENDED}:
            return Kind.STEPS if self._slides(x) else None
        if given == {Kind.FOLDED}:
            return self._of_folded(x)
        return self._of_steps(x) if given == {Kind.STEPS} else None

    def _slides(self, x: Tensor) -> bool:
        """Whether step t reads only the earlier steps and step t of its extended operand."""
        if isinstance(x.op, p.Conv):
            return self.is_usual(x) and x.op.strides[0] == 1 and x.inputs[1].is_static
        if not isinstance(x.op, p.View) or self._varies(*x.op.start) or (axis := self._time_axis(x)) is None:
            return False
        return (x.op.axes[axis], x.op.steps[axis]) == (1, 1)

    def _of_folded(self, x: Tensor) -> Kind | None:
        if isinstance(x.op, p.Reshape):
            return self._leads(x) if self._time_axis(x) is None or self.is_usual(x) else None
        is_stepwise = (
            self._leads(x) is Kind.FOLDED and keeps_rows_apart(x) and not self._varies(*x.op.sizes())
        )
        return Kind.FOLDED if is_stepwise else None

    def _of_steps(self, x: Tensor) -> Kind | None:
        source, axis = x.inputs[0], self._time_axis(x)
        match x.op:
            case p.Reshape() if axis is None:
                return self._leads(x) if self.is_usual(source) else None
            case p.Pad(before, _) if self.is_usual(source) and before[1] != 0 and isinstance(before[1], int):
                is_causal = x.shape[:2] == (BATCH, source.shape[1] + before[1])
                return Kind.EXTENDED if is_causal and not self._varies(*x.shape[2:], *before) else None
            case p.View(start, axes, _) if self.is_usual(source) and start[1] == source.shape[1] - 1:
                is_still = all(size == 1 for axis, size in zip(axes, x.shape, strict=True) if axis == 1)
                is_plain = not self._varies(*x.shape, *start[2:]) and keeps_rows_apart(x)
                return Kind.LATEST if is_still and is_plain else None
        is_stepwise = axis is not None and not self._varies(*x.op.sizes()) and self._is_stepwise(x, axis)
        return Kind.STEPS if is_stepwise else None

    def _is_stepwise(self, x: Tensor, axis: int) -> bool:
        """Whether step t reads only step t of its operands; or, in an attention, no later step."""
        axes = [self._time_axis(y) for y in x.inputs]
        match x.op:
            case p.Elementwise():
                return True
            case p.Reshape():
                return dims.size(x.shape[:axis]) == dims.size(x.inputs[0].shape[: axes[0]])
            case p.View(start, sources, steps):
                moving = [i for i, source in enumerate(sources) if source == axes[0] and x.shape[i] != 1]
                return moving == [axis] and (start[axes[0] or 0], steps[axis]) == (0, 1)
            case Attention(hidden=hidden):
                is_of_one_sequence = axes[:3] == [x.rank - 2] * 3 and set(axes) <= {
                    None,
                    x.rank - 2,
                    x.rank - 1,
                }
                return (
                    is_of_one_sequence and hidden is not None and is_always(hidden, x.inputs[3:], True, True)
                )
        timed = [None if own is None else y.shape for own, y in zip(axes, x.inputs, strict=True)]
        return set(axes) <= {None, axis} and x.op.keeps_axis(axis, x.shape, timed)
