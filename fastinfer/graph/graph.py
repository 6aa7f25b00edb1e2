"""A whole computation, and the two ways to walk one: in order, and rebuilding as it goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import Tensor
from fastinfer.runtime.compiled import Signature, SizeCheck, Spec
from fastinfer.util.record import Record


class Condition(Record):
    """A requirement on the sizes of a call, with the layers that made it."""

    requirement: p.Require
    layers: tuple[str, ...]

    def checked(self) -> SizeCheck:
        need = self.requirement
        return SizeCheck(need.left, need.relation, need.right, failure(self.layers, need.message))


class Graph(Record):
    inputs: tuple[Tensor, ...]  # `Input` tensors, each dimension an integer or one bare symbol
    outputs: tuple[Tensor, ...]
    updates: tuple[Tensor, ...] = ()  # the value of `State` i after the call
    conditions: tuple[Condition, ...] = ()  # the `Require`s that rewriting has lifted out

    def tensors(self) -> list[Tensor]:
        return toposort([*self.outputs, *self.updates])

    def users(self) -> dict[Tensor, list[Tensor | None]]:
        """The readers of each tensor, once for each use. None stands for the caller."""
        users: dict[Tensor, list[Tensor | None]] = defaultdict(list)
        for tensor in self.tensors():
            for operand in tensor.inputs:
                users[operand].append(tensor)
        for tensor in (*self.outputs, *self.updates):
            users[tensor].append(None)
        return users

    def signature(self, rows_are_independent: bool) -> Signature:
        inputs, outputs, states = (
            [Spec(x.dtype, x.shape) for x in each] for each in (self.inputs, self.outputs, self.updates)
        )
        return Signature(
            inputs, outputs, states, [x.checked() for x in self.conditions], rows_are_independent
        )

    def rebuild(self, rule: Callable[[Tensor, Tensor], Tensor | None]) -> Graph:
        """Applies `rule(tensor, original)` from the inputs on, where `tensor` already has the new operands.

        The rule returns a replacement, or None. New tensors in it inherit the layers of the old one.
        """
        new: dict[Tensor, Tensor] = {}
        for original in self.tensors():
            tensor = original.with_inputs(new[operand] for operand in original.inputs)
            replacement = rule(tensor, original)
            new[original] = tensor if replacement is None else replacement
            label([new[original]], original.layers)
        return replace(
            self, outputs=tuple(new[x] for x in self.outputs), updates=tuple(new[x] for x in self.updates)
        )

    def __str__(self) -> str:
        number = {tensor: f"%{i}" for i, tensor in enumerate(self.tensors())}
        lines = [
            f"{name} = {describe(x.op)} {' '.join(number[operand] for operand in x.inputs)}"
            f" -> {x.dtype}{list(x.shape)}  # {', '.join(x.layers)}"
            for x, name in number.items()
        ]
        return "\n".join([*lines, f"return {' '.join(number[x] for x in self.outputs)}"])


def toposort(roots: Iterable[Tensor], descend: Callable[[Tensor], bool] = lambda _: True) -> list[Tensor]:
    """Every tensor that `roots` need, each after its operands. It does not recurse: models can be deep."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, operands_done = stack.pop()
        if operands_done:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            stack.append((tensor, True))
            if descend(tensor):
                stack.extend((operand, False) for operand in reversed(tensor.inputs))
    return order


def substituted(root: Tensor, new: dict[Tensor, Tensor]) -> Tensor:
    """`root`, computed from `new[x]` in place of each `x`. The tensors in between are added to `new`."""
    for x in toposort([root], lambda x: x not in new):
        if x not in new:
            new[x] = x.with_inputs(new[y] for y in x.inputs)
    return new[root]


def label(roots: Iterable[Tensor], layers: tuple[str, ...]) -> None:
    """Credits `layers` with the tensors behind `roots` that belong to no layer yet."""
    if layers:
        for tensor in toposort(roots, descend=lambda x: not x.layers):
            tensor.layers = tensor.layers or layers


def failure(layers: tuple[str, ...], message: str) -> str:
    return f"layer {layers[0]!r}: {message}" if layers else message


def layers_of(*tensors: Tensor) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for tensor in tensors for name in tensor.layers))


def describe(op: p.Primitive) -> str:
    match op:
        case p.Constant(array):
            return f"Constant({array.item() if array.size == 1 else '...'})"
        case p.Fused(core, _, formula):
            return f"Fused({describe(core) if core else ''}; {formula})"
    return repr(op)
