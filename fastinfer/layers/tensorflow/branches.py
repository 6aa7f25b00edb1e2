"""If and Case. Unless the choice is a constant, every branch is computed and one result is kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastinfer.formats.tensorflow.graph import Function, Node
from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import toposort
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.fourier import Complex
from fastinfer.layers.operations.sizes import known_values
from fastinfer.layers.tensorflow.assertions import Assertion
from fastinfer.layers.tensorflow.kernels import BRANCHES, kernel
from fastinfer.layers.tensorflow.lists import Recording, TensorList
from fastinfer.layers.tensorflow.reach import Demand
from fastinfer.layers.tensorflow.scope import Scope
from fastinfer.layers.tensorflow.values import Refusal, Untaken, Variable, rebuilt


@dataclass
class Outcome:
    results: list[Any]
    states: dict[Variable, Tensor]
    has_requirements: bool  # on sizes, which are tested whether or not it is skipped


@kernel(*BRANCHES)
def branch(scope: Scope, node: Node, operands: list[Any], demand: Demand) -> list[Any]:
    selector, *arguments = operands
    functions, demand = scope.reach.callees(node), demand.after_selector()
    if not isinstance(selector, Tensor) or selector.rank:
        raise Refusal("its condition is not a scalar that can be computed")
    is_if, known = node.op.endswith("If"), known_values(selector)
    if known is not None:
        chosen = int(not known) if is_if else known if 0 <= known < len(functions) else -1
        return scope.run(functions[chosen], arguments, demand)
    if is_if:
        skips = [~ops.cast(selector, "bool"), ops.cast(selector, "bool")]
    else:  # the last branch also serves any index that is out of range
        last = len(functions) - 1
        skips = [*(ops.not_equal(selector, i) for i in range(last)), (selector >= 0) & (selector < last)]
    outcomes = [
        run_unless(scope, skip, f, arguments, demand) for skip, f in zip(skips, functions, strict=True)
    ]
    sources = (p.Input, p.Weight, p.State, p.Current, p.Carry)
    if any(each.has_requirements for each in outcomes) and not any(
        isinstance(x.op, sources) for x in toposort([selector])
    ):
        raise Refusal("it branches on a size that the model leaves open")
    results, states = outcomes[-1].results, outcomes[-1].states
    for skip, each in zip(skips[:-1], outcomes[:-1], strict=True):
        results = [either(skip, x, y) for x, y in zip(results, each.results, strict=True)]
        states = {key: either(skip, x, each.states[key]) for key, x in states.items()}
    scope.states = states
    return results


def run_unless(
    scope: Scope, skipped: Tensor, function: Function, arguments: Sequence[Any], demand: Demand
) -> Outcome:
    """Runs a function whose checks and assertions cannot fail where `skipped` is true."""
    before = scope.states, scope.assertions, scope.is_certain
    earlier = set(toposort(tensors_in([skipped, *arguments, *scope.states.values()])))
    scope.states, scope.assertions, scope.is_certain = dict(scope.states), [], False
    try:
        results, states, assertions = scope.run(function, arguments, demand), scope.states, scope.assertions
    finally:
        scope.states, scope.assertions, scope.is_certain = before

    def is_own(x: Tensor) -> bool:
        return x not in earlier and not (isinstance(x.op, p.Current) and scope.steps)

    def silenced(x: Tensor) -> Tensor:
        is_check = isinstance(x.op, p.Check) and is_own(x)
        return replace(x, inputs=(x.inputs[0], x.inputs[1] & ~skipped)) if is_check else x

    roots = tensors_in([*results, *states.values(), *(each.condition for each in assertions)])
    new = dict(zip(roots, rebuilt(roots, is_own, silenced), strict=True))
    for condition, message in assertions:  # TensorFlow wraps an Assert in a branch on its own condition
        held = condition if condition is skipped else new[condition] | skipped
        scope.assertions.append(Assertion(held, message))
    return Outcome(
        [_with_tensors(x, new) for x in results],
        {key: new[x] for key, x in states.items()},
        any(isinstance(x.op, p.Require) and is_own(x) for x in toposort(roots, is_own)),
    )


def either(condition: Tensor, x: Any, y: Any) -> Any:
    """`x` if the scalar `condition` is true, and else `y`."""
    if x is y:
        return x
    if isinstance(x, Complex):
        return Complex(either(condition, x.real, y.real), either(condition, x.imag, y.imag))
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        raise Refusal("it chooses between strings, TensorArrays or handles by the values of a tensor")
    if x.shape != y.shape:
        raise Refusal(f"the shape of a result is {list(x.shape)} or {list(y.shape)}, depending on the input")
    return ops.where(condition, x, y)


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    found: list[Any] = []
    for x in values:
        match x:
            case Complex(real, imag):
                found += [real, imag]
            case TensorList():
                found += [x.stacked, *x.items.values()]
            case Recording():
                found += [x.element, *tensors_in([x.before])]
            case _:
                found.append(x.tensor if isinstance(x, Variable) else x)
    return [x for x in found if isinstance(x, Tensor)]


def _with_tensors(x: Any, new: dict[Tensor, Tensor]) -> Any:
    if isinstance(x, Recording) and x.element is not None:
        return replace(x, element=new[x.element])
    return x.map(new.__getitem__) if isinstance(x, Complex) else new[x] if isinstance(x, Tensor) else x


@kernel("Switch")
def switch(scope: Scope, node: Node, x: Any, predicate: Tensor) -> list[Any]:
    """TensorFlow 1's branch, as on the learning phase."""
    if (known := known_values(predicate)) is None:
        raise Refusal("a TensorFlow 1 branch is implemented only on a constant")
    return [Untaken(), x] if known else [x, Untaken()]


@kernel("Merge")
def merge(scope: Scope, node: Node, *operands: Any) -> list[Any]:
    taken = [[x, ops.constant(i, "int32")] for i, x in enumerate(operands) if not isinstance(x, Untaken)]
    if len(taken) > 1:
        raise Refusal("several of its operands have a value, and TensorFlow would take any of them")
    return taken[0] if taken else [Untaken(), Untaken()]
