"""Reading and assigning variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastinfer.formats.tensorflow.graph import Function, Node
from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.sizes import from_sizes
from fastinfer.layers.tensorflow.assertions import asserted
from fastinfer.layers.tensorflow.kernels import kernel
from fastinfer.layers.tensorflow.scope import Scope
from fastinfer.layers.tensorflow.values import Changing, Refusal, Variable


@contextmanager
def lasting(
    scope: Scope, function: Function, arguments: Sequence[Any], variables: Sequence[Variable]
) -> Iterator[None]:
    """Makes what is assigned to `variables` meanwhile last until the next call of the model."""
    call, rows = scope.call, _declared_rows(function, arguments)
    kept: dict[Variable, Tensor] = {}
    if variables:
        flag, firsts = len(call.walker.updates), call.walker.feeds.first_states
        has_run = call.state([1])  # a state is reset to zeros, which a variable need not be
        call.update(has_run, ops.constant(1, has_run.dtype))
    for variable in dict.fromkeys(variables):
        first = variable.tensor
        if first.dtype != call.dtype:
            raise call.unsupported(
                f"it assigns a variable of {first.dtype}, and a state must be {call.dtype}"
            )
        if variable.resumes is not None and variable.resumes.any():
            firsts[flag], firsts[len(call.walker.updates)] = np.ones(1), variable.resumes
        kept[variable] = call.state([dims.fixed(size) for size in first.shape] or [1])
        value = ops.reshape(ops.where(has_run > 0, kept[variable], first), first.shape)
        if first.rank > 1 and first.shape[0] == rows:
            message = f"it is stateful, so each batch must have {rows} rows"
            value = ops.require(value, dims.BATCH, "==", first.shape[0], message)
            value = ops.reshape(value, (dims.BATCH, *first.shape[1:]))
        scope.states[variable] = value
    yield
    for variable, state in kept.items():
        call.update(state, asserted(ops.reshape(scope.states[variable], state.shape), scope.assertions))


def _declared_rows(function: Function, arguments: Sequence[Any]) -> int | None:
    """The batch size, if the function was traced for a fixed one."""
    for name, x in zip(function.parameters, arguments, strict=True):
        shape = function.nodes[name].attributes.get("shape")
        if isinstance(x, Tensor) and x.shape[:1] == (dims.BATCH,) and isinstance(shape, tuple) and shape:
            return shape[0] if isinstance(shape[0], int) else None
    return None


@kernel("ReadVariableOp")
def read(scope: Scope, node: Node, variable: Variable) -> Tensor | Changing:
    return scope.read(variable)


@kernel("VariableShape")
def shape_of(scope: Scope, node: Node, variable: Variable) -> Tensor:
    return from_sizes(variable.tensor.shape, node.attributes.get("out_type", "int32"))


@kernel("ResourceGather", "ResourceGatherNd")
def gather(scope: Scope, node: Node, variable: Variable, ids: Tensor) -> Any:
    op = "GatherNd" if node.op.endswith("Nd") else "Gather"
    attributes = {"batch_dims": node.attributes.get("batch_dims", 0)}
    return scope.apply(node._replace(op=op, attributes=attributes), [scope.read(variable), ids])


@kernel("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
def assign(scope: Scope, node: Node, variable: Variable, value: Tensor) -> list[Any]:
    if variable not in scope.states:
        raise Refusal("it assigns a variable, and the weights cannot change during a prediction")
    old = scope.states[variable]
    new = old + value if "Add" in node.op else old - value if "Sub" in node.op else value
    if new.rank != old.rank:
        raise Refusal("it changes the shape of a variable")
    for size, wanted in zip(new.shape, old.shape, strict=True):
        new = ops.require(new, size, "==", wanted, "a state must keep its shape")
    scope.states[variable] = new
    return []


@kernel("RngReadAndSkip")
def advance_generator(scope: Scope, node: Node, variable: Variable, *unused: None) -> Changing:
    if variable not in scope.changing:
        raise Refusal("it assigns a variable: the state of a random generator")
    return Changing()
