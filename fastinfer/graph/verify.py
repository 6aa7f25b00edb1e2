"""Checks that a graph is well formed. FASTINFER_DEBUG=verify does so after every pass, as the tests do."""

from __future__ import annotations

from collections.abc import Iterator

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.formula import COMPARISONS, Term
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import DTYPES, Tensor

Rules = Iterator[tuple[bool, str]]  # whether each rule holds, and what is wrong if it does not


class MalformedGraph(AssertionError):
    """A fault in a lowering or a pass, and never in the user's model."""


def verify(graph: Graph, stage: str = "graph") -> None:
    """Raises `MalformedGraph` for the first tensor that breaks a rule."""
    known = dims.symbols_in(dims.BATCH, dims.DRAW, *(size for x in graph.inputs for size in x.shape))
    results = {*graph.outputs, *graph.updates}
    for x in graph.tensors():
        for rules in (_of_any_tensor(x, known, x in results), _of_leaf(x, graph), _of_primitive(x)):
            if problem := next((problem for holds, problem in rules if not holds), None):
                raise MalformedGraph(f"{stage}: {x} of {list(x.inputs)} in {list(x.layers)}: {problem}")


def _of_any_tensor(x: Tensor, known: set[str], is_result: bool) -> Rules:
    yield x.dtype in DTYPES, "its dtype is unknown"
    yield all(isinstance(size, dims.Symbolic) or size >= 0 for size in x.shape), "a size is negative"
    unbound = dims.symbols_in(*x.shape, *x.op.sizes()) - known - {str(x.loop.step) if x.loop else ""}
    yield not unbound, f"no input gives a value to {sorted(unbound)}"
    loop = x.op.loop if isinstance(x.op, p.Scan) else x.loop
    yield all(y.loop in (None, loop) for y in x.inputs), "it reads from the body of another loop"
    yield not (is_result and x.loop), "it is a result, but lies in the body of a loop"


def _of_leaf(x: Tensor, graph: Graph) -> Rules:
    if isinstance(x.op, p.Input | p.State):
        declared = (graph.inputs if isinstance(x.op, p.Input) else graph.updates)[x.op.index :]
        yield bool(declared) and _alike(x, declared[0]), "the graph does not declare it so"


def _of_primitive(x: Tensor) -> Rules:
    shapes = [y.shape for y in x.inputs]
    if isinstance(x.op, p.Fused):
        core, arity, terms = x.op.core, x.op.arity, x.op.formula.terms
        given = [terms[0].dtype] * bool(core) + [y.dtype for y in x.inputs[arity:]]
        read = {term.value: term.dtype for term in terms if term.function == "operand"}
        yield read == dict(enumerate(given)), "its formula reads other operands than it has"
        for i, term in enumerate(terms):
            yield all(0 <= j < i for j in term.arguments), "its formula reads a term before computing it"
            yield _is_well_typed(term, [terms[j].dtype for j in term.arguments]), f"{term} mixes dtypes"
        yield terms[-1].dtype == x.dtype, "its formula gives another dtype"
        yield all(_broadcasts(each, x.shape) for each in shapes[arity:]), "an operand does not broadcast"
        yield core is None or _shape_follows(core, x.shape, shapes[:arity]), "its shape does not follow"
        return
    yield _shape_follows(x.op, x.shape, shapes), "its shape does not follow from its operands'"
    match x.op:
        case p.Elementwise(function):
            yield _is_well_typed(Term(function, x.dtype), [y.dtype for y in x.inputs]), "it mixes dtypes"
        case p.Reshape() | p.View() | p.Pad() | p.Concat() | p.Current() | p.Carry() | p.Require():
            yield all(y.dtype == x.dtype for y in x.inputs), "it changes the dtype"
        case p.Precompute():
            yield x.is_static, "it cannot be computed at load time"
        case p.Scan(loop):
            for i, (carry, following) in enumerate(x.carries()):
                yield carry.op == p.Carry(loop, i), "its carries are out of order"
                yield _alike(carry, following), "a carry changes its shape or dtype"
        case p.History(index) | p.Final(index):
            yield isinstance(x.inputs[0].op, p.Scan) and 2 * index < len(x.inputs[0].inputs), "no such carry"


def _shape_follows(op: p.Primitive, shape: Shape, operands: list[Shape]) -> bool:
    match op, operands:
        case p.Reshape(), [source]:
            first = int(shape[:1] == source[:1] == (dims.BATCH,))
            return _may_equal((dims.size(shape[first:]),), (dims.size(source[first:]),))
        case p.View() as view, [source]:
            has_all_axes = len(view.start) == len(source) and len(view.axes) == len(shape)
            return has_all_axes and _stays_inside(view, shape, source)
        case p.Concat(axis), _:
            joined = sum(each[axis] for each in operands)
            return all(_may_equal(shape, (*each[:axis], joined, *each[axis + 1 :])) for each in operands)
        case p.Pad(before, _), [source]:
            ends = [a + b for a, b in zip(before, source, strict=False)]
            return len(before) == len(source) == len(shape) and not any(map(_exceeds, ends, shape))
        case p.Elementwise(), _:
            return all(_broadcasts(each, shape) for each in operands)
        case p.MatMul(), [a, b, *_]:
            return _may_equal((*a[-2:], b[-1]), (*shape[-2:-1], b[-2], shape[-1]))
        case p.Conv(_, _, groups), [x, kernel, *_]:
            return _may_equal((x[0], x[-1], kernel[-1]), (shape[0], kernel[-2] * groups, shape[-1]))
        case p.Reduce(_, count), [source]:
            return _may_equal(shape, source[:-count])
        case p.RowWise() | p.SearchSorted() | p.Require() | p.Check() | p.Carry(), [source, *_]:
            return _may_equal(shape, source)
    return True


def _stays_inside(view: p.View, shape: Shape, source: Shape) -> bool:
    for axis, first in enumerate(view.start):
        moves = [
            (step, size) for at, step, size in zip(view.axes, view.steps, shape, strict=True) if at == axis
        ]
        lowest = first + sum(step * (size - 1) for step, size in moves if step < 0)
        highest = first + sum(step * (size - 1) for step, size in moves if step > 0)
        if 0 not in shape and (_exceeds(0, lowest) or _exceeds(highest + 1, source[axis])):
            return False
    return True


def _is_well_typed(term: Term, dtypes: list[str]) -> bool:
    if term.function in ("operand", "constant", "cast", "to_bfloat16"):
        return True
    if term.function in COMPARISONS:
        return term.dtype == "bool" and len(set(dtypes)) == 1
    return dtypes == (
        ["bool", term.dtype, term.dtype] if term.function == "where" else [term.dtype] * len(dtypes)
    )


def _alike(x: Tensor, y: Tensor) -> bool:
    return x.dtype == y.dtype and _may_equal(x.shape, y.shape)


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(a == 1 or _may_equal((a,), (b,)) for a, b in pairs)


def _may_equal(a: Shape, b: Shape) -> bool:
    """Whether two shapes can be equal. A condition of the graph may make two different symbols so."""
    return len(a) == len(b) and not any(_exceeds(x, y) or _exceeds(y, x) for x, y in zip(a, b, strict=True))


def _exceeds(a: Dim, b: Dim) -> bool:
    """Whether `a` is larger by a fixed amount. Sizes that vary are left to the graph's conditions."""
    return isinstance(gap := a - b, int) and gap > 0
