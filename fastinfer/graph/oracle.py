"""The meaning of every primitive, in plain NumPy.

Tests hold the kernels to it, and loading uses it to turn the file's weights into the kernels' weights.
Under `predict` it runs only when a call needs another graph, such as one without an optional input.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from fastinfer.errors import InputError
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.formula import Term, numpy_value
from fastinfer.graph.graph import Condition, Graph, failure, toposort
from fastinfer.graph.tensor import Tensor
from fastinfer.util.record import Record

Array = NDArray[Any]


class Oracle(Record, eq=False):
    """An interpreter of graphs, with the values of their leaves."""

    weights: Sequence[Array] = ()
    inputs: Sequence[Array] = ()
    states: Sequence[Array] = ()
    symbols: dict[str, int] = field(default_factory=dict)

    def values(self, roots: Sequence[Tensor]) -> Iterator[Array]:
        """The value of each root. Lazy, and drops what it is done with, since weights can be large."""
        known: dict[Tensor, Any] = {}
        uses = Counter([*roots, *(operand for x in toposort(roots) for operand in x.inputs)])
        for root in roots:
            for tensor in toposort([root], descend=lambda x: x not in known):
                if tensor in known or tensor.loop:
                    continue
                known[tensor] = self._value(tensor, known)
                for operand in tensor.inputs:
                    uses[operand] -= 1
                    if not uses[operand]:
                        known.pop(operand, None)
            yield known[root]
            uses[root] -= 1
            if not uses[root]:
                del known[root]

    def _value(self, tensor: Tensor, known: Mapping[Tensor, Any]) -> Any:
        if isinstance(tensor.op, p.Scan):
            return self._scan(tensor, tensor.op.loop, known)
        shape = self._sizes(tensor.shape)
        with np.errstate(all="ignore"):
            result = np.asarray(self._apply(tensor.op, [known[x] for x in tensor.inputs], shape, tensor))
            assert result.shape == shape, f"{tensor} came out as {result.shape}"
            return result.astype(tensor.dtype, copy=False)

    def _sizes(self, shape: dims.Shape) -> tuple[int, ...]:
        return tuple(dims.evaluate(dim, self.symbols) for dim in shape)

    def _apply(self, op: p.Primitive, operands: list[Any], shape: tuple[int, ...], tensor: Tensor) -> Any:
        x: Any = operands[0] if operands else None
        match op:
            case p.Input(index):
                return self.inputs[index]
            case p.Weight(index):
                return self.weights[index]
            case p.State(index):
                return self.states[index]
            case p.Constant(array):
                return array
            case p.Precompute(function, settings):
                return function(*operands, *settings)
            case p.Arange(start):
                return np.arange(shape[0]) + dims.evaluate(start, self.symbols)
            case p.Reshape():
                return x.reshape(shape)
            case p.View(start, axes, steps):
                return _view(x, self._sizes(start), axes, steps, shape)
            case p.Concat(axis):
                return np.concatenate(operands, axis)
            case p.Pad(before, value):
                widths = zip(self._sizes(before), x.shape, shape, strict=True)
                return np.pad(x, [(at, whole - at - own) for at, own, whole in widths], constant_values=value)
            case p.Elementwise(function):
                return numpy_value(Term(function, tensor.dtype), operands)
            case p.MatMul():
                return sum(operands[2:], start=_widened(x) @ operands[1])
            case p.Conv():
                return sum(operands[2:], start=_conv(op, _widened(x), operands[1], shape))
            case p.Reduce(kind, count):
                return _reduce(kind, x, count)
            case p.Softmax():
                powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
                return powers / powers.sum(-1, keepdims=True)
            case p.Standardize(epsilon, centred):
                x = x - x.mean(-1, keepdims=True) if centred else x
                return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)
            case p.Gather(axis):
                return np.take_along_axis(x, operands[1].astype(np.int64).clip(0, x.shape[axis] - 1), axis)
            case p.Argsort():
                return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
            case p.CumSum():
                return np.cumsum(x, -1, x.dtype)
            case p.SearchSorted():
                return np.searchsorted(operands[1], x, side="right")
            case p.UserKernel(function, has_rows):
                result = np.zeros(shape, tensor.dtype)
                for i, row in enumerate(result):
                    rows = (y[i] if is_batch else y for y, is_batch in zip(operands, has_rows, strict=True))
                    try:
                        function(*rows, row[:-1])
                    except Exception:
                        row[-1] = 1
                return result
            case p.Fused(core, arity, formula):
                if core is not None:
                    result = self._apply(core, operands[:arity], shape, tensor)
                    operands = [np.asarray(result).astype(formula.terms[0].dtype), *operands[arity:]]
                return np.broadcast_to(formula.evaluate(operands, numpy_value), shape)
            case p.Require():
                self.require(op, tensor.layers)
                return x
            case p.Check(message):
                if operands[1].any():
                    raise InputError(failure(tensor.layers, message))
                return x
            case p.Annotation():
                return x
            case p.Current(loop):
                return x[:, dims.evaluate(loop.step, self.symbols)]
            case p.History(index):
                return np.stack(x[index], axis=1)
            case p.Final(index):
                return x[index][-1]
        raise NotImplementedError(op)

    def require(self, op: p.Require, layers: tuple[str, ...]) -> None:
        if problem := Condition(op, layers).checked().violation(self.symbols):
            raise InputError(problem)

    def _scan(self, scan: Tensor, loop: p.Loop, known: Mapping[Tensor, Any]) -> list[list[Array]]:
        carries, following = ([pair[i] for pair in scan.carries()] for i in (0, 1))
        body = [x for x in toposort(following, lambda x: x.loop is loop) if x.loop and x not in carries]
        histories = [[known[carry.inputs[0]]] for carry in carries]
        for step in range(dims.evaluate(loop.count, self.symbols)):
            self.symbols[str(loop.step)] = step
            values = {**known, **{x: history[-1] for x, history in zip(carries, histories, strict=True)}}
            for tensor in body:
                values[tensor] = self._value(tensor, values)
            for tensor, history in zip(following, histories, strict=True):
                history.append(values[tensor])
        return histories


def run(
    graph: Graph, weights: Sequence[Array], inputs: Sequence[Array], states: Sequence[Array] = ()
) -> list[Array]:
    """The graph's outputs, and after them its new states."""
    symbols = {str(dims.DRAW): 1}
    for declared, given in zip(graph.inputs, inputs, strict=True):
        symbols |= {str(dim): size for dim, size in zip(declared.shape, given.shape, strict=True)}
    oracle = Oracle(weights, inputs, states, symbols)
    for condition in graph.conditions:
        oracle.require(condition.requirement, condition.layers)
    return list(oracle.values([*graph.outputs, *graph.updates]))


def _view(
    x: Array, start: Sequence[int], axes: Sequence[int | None], steps: Sequence[int], shape: tuple[int, ...]
) -> Array:
    if 0 in shape:
        return np.empty(shape, x.dtype)
    moves = list(zip(axes, steps, shape, strict=True))
    for axis, first in enumerate(start):
        reach = [step * (count - 1) for source, step, count in moves if source == axis]
        lowest, highest = first + sum(min(r, 0) for r in reach), first + sum(max(r, 0) for r in reach)
        assert 0 <= lowest <= highest < x.shape[axis], "the view leaves its operand"
    corner = x[tuple(slice(first, None) for first in start)]
    return as_strided(
        corner, shape, [0 if axis is None else x.strides[axis] * step for axis, step, _ in moves]
    )


def _widened(x: Array) -> Array:
    return x.astype("int32") if x.itemsize == 1 else x


def _conv(op: p.Conv, x: Array, kernel: Array, shape: tuple[int, ...]) -> Array:
    result = np.zeros((op.groups, *shape[:-1], shape[-1] // op.groups), x.dtype)
    for tap in np.ndindex(kernel.shape[:-2]):
        geometry = zip(tap, op.dilations, op.strides, shape[1:-1], strict=True)
        pixels = x[(slice(None), *(slice(t * d, t * d + s * count, s) for t, d, s, count in geometry))]
        grouped = pixels.reshape(-1, op.groups, kernel.shape[-2]).swapaxes(0, 1)
        weights = kernel[tap].reshape(kernel.shape[-2], op.groups, -1).swapaxes(0, 1)
        result += (grouped @ weights).reshape(result.shape)
    return np.moveaxis(result, 0, -2).reshape(shape)


def _reduce(kind: p.ReduceKind, x: Array, count: int) -> Any:
    if kind in ("argmax", "argmin"):
        x = np.where(x != x, identity_element(kind, x.dtype.name), x)  # as in TensorFlow, NaN is passed over
        return x.argmax(-1) if kind == "argmax" else x.argmin(-1)
    function = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[kind]
    return function.reduce(x, tuple(range(-count, 0)), x.dtype, initial=identity_element(kind, x.dtype.name))


def identity_element(kind: p.ReduceKind, dtype: str) -> float:
    """The value that a reduction starts from."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype.startswith("float"):
        return -np.inf if kind.endswith("max") else np.inf
    return int(np.iinfo(dtype).min if kind.endswith("max") else np.iinfo(dtype).max)
