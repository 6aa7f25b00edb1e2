"""Removing the units and channels that pruning has left without effect.

Between the products that make some channels and the one that reads them lie steps that treat each channel
by itself: activations, sums, padding and pooling. A channel can go if the reader's weights for it are zero,
or if it is constant, because its makers' weights or a scale are zero. The constant joins the reader's bias.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph, toposort
from fastinfer.graph.oracle import Array
from fastinfer.graph.tensor import Tensor, precompute
from fastinfer.passes.fold import is_linear
from fastinfer.passes.guards import Guards

_WHOLE_VECTORS = 16  # channels. A count that is a multiple stays one, since kernels are fastest on those
_MIN_DEAD = 0.1


def drop_dead_units(graph: Graph, guards: Guards) -> Graph:
    if not guards.has_zeros:
        return graph
    users = graph.users()

    def rule(y: Tensor, original: Tensor) -> Tensor | None:
        if not _is_plain_product(y):
            return None
        between = _steps_before(_unflattened(original))
        inside = {*between, original, original.inputs[0]}
        if not between or not all(set(users[x]) <= inside for x in inside - {original}):
            return None
        if any(is_linear(x) and x.inputs[0] in inside for x in between):  # both widths would be computed
            return None
        return _without_dead_inputs(y, guards)

    return graph.rebuild(rule)


def _is_plain_product(y: Tensor) -> bool:
    is_grouped = isinstance(y.op, p.Conv) and y.op.groups > 1
    return is_linear(y) and not is_grouped and all(x.is_static for x in y.inputs[1:])


def _unflattened(reader: Tensor) -> Tensor:
    x = reader.inputs[0]
    is_flattened = isinstance(reader.op, p.MatMul) and isinstance(x.op, p.Reshape) and x.inputs[0].rank > 1
    if (
        is_flattened
        and isinstance(channels := x.inputs[0].shape[-1], int)
        and x.shape[-1] % max(channels, 1) == 0
    ):
        return x.inputs[0]
    return x


def _channel_axis(x: Tensor) -> int | None:
    """The axis at which a view has all of its operand's last axis, if it has nothing else of that."""
    assert isinstance(x.op, p.View)
    source = x.inputs[0]
    axes = [i for i, axis in enumerate(x.op.axes) if axis == source.rank - 1]
    if len(axes) == 1 and (x.op.start[-1], x.op.steps[axes[0]], x.shape[axes[0]]) == (0, 1, source.shape[-1]):
        return axes[0]
    return None


def _steps_before(last: Tensor) -> list[Tensor]:
    """The tensors from the products that make the channels to `last`. Empty if another kind comes between."""
    steps = [x for x in toposort([last], lambda x: not (is_linear(x) or x.is_static)) if not x.is_static]
    return steps if steps and all(_keeps_channels(x, last, steps) for x in steps) else []


def _keeps_channels(x: Tensor, last: Tensor, steps: list[Tensor]) -> bool:
    match x.op:
        case p.Elementwise():
            fits = all(set(y.shape[:-1]) <= {1} or not y.is_static for y in x.inputs)
        case p.Pad():
            fits = x.inputs[0].shape[-1] == x.shape[-1]
        case p.Reduce("max" | "sum", count):
            source = x.inputs[0]
            fits = isinstance(source.op, p.View) and _channel_axis(source) == x.rank - 1
            fits = fits and not dims.symbols_in(*source.shape[-count:])
        case p.View():  # the windows of a pooling
            readers = [y for y in steps if x in y.inputs]
            return bool(readers) and all(isinstance(y.op, p.Reduce) for y in readers)
        case _:
            fits = _is_plain_product(x)
    return fits and x.shape[-1:] == last.shape[-1:]


def _without_dead_inputs(y: Tensor, guards: Guards) -> Tensor | None:
    x, weights, *bias = y.inputs
    last = _unflattened(y)
    steps, channels, columns = _steps_before(last), dims.fixed(last.shape[-1]), weights.shape[-1]
    by_channel = ops.reshape(weights, (-1, channels, columns))
    is_constant, value = _constants(steps, channels)
    is_dead = _all_zero(by_channel, [0, 2]) | (is_constant & (abs(value) < math.inf))
    dead = np.flatnonzero(guards.value_of(is_dead))
    if _may_saturate(steps):  # one constant stays, since an infinity makes NaN of it, and of no other
        dead = np.setdiff1d(dead, np.flatnonzero(guards.value_of(is_constant))[:1])
    multiple = 1 if channels % _WHOLE_VECTORS else _WHOLE_VECTORS
    dead = dead[: min(len(dead), channels - 1) // multiple * multiple]
    if len(dead) < _MIN_DEAD * channels:
        return None
    guards.assume(_take(is_dead, dead, 0))
    live = np.setdiff1d(np.arange(channels), dead)

    constants = ops.where(is_constant & (abs(value) < math.inf), value, 0)
    shift = ops.reduce("sum", _take(by_channel * ops.expand_dims(constants, -1), dead, 1), [0, 1])
    weights = ops.reshape(_take(by_channel, live, 1), (*weights.shape[:-2], -1, columns))
    narrow = _narrowed(steps, live)
    narrow = narrow if last is x else replace(x, inputs=(narrow,), shape=(*x.shape[:-1], weights.shape[0]))
    # Each bias builds on the one before, so a deep network would compute all of them for each layer.
    return replace(y, inputs=(narrow, weights, guards.remember(bias[0] + shift if bias else shift)))


def _may_saturate(steps: list[Tensor]) -> bool:
    """Whether an infinity could become finite in every channel, as in a sigmoid."""
    unbounded = ("add", "subtract", "multiply", "maximum")
    return any(isinstance(x.op, p.Elementwise) and x.op.function not in unbounded for x in steps)


def _constants(steps: list[Tensor], channels: int) -> tuple[Tensor, Tensor]:
    """Whether each channel of the last step is the same everywhere, and if so its value."""
    known: dict[Tensor, tuple[Tensor, Tensor]] = {}
    for x in steps:
        if is_linear(x):
            value = x.inputs[2] if len(x.inputs) > 2 else ops.full((channels,), 0, x.dtype)
            known[x] = _all_zero(x.inputs[1], list(range(x.inputs[1].rank - 1))), value
            continue
        (is_constant, value), *others = (known[y] for y in x.inputs if not y.is_static)
        match x.op:
            case p.Elementwise(function):
                for other, _ in others:
                    is_constant &= other
                operands = tuple(ops.reshape(y, (-1,)) if y.is_static else known[y][1] for y in x.inputs)
                if function == "multiply" and not others:  # such as by a BatchNormalization's gamma
                    is_constant |= ops.equal(operands[0 if x.inputs[0].is_static else 1], 0)
                value = replace(x, inputs=operands, shape=(channels,))
            case p.Pad(_, fill):
                is_constant &= ops.equal(value, fill)
            case p.Reduce("sum", count):
                value *= dims.size(x.inputs[0].shape[-count:])
        known[x] = is_constant, value
    return known[steps[-1]]


def _narrowed(steps: list[Tensor], live: Array) -> Tensor:
    new: dict[Tensor, Tensor] = {}

    def operand(y: Tensor) -> Tensor:
        return new[y] if not y.is_static else y if y.shape[-1:] in ((), (1,)) else _take(y, live, y.rank - 1)

    for x in steps:
        inputs = (x.inputs[0] if is_linear(x) else operand(x.inputs[0]), *map(operand, x.inputs[1:]))
        axis = _channel_axis(x) if isinstance(x.op, p.View) else x.rank - 1
        shape = tuple(len(live) if i == axis else size for i, size in enumerate(x.shape))
        new[x] = replace(x, inputs=inputs, shape=shape)
    return new[steps[-1]]


def _all_zero(x: Tensor, axes: list[int]) -> Tensor:
    return ops.equal(ops.reduce("max", abs(x), axes), 0)


def _take(x: Tensor, indices: Array, axis: int) -> Tensor:
    shape = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
    return precompute(np.take, [x, ops.constant(indices, "int64")], shape, x.dtype, axis)
