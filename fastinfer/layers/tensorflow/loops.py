"""While loops. One becomes a scan if it can, and is otherwise unrolled if its count is known.

A loop has three kinds of variables: those that it hands on unchanged, counters, and all others. Its
condition is a conjunction, of which the terms on counters and sizes give the count. Any other term is
tested in each step, and the variables are held from the step in which it fails.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats.tensorflow.graph import Edge, Function, Node
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import ShapeError, Tensor
from fastinfer.layers.common.fourier import Complex
from fastinfer.layers.operations.sizes import known_values, whole_size
from fastinfer.layers.tensorflow import scans
from fastinfer.layers.tensorflow.assertions import Assertion, asserted, terms_of
from fastinfer.layers.tensorflow.branches import either, run_unless, tensors_in
from fastinfer.layers.tensorflow.kernels import LOOPS, kernel
from fastinfer.layers.tensorflow.lists import Recording, TensorList
from fastinfer.layers.tensorflow.reach import Demand, source_of
from fastinfer.layers.tensorflow.scope import Scope
from fastinfer.layers.tensorflow.steps import ANY_STEP, Steps, progression
from fastinfer.layers.tensorflow.values import Refusal
from fastinfer.lowering.budget import require_table

_LONGEST_UNROLLED = 256


@dataclass
class _Loop:
    scope: Scope
    condition: Function
    body: Function
    initial: list[Any]
    demand: Demand
    counters: dict[int, tuple[Dim, int]]  # by position: the start and the stride
    others: list[int]  # the positions of the variables that change, and are no counters

    @property
    def is_nested(self) -> bool:
        """Also in the step of a built-in recurrent layer, whose cell is being lowered."""
        return self.scope.steps is not None or any(x.loop for x in tensors_in(self.initial))

    def at_step(self, step: Tensor | Dim, others: dict[int, Any]) -> list[Any]:
        """All variables after `step` steps."""
        values = [others.get(i, x) for i, x in enumerate(self.initial)]
        for i, (start, stride) in self.counters.items():
            values[i] = ops.cast(step * stride + start, self.initial[i].dtype)
        return values

    def test(self, values: list[Any], is_running: Tensor | None = None) -> Tensor:
        demand = self.demand._replace(results=frozenset([0]))
        if is_running is None:
            [answer] = self.scope.run(self.condition, values, demand)
        else:
            [answer] = run_unless(self.scope, ~is_running, self.condition, values, demand).results
        if not isinstance(answer, Tensor) or answer.rank:
            raise Refusal("its condition is not a scalar that can be computed")
        return ops.cast(answer, "bool") if is_running is None else ops.cast(answer, "bool") & is_running

    def advance(self, values: list[Any], is_running: Tensor | None) -> dict[int, Any]:
        """The next values of the `others`, as if the loop went on. Only states are held if it does not."""
        scope, demand = self.scope, self.demand._replace(results=frozenset(self.others))
        if is_running is None:
            results = scope.run(self.body, values, demand)
        else:
            outcome = run_unless(scope, ~is_running, self.body, values, demand)
            scope.states = {
                key: either(is_running, outcome.states[key], x) for key, x in scope.states.items()
            }
            results = outcome.results
        return {i: results[i] for i in self.others}


class _Write(NamedTuple):
    """Each step puts `element` into a list, at start + stride * step."""

    element: Tensor
    start: Dim
    stride: int
    grows: bool


@kernel(*LOOPS)
def while_loop(scope: Scope, node: Node, operands: list[Any], demand: Demand) -> list[Any]:
    condition, body = scope.reach.callees(node)
    if scope.reach.assigned(condition) - demand.dropped:
        raise Refusal("its condition assigns a variable")
    changed = [i for i in sorted(demand.results) if not _is_unchanged(body, i)]
    counters = {i: found for i in changed if (found := _counter(body, i, operands))}
    loop = _Loop(
        scope, condition, body, operands, demand, counters, [i for i in changed if i not in counters]
    )
    count, may_stop = _count(loop)
    if not isinstance(count, int) or count > _LONGEST_UNROLLED:
        return _scanned(loop, count, may_stop)
    if not loop.is_nested and count > 1:
        states, assertions = dict(scope.states), list(scope.assertions)
        try:
            return _scanned(loop, count, may_stop)
        except (Refusal, ShapeError, UnsupportedError, ModelFileError):  # the body's own faults recur below
            scope.states, scope.assertions = states, assertions
    return _unrolled(loop, count)


def _is_unchanged(body: Function, i: int) -> bool:
    return source_of(body, body.results[i]) == Edge(body.parameters[i])


def _counter(body: Function, i: int, initial: list[Any]) -> tuple[Dim, int] | None:
    """The start and stride of an integer to which each step adds the same number."""
    x, node = initial[i], body.nodes[source_of(body, body.results[i]).node]
    if not isinstance(x, Tensor) or x.rank or x.dtype not in ("int32", "int64"):
        return None
    if node.op not in ("Add", "AddV2", "Sub") or (start := whole_size(x)) is None:
        return None
    own, other = (source_of(body, edge).node for edge in node.inputs)
    if node.op != "Sub" and other == body.parameters[i]:
        own, other = other, own
    stride = None
    if body.nodes[other].op == "Const":
        stride = body.nodes[other].attributes["value"].tolist()
    elif other in body.parameters and _is_unchanged(body, position := body.parameters.index(other)):
        stride = known_values(initial[position])
    if own != body.parameters[i] or not isinstance(stride, int):
        return None
    return start, -stride if node.op == "Sub" else stride


def _count(loop: _Loop) -> tuple[Dim, bool]:
    """How many steps the loop takes at most, and whether values may stop it earlier."""
    scope = loop.scope
    unknown = {i: _unknown(loop.initial[i]) for i in loop.others}
    before = scope.states, scope.assertions
    scope.states, scope.assertions = {key: _unknown(x) for key, x in scope.states.items()}, []
    try:
        answer, has_assertions = loop.test(loop.at_step(ANY_STEP, unknown)), bool(scope.assertions)
    finally:
        scope.states, scope.assertions = before
    terms = [x for x in terms_of(answer) if known_values(x) is not True]
    counts = [count for x in terms if (count := _steps_while(x)) is not None]
    if not counts:
        raise Refusal(
            "nothing but the values of tensors bounds how long the loop runs. Pass maximum_iterations to it"
        )
    return reduce(dims.minimum, counts), has_assertions or len(counts) < len(terms)


def _unknown(x: Any) -> Any:
    """A stand-in for a later value of a variable."""
    if isinstance(x, TensorList):
        return Recording(x)
    if isinstance(x, Complex):
        return x.map(_unknown)
    return Tensor(p.Input(-1), (), x.shape, x.dtype) if isinstance(x, Tensor) else x


def _steps_while(term: Tensor) -> Dim | None:
    """For how many steps a comparison of counters and sizes holds. None if it is anything else."""
    if known_values(term) is False:
        return 0
    if term.op not in (p.Elementwise("less"), p.Elementwise("less_equal")):
        return None
    left, right = map(whole_size, term.inputs)
    if left is None or right is None:
        return None
    room = progression(right - left - int(term.op == p.Elementwise("less")))
    return None if room is None or room[1] >= 0 else dims.maximum(room[0] // -room[1] + 1, 0)


def _unrolled(loop: _Loop, count: int) -> list[Any]:
    others = {i: loop.initial[i] for i in loop.others}
    is_running: Tensor | None = None
    taken: Tensor | Dim = 0
    for step in range(count + 1):
        values = loop.at_step(step, others)
        # The count holds for the first shapes. A body that changes them may change the condition too.
        answer = loop.test(values, is_running)
        if any(known_values(term) is False for term in terms_of(answer)):
            break
        if step == count:
            raise Refusal("its condition depends on a shape that its body changes")
        if known_values(answer) is not True:
            is_running = answer
        following = loop.advance(values, is_running)
        if is_running is None:
            others, taken = following, taken + 1
        else:
            others = {i: either(is_running, following[i], x) for i, x in others.items()}
            taken = ops.cast(is_running, "int64") + taken
    return loop.at_step(taken, others)


def _scanned(loop: _Loop, count: Dim, may_stop: bool) -> list[Any]:
    scope = loop.scope
    if loop.is_nested:
        raise Refusal(f"of two nested loops, one must have a fixed count of at most {_LONGEST_UNROLLED}")
    require_table(count if isinstance(count, int) else 0)  # of the steps' numbers
    steps, assertions = Steps.of(count), scope.assertions
    states, streams = dict(scope.states), scope.call.walker.noise_streams
    scope.steps, scope.assertions = steps, []
    try:
        carried, following, writes = _step(loop, steps, may_stop)
        if scope.assertions:  # they run only as part of a value that is handed on
            steps.carry(unused := ops.constant(0, "float32"))
            following.append(asserted(unused, scope.assertions))
        is_checked = bool(scope.assertions)
    finally:
        scope.steps, scope.assertions = None, assertions
    if scope.states != states or scope.call.walker.noise_streams != streams:
        raise Refusal("a loop that assigns variables or draws random numbers must have a small, fixed count")

    finals, histories = scans.close(steps, following, [each.element for each in writes.values()])
    if is_checked:
        scope.assertions.append(Assertion(ops.equal(finals[-1], 0), "an assertion in a loop does not hold"))
    results = {i: _holding(loop.initial[i], x) for i, x in zip(carried, finals, strict=False)}
    for (i, write), history in zip(writes.items(), histories, strict=True):
        results[i] = _written(loop.initial[i], write, count, *history)
    return loop.at_step(finals[len(carried)] if may_stop else count, results)


def _step(loop: _Loop, steps: Steps, may_stop: bool) -> tuple[list[int], list[Tensor], dict[int, _Write]]:
    """Lowers the body. The carries are the variables that are tensors, and then the steps taken so far."""
    initial = loop.initial
    if not all(isinstance(initial[i], Tensor | TensorList) for i in loop.others):
        raise Refusal("a loop that changes strings or complex numbers must have a small, fixed count")
    now = {i: steps.carry(x) for i in loop.others if isinstance(x := _held(initial[i]), Tensor)}
    carried = list(now)
    given = {i: _holding(initial[i], now[i]) if i in now else Recording(initial[i]) for i in loop.others}
    values, is_running = loop.at_step(steps.number, given), None
    if may_stop:
        taken = steps.carry(ops.constant(0, "int64"))
        is_running = loop.test(values, ops.equal(taken, steps.number))
    after = loop.advance(values, is_running)
    following = [_same_shape(_held(after[i]), now[i]) for i in carried]
    writes = {i: _write(steps, initial[i], after[i], is_running) for i in loop.others if i not in carried}
    if is_running is not None:
        following = [ops.where(is_running, x, now[i]) for i, x in zip(carried, following, strict=True)]
        following.append(taken + ops.cast(is_running, "int64"))
    return carried, following, writes


def _held(x: Any) -> Any:
    """`keras.ops.scan` keeps each carry as the only element of a list."""
    return x.items[0] if isinstance(x, TensorList) and x.count == 1 and 0 in x.items else x


def _holding(like: Any, x: Tensor) -> Any:
    return replace(like, items={0: x}) if isinstance(like, TensorList) else x


def _same_shape(x: Any, carry: Tensor) -> Tensor:
    """`x` in the shape of `carry`. An open size may stand for a fixed one, as in a model of a fixed batch."""
    refusal = Refusal("a loop that changes the shape of a variable must have a small, fixed count")
    if not isinstance(x, Tensor) or x.rank != carry.rank:
        raise refusal
    for size, wanted in zip(x.shape, carry.shape, strict=True):
        has_moved = dims.surely_at_least(size, wanted + 1) or dims.surely_at_least(wanted, size + 1)
        if has_moved or (size != wanted and dims.symbols_in(size) & dims.symbols_in(wanted)):
            raise refusal
        x = ops.require(x, size, "==", wanted, "a variable of a loop must keep its shape")
    return ops.reshape(x, carry.shape)


def _write(steps: Steps, before: TensorList, after: Any, is_running: Tensor | None) -> _Write:
    if not isinstance(after, Recording) or after.before is not before or after.index is None:
        raise Refusal("a loop replaces a TensorArray, and does not write one element of it")
    assert after.element is not None
    start, stride = steps.progression(after.index) or (0, None)
    if stride is None or abs(stride) > 1:
        raise Refusal("a loop does not write the elements of a TensorArray one after the other")
    if is_running is None:
        return _Write(after.element, start, stride, after.grows)
    if after.grows or not before.is_new or not stride:
        raise Refusal("a loop that values can stop must fill a new TensorArray of a fixed size")
    zero = ops.constant(0, after.element.dtype)  # which is what TensorFlow stacks for a missing element
    return _Write(ops.where(is_running, after.element, zero), start, stride, False)


def _written(before: TensorList, write: _Write, count: Dim, history: Tensor, last: Tensor) -> TensorList:
    """The list after the loop. `history` has the steps along axis 0."""
    if write.stride == 0:
        last = ops.require(last, count, ">=", 1, "a loop that keeps its last result takes no step")
        return before.with_item(write.start, last, write.grows)
    if write.stride < 0:
        return before.with_run(write.start - count + 1, count, ops.flip(history, 0), write.grows)
    return before.with_run(write.start, count, history, write.grows)
