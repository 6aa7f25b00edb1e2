"""The pass of `precision="int8"`: products that gain from it are done on bytes.

    x W + b  ≈  (round(x 127 / X) round(W 127 / V)) X V / 127² + b

V is the largest magnitude in a column of W. X is that in a row of x or in an image, or else in all samples.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.passes.pack import SMALL_MATRIX, may_be_rounded
from fastinfer.cpu.passes.rotate import rotated
from fastinfer.cpu.passes.sparse import is_very_sparse
from fastinfer.cpu.passes.winograd import gains_most_by_winograd
from fastinfer.cpu.target import Target
from fastinfer.errors import InputError
from fastinfer.graph import dims, ops, oracle
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.oracle import Array
from fastinfer.graph.tensor import Tensor
from fastinfer.passes import Guards
from fastinfer.passes.fold import is_linear
from fastinfer.passes.simplify import scalar_value

_MIN_CHANNELS, _MIN_COLUMNS = 16, 32
_DEPTHS = range(64, 1 << 16)  # beyond it, a sum could overflow
_TINY = 1e-30  # stands in for the largest magnitude of nothing but zeros
_SAMPLE_ELEMENTS = 1 << 22  # of the largest tensor, for the samples that are calibrated on at a time


def quantize(graph: Graph, guards: Guards, cpu: CpuOptions) -> Graph:
    users, target, samples = graph.users(), cpu.target, cpu.samples
    chosen = [
        y for y in graph.tensors() if _gains(y, target) and not any(_needs_floats(x, users) for x in users[y])
    ]
    chosen = [y for y in chosen if not is_very_sparse(y.inputs[1], guards)]
    chosen = [y for y in chosen if guards.assume(abs(y.inputs[1]) < math.inf)]
    levels: list[float] = []
    if samples is not None and chosen:
        plain, products = rotated(graph, chosen, has_kernel=False)  # as the oracle can run it
        found = _calibrate(plain, guards, [y.inputs[0] for y in products], samples)
        levels = [found[y.inputs[0]] for y in products]
        guards.facts.append(ops.constant(False, "bool"))  # other weights need another calibration
    graph, chosen = rotated(graph, chosen, cpu.tuned)
    to_bytes = cache(_to_bytes)  # layers that read one tensor share its bytes

    def rule(y: Tensor, original: Tensor) -> Tensor | None:
        if original not in chosen:
            return None
        x, weights, *bias = y.inputs
        axes = y.rank - 1 if isinstance(y.op, p.Conv) else 1
        is_padded = (
            isinstance(y.op, p.Conv) and isinstance(x.op, p.Pad) and x.op.value == 0 and not x.op.before[0]
        )
        is_padded = is_padded and x.shape[0] == x.inputs[0].shape[0]
        known_level = levels[chosen.index(original)] if levels else None
        small, level = to_bytes(x.inputs[0] if is_padded else x, axes, known_level)
        if is_padded:
            small = replace(x, inputs=(small,), dtype=small.dtype)
        top = ops.maximum(ops.reduce("max", abs(weights), range(weights.rank - 1)), _TINY)
        product = replace(y, inputs=(small, _rounded(weights * (127 / top), "int8")), dtype="int32")
        result = ops.cast(product, "float32")
        result = result * (top * level / 127**2) if level.is_static else result * level * (top / 127**2)
        return result + bias[0] if bias else result

    return graph.rebuild(rule)


def _gains(y: Tensor, target: Target) -> bool:
    if not is_linear(y) or y.dtype != "float32" or y.loop or (isinstance(y.op, p.Conv) and y.op.groups > 1):
        return False
    *window, channels, columns = map(dims.fixed, y.inputs[1].shape)
    depth = math.prod(window) * channels
    if channels < _MIN_CHANNELS or columns < _MIN_COLUMNS or depth not in _DEPTHS:
        return False
    if gains_most_by_winograd(y.op, y.inputs[1]) and not target.has_byte_dot:
        return False  # it saves more than bytes then would
    return (depth * columns > SMALL_MATRIX or dims.size(y.shape[1:-1]) != 1) and may_be_rounded(y.inputs[1])


def _needs_floats(user: Tensor | None, users: dict[Tensor, list[Tensor | None]]) -> bool:
    """Whether a recurrent or depthwise layer follows. Those have faster kernels for a float32 product."""
    while user is not None and isinstance(user.op, p.Elementwise | p.Pad | p.View) and not user.loop:
        user = users[user][0]
    return user is not None and (bool(user.loop) or (isinstance(user.op, p.Conv) and user.op.groups > 1))


def _to_bytes(x: Tensor, axes: int, known_level: float | None) -> tuple[Tensor, Tensor]:
    """`x` in units of a 127th of its level, and that level: one for all of the last `axes` axes."""
    is_signed = not _is_never_negative(x)
    dtype = "int8" if is_signed else "uint8"
    if known_level is not None:
        level = max(known_level, _TINY)
        scaled = ops.minimum(x * (127 / level), 127)
        return _rounded(ops.maximum(scaled, -127) if is_signed else scaled, dtype), ops.constant(
            level, "float32"
        )
    largest = ops.reduce("max", abs(x) if is_signed else x, range(-axes, 0), keepdims=True)
    largest = ops.maximum(largest, _TINY)
    return _rounded(x * (127 / largest), dtype), largest


def _rounded(x: Tensor, dtype: str) -> Tensor:
    return ops.cast(ops.elementwise("rint", x), dtype)


def _is_never_negative(x: Tensor) -> bool:
    while isinstance(x.op, p.Reshape | p.View) or (isinstance(x.op, p.Reduce) and x.op.kind == "max"):
        x = x.inputs[0]
        if isinstance(x.op, p.Pad) and x.op.value == 0:
            x = x.inputs[0]
    return x.op == p.Elementwise("maximum") and scalar_value(x.inputs[1]) == 0


def _calibrate(
    graph: Graph, guards: Guards, tensors: list[Tensor], samples: Sequence[Array]
) -> dict[Tensor, float]:
    """The largest magnitude that each tensor takes in float32."""
    if graph.updates:
        raise InputError("calibration: a stateful model cannot be calibrated, so leave the option out")
    probe = replace(graph, outputs=tuple(ops.reduce("max", abs(x), range(x.rank)) for x in tensors))
    samples = [x.astype(declared.dtype) for x, declared in zip(samples, graph.inputs, strict=True)]
    parts = ([x[rows] for x in samples] for rows in _batches(probe, samples))
    try:
        levels = np.max([oracle.run(probe, guards.weights, part) for part in parts], axis=0)
    except InputError as error:
        raise InputError(f"calibration: {error}") from None
    if not np.isfinite(levels).all():
        raise InputError("calibration: the samples lead to NaN or an infinity")
    return dict(zip(tensors, levels.tolist(), strict=True))


def _batches(graph: Graph, samples: Sequence[Array]) -> list[slice]:
    """Slices of the samples that need little memory, or that have the number of rows that the model takes."""
    sizes = {str(dims.DRAW): 1}
    for declared, x in zip(graph.inputs, samples, strict=True):
        sizes |= dict(zip(map(str, declared.shape), x.shape, strict=True))
    count, batch = len(samples[0]), str(dims.BATCH)
    equal = [x.requirement for x in graph.conditions if x.requirement.relation == "=="]
    if gaps := [x.left - x.right for x in equal if batch in dims.symbols_in(x.left - x.right)]:
        fitting = (n for n in range(1, count) if not any(dims.evaluate(x, sizes | {batch: n}) for x in gaps))
        step = next(fitting, count)
        return [slice(first, first + step) for first in (*range(0, count - step, step), count - step)]
    shapes = [x.shape for x in graph.tensors() if not x.is_static and not x.loop]
    largest = max(dims.evaluate(dims.size(shape), sizes | {batch: 1}) for shape in shapes)
    step = max(_SAMPLE_ELEMENTS // max(largest, 1), 1)
    return [slice(first, first + step) for first in range(0, count, step)]
