"""The graph for one piece of a sequence: what it needs of earlier pieces comes in as further inputs.

Recurrent states and the histories of convolutions go out again as further outputs. Attention's keys and
values are appended to their caches in place. Positions count on from the steps that came before.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import BATCH, Dim
from fastinfer.graph.graph import Condition, Graph, label, toposort
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.appending import Append
from fastinfer.passes.attention import Attention, applied, spelled_out, with_attention
from fastinfer.passes.causality import Kind, kinds_of, refusal
from fastinfer.passes.guards import Guards
from fastinfer.passes.mask_bounds import is_always
from fastinfer.passes.recognize import recognize
from fastinfer.passes.simplify import lift_requirements, share_equal, simplify
from fastinfer.util.record import Record

TOTAL = dims.symbol("total")  # the steps so far, with those of this piece
_SEES_NOTHING = "a step whose mask hides every key attends to later steps too, so it cannot be streamed"


class Streamed(Record):
    """A graph from the model's inputs, the states and the caches, to its outputs and the states.

    If it `counts_steps`, it takes one more array, of the shape [batch, total, 0].
    """

    graph: Graph
    initial: tuple[Tensor, ...]  # of each state. They depend on nothing but weights and the batch size
    caches: tuple[Tensor, ...]  # each has one open size beside the batch, which is its capacity
    counts_steps: bool
    limits: tuple[Condition, ...]  # on the total, such as the number of learned positions
    has_steps: tuple[bool, ...]  # for each of the model's outputs: whether it has a time axis


def streamed(graph: Graph) -> Streamed:
    guards = Guards(())
    graph = share_equal(simplify(recognize(lift_requirements(graph), guards), guards), guards)
    lengths = {x.shape[1] for x in graph.inputs}
    graph = with_attention(graph, lambda y: y.inputs[1].shape[-2] in lengths) or graph
    graph = _within_tables(share_equal(graph, guards), lengths)
    piece = _Piece(graph, lengths)
    outputs = graph.rebuild(piece.rule).outputs
    limits = tuple(each for x in graph.conditions if (each := piece.on_total(x)) is not None)
    own = [*piece.states.values(), *(x.inputs[0] for x in piece.appended.values())]
    if counts_steps := piece.counts_steps or bool(limits):
        own.append(Tensor(p.Input(-1), (), (BATCH, TOTAL, 0), "uint8"))
    numbered = {x: replace(x, op=p.Input(i)) for i, x in enumerate(own, len(graph.inputs))}
    result = Graph(
        (*graph.inputs, *numbered.values()),
        (*outputs, *map(piece.following.__getitem__, piece.states)),
        conditions=(*graph.conditions, *limits),
    ).rebuild(lambda _, original: numbered.get(original))
    has_steps = tuple(piece.kinds[y] is Kind.STEPS for y in graph.outputs)
    caches = tuple(x.inputs[0] for x in piece.appended.values())
    return Streamed(result, tuple(piece.initial), caches, counts_steps, limits, has_steps)


def _within_tables(graph: Graph, lengths: set[Dim]) -> Graph:
    """`table[:length]` has min(length, rows) rows. This makes that the length, and the rest a condition."""
    ends = {
        (length, x.inputs[0].shape[axis]): x.layers
        for x in graph.tensors()
        if isinstance(x.op, p.View) and x.inputs[0].is_static
        for axis, size in zip(x.op.axes, x.shape, strict=True)
        for length in lengths
        if axis is not None and size == dims.minimum(length, x.inputs[0].shape[axis]) != length
    }

    def smaller(a: Dim, b: Dim) -> Dim:
        return a if (a, b) in ends else b if (b, a) in ends else dims.minimum(a, b)

    def resized(size: Dim) -> Dim:
        result: Dim = dims.evaluate(
            size, {x: dims.symbol(x) for x in dims.symbols_in(size)}, smaller, dims.maximum
        )
        return result

    message = "it has learned no more positions"
    conditions = [Condition(p.Require(rows, ">=", length, message), x) for (length, rows), x in ends.items()]
    conditions += [_with_sizes(x, resized) for x in graph.conditions]
    return replace(_resized(graph, resized), conditions=tuple(conditions)) if ends else graph


def _resized(graph: Graph, resized: Callable[[Dim], Dim]) -> Graph:
    return graph.rebuild(lambda x, _: replace(x, shape=tuple(map(resized, x.shape))))


def _with_sizes(condition: Condition, resized: Callable[[Dim], Dim]) -> Condition:
    need = condition.requirement
    return replace(condition, requirement=replace(need, left=resized(need.left), right=resized(need.right)))


class _Piece:
    """Rewrites the tensors of a graph one by one, and gathers the inputs and outputs that this takes."""

    def __init__(self, graph: Graph, lengths: set[Dim]) -> None:
        self.kinds, self._lengths = kinds_of(graph), lengths
        self.states: dict[Tensor, Tensor] = {}  # an input for each carry and each causal padding
        self.initial: list[Tensor] = []
        self.following: dict[Tensor, Tensor] = {}
        self.appended: dict[Tensor, Tensor] = {}  # by what is appended
        self.counts_steps = False

    def on_total(self, condition: Condition) -> Condition | None:
        """The condition for the whole sequence, if it may fail there while it holds for each piece."""
        whole = _with_sizes(condition, self._at_total)
        gap = whole.requirement.left - whole.requirement.right
        return whole if str(TOTAL) in dims.symbols_in(gap) and not dims.surely_at_least(gap, 0) else None

    def _at_total(self, size: Dim) -> Dim:
        for length in self._lengths:
            assert isinstance(length, dims.Symbolic)
            size = dims.substitute(size, length, TOTAL)
        return size

    def rule(self, x: Tensor, original: Tensor) -> Tensor | None:
        kind = self.kinds.get(original)
        match x.op:
            case p.Carry():
                return replace(x, inputs=(self._new_state(original, x.inputs[0]),))
            case p.Scan():
                for index, (carry, _) in enumerate(original.carries()):
                    self.following[carry] = Tensor(p.Final(index), (x,), carry.shape, carry.dtype, x.layers)
            case p.Pad() if kind is Kind.EXTENDED:
                return self._extended(x, x.op, original)
            case p.Arange(start) if kind is Kind.STEPS:
                return replace(x, op=p.Arange(start + self._past(x.shape[0])))
            case p.View() if kind is Kind.STEPS and self.kinds[original.inputs[0]] is Kind.TIMELESS:
                return self._moved_on(x, x.op)
            case Attention() if kind is Kind.STEPS:
                return self._attention(x, x.op, original)
            case Attention():
                return spelled_out(x.op, *x.inputs)
        return None

    def _past(self, length: Dim) -> Dim:
        self.counts_steps = True
        return TOTAL - length

    def _new_state(self, original: Tensor, first: Tensor) -> Tensor:
        if first.shape[0] != BATCH or dims.symbols_in(*first.shape[1:]):
            raise refusal(original.layers)
        self.initial.append(first)
        self.states[original] = Tensor(p.Input(-1), (), first.shape, first.dtype, original.layers)
        return self.states[original]

    def _extended(self, x: Tensor, op: p.Pad, original: Tensor) -> Tensor:
        """A causal padding, which the last steps of the piece before take the place of."""
        (source,), (_, kept, *before) = x.inputs, op.before
        if source.shape[2:] != x.shape[2:]:
            source = replace(x, op=p.Pad((0, 0, *before), op.value), shape=source.shape[:2] + x.shape[2:])
        past = self._new_state(original, ops.full((BATCH, kept, *x.shape[2:]), op.value, x.dtype))
        joined, whole = ops.concat([past, source], 1), [(i, 1, n) for i, n in enumerate(past.shape)]
        self.following[original] = view(joined, [0, source.shape[1], *[0] * len(before)], whole)
        label([self.following[original]], x.layers)
        return joined

    def _moved_on(self, x: Tensor, op: p.View) -> Tensor:
        """A slice of a table, such as learned positions."""
        start = list(op.start)
        for axis, step, size in zip(op.axes, op.steps, x.shape, strict=True):
            if axis is not None and size in self._lengths:
                start[axis] += step * self._past(size)
        return replace(x, op=replace(op, start=tuple(start)))

    def _attention(self, x: Tensor, op: Attention, original: Tensor) -> Tensor:
        queries, keys, values, *terms = x.inputs
        for i, term in enumerate(original.inputs[3:]):
            if term.shape[-1] != 1:
                terms[i] = self._of_all_steps(terms[i], term)
        y = spelled_out(op, queries, self._cached(keys, x.rank - 2), self._cached(values, x.rank - 2), *terms)
        assert op.hidden
        if op.zeroed is None and not is_always(op.hidden, original.inputs[3:], False, False):
            y = ops.check(y, ops.reduce("min", applied(op.hidden, [queries, *terms]), [-1]), _SEES_NOTHING)
        return y

    def _of_all_steps(self, term: Tensor, original: Tensor) -> Tensor:
        """A term along the keys. One that only depends on their positions needs no cache."""
        if any(isinstance(x.op, p.Input) for x in toposort([original])):
            return self._cached(term, term.rank - 1)
        return _resized(Graph((), (original,)), self._at_total).outputs[0]

    def _cached(self, x: Tensor, axis: int) -> Tensor:
        if x not in self.appended:
            new = ops.broadcast_to(x, (BATCH, *x.shape[1:]))
            if not axis or dims.symbols_in(*x.shape[1:axis], *x.shape[axis + 1 :]):
                raise refusal(x.layers, "only the number of its steps may be open")
            capacity, self.counts_steps = dims.symbol(f"capacity{len(self.appended)}"), True
            shapes = [(*new.shape[:axis], size, *x.shape[axis + 1 :]) for size in (capacity, TOTAL)]
            cache = Tensor(p.Input(-1), (), shapes[0], x.dtype, x.layers)
            new = ops.require(new, capacity, ">=", TOTAL, "the cache is full")
            self.appended[x] = Tensor(Append(axis), (cache, new), shapes[1], x.dtype, x.layers)
        return self.appended[x]
