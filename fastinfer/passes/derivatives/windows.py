"""The derivatives of convolution and pooling.

Along an axis with stride s, the elements `q s + r` of an image all lie at the same taps of their windows.
So a cotangent is pulled back phase r by phase r, and nothing is multiplied by an inserted zero.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.derivatives.layouts import cropped, is_among_zeros, placed

_NARROW = 4  # channels: so few leave most lanes of a product idle
_MOST_TERMS = 25  # of a sum or a choice that is written out in one kernel


def conv_as_product(op: p.Conv, x: Tensor, kernel: Tensor) -> Tensor:
    """The convolution as a matrix product, for a kernel that is not a weight."""
    windows = _windows(op, x, kernel)
    y = ops.einsum(
        "...tgc,tcgf->...gf",
        windows,
        ops.reshape(kernel, (-1, windows.shape[-1], op.groups, _filters(op, kernel))),
    )
    return ops.reshape(y, (*y.shape[:-2], kernel.shape[-1]))


def pull_to_kernel(op: p.Conv, x: Tensor, kernel: Tensor, g: Tensor) -> Tensor:
    windows = _windows(op, x, kernel)
    rows = ops.reshape(windows, (-1, *windows.shape[-3:]))
    by_group = ops.reshape(g, (-1, op.groups, _filters(op, kernel)))
    return ops.reshape(ops.einsum("ptgc,pgf->tcgf", rows, by_group), kernel.shape)


def _windows(op: p.Conv, x: Tensor, kernel: Tensor) -> Tensor:
    """[batch, *positions, tap, group, channel]"""
    *window, channels, _ = map(dims.fixed, kernel.shape)
    patches = ops.patches(x, window, op.strides, op.dilations, "valid")
    return ops.reshape(patches, (*patches.shape[: x.rank - 1], math.prod(window), op.groups, channels))


def _filters(op: p.Conv, kernel: Tensor) -> Dim:
    return kernel.shape[-1] // op.groups


def pull_to_image(op: p.Conv, x: Tensor, kernel: Tensor, g: Tensor) -> Tensor:
    """The transposed convolution of `g`. It leaves out the padding of `x`, which nothing will read."""
    *window, channels, _ = map(dims.fixed, kernel.shape)
    corner, inner = [0] * x.rank, x.shape
    if isinstance(x.op, p.Pad) and not dims.symbols_in(*x.op.before):
        corner[1:-1] = map(dims.fixed, x.op.before[1:-1])
        inner = (x.shape[0], *x.inputs[0].shape[1:-1], x.shape[-1])
    counts = [dims.ceil_div(size, stride) for size, stride in zip(inner[1:-1], op.strides, strict=True)]
    geometry = list(zip(window, op.strides, op.dilations, corner[1:-1], strict=True))
    if (
        is_among_zeros(g)
        and set(g.op.sizes()) == {0}
        and g.inputs[0].shape[:: g.rank - 1] == g.shape[:: g.rank - 1]
    ):
        g = g.inputs[0]  # what follows has left out the last windows, so their pixels need not be computed
        ends = [
            (n - 1) * s + (taps - 1) * d + 1 - first
            for n, (taps, s, d, first) in zip(g.shape[1:-1], geometry, strict=True)
        ]
        counts = [
            _fewer(count, dims.ceil_div(end, s))
            for count, end, s in zip(counts, ends, op.strides, strict=True)
        ]
    # The element `first + q s + r` gets tap t of the window `q + (first + r - t d) / s`, if that is whole.
    leads = [max(((taps - 1) * d - first) // s, 0) for taps, s, d, first in geometry]
    lengths = [
        lead + dims.maximum(size, count + (first + s - 1) // s)
        for lead, size, count, (_, s, _, first) in zip(leads, g.shape[1:-1], counts, geometry, strict=True)
    ]
    g = placed(g, (0, *leads, 0), (g.shape[0], *lengths, g.shape[-1]))
    by_group = ops.reshape(kernel, (*window, channels, op.groups, -1))
    swapped = ops.transpose(by_group, [*range(len(window)), -1, -2, -3])
    swapped = ops.reshape(swapped, (*window, _filters(op, kernel), x.shape[-1]))

    def phase(remainders: Sequence[int]) -> Tensor:
        starts, spans, dilations, taps = [], [], [], swapped
        for axis, (r, (size, s, d, first)) in enumerate(zip(remainders, geometry, strict=True)):
            hits = [t for t in range(size) if (first + r - t * d) % s == 0]
            if not hits:
                return ops.full((x.shape[0], *counts, x.shape[-1]), 0, x.dtype)
            taps = ops.slice_axis(taps, axis, hits[-1], None, -(s // math.gcd(s, d)))
            dilations.append(d // math.gcd(s, d))
            starts.append(leads[axis] + (first + r - hits[-1] * d) // s)
            spans.append(counts[axis] + (len(hits) - 1) * dilations[-1])
        return _conv(
            cropped(g, (0, *starts, 0), (g.shape[0], *spans, g.shape[-1])), taps, dilations, op.groups
        )

    phases = [phase(each) for each in itertools.product(*map(range, op.strides))]
    return placed(_at_most(_interleaved(phases, op.strides), inner), corner, x.shape)


def _conv(x: Tensor, kernel: Tensor, dilations: list[int], groups: int) -> Tensor:
    """A convolution without strides. With very few filters, as towards an image, each tap gets its own."""
    *window, channels, filters = map(dims.fixed, kernel.shape)
    if filters > _NARROW or groups > 1 or channels <= _NARROW or math.prod(window) > _MOST_TERMS:
        return ops.conv(x, kernel, [1] * len(window), dilations, groups=groups)
    matrix = ops.reshape(ops.move_axis(kernel, -2, 0), (channels, -1))
    if is_among_zeros(x) and x.inputs[0].shape[-1] == channels:
        products = placed(ops.matmul(x.inputs[0], matrix), x.op.sizes(), (*x.shape[:-1], matrix.shape[1]))
    else:
        products = ops.matmul(x, matrix)
    space = [size - (taps - 1) * d for size, taps, d in zip(x.shape[1:-1], window, dilations, strict=True)]
    corners = (
        (0, *map(operator.mul, tap, dilations), i * filters) for i, tap in enumerate(np.ndindex(*window))
    )
    return reduce(operator.add, (cropped(products, at, (x.shape[0], *space, filters)) for at in corners))


def _fewer(count: Dim, enough: Dim) -> Dim:
    """The smaller of the two, if that is known before the call."""
    return enough if isinstance(count, int) and isinstance(enough, int) and 0 < enough < count else count


def _at_most(x: Tensor, shape: dims.Shape) -> Tensor:
    return cropped(x, [0] * x.rank, [*map(_fewer, shape, x.shape)])


def _interleaved(phases: list[Tensor], strides: Sequence[int]) -> Tensor:
    batch, *counts, channels = phases[0].shape
    if len(phases) == 1:
        return phases[0]
    parts = [ops.reshape(x, (batch, *(n for count in counts for n in (count, 1)), channels)) for x in phases]
    for axis, stride in reversed(list(enumerate(strides))):
        parts = [ops.concat(parts[i : i + stride], 2 * axis + 2) for i in range(0, len(parts), stride)]
    return ops.reshape(parts[0], (batch, *map(operator.mul, counts, strides), channels))


def push_pooling(op: p.Pooled, y: Tensor, x: Tensor, tangent: Tensor) -> Tensor:
    windows = _patches(op, tangent)
    if op.kind == "max":
        winners = ops.reshape(_first_maxima(op, y, x), (*y.shape[:-1], *[1] * len(op.window), y.shape[-1]))
        windows = ops.where(ops.equal(winners, _tap_numbers(op, x.dtype)), windows, 0)
    return ops.reduce("sum", windows, range(x.rank - 1, windows.rank - 1))


def pull_pooling(op: p.Pooled, y: Tensor, x: Tensor, g: Tensor) -> Tensor:
    """The element `q s + r` is the tap `j s + r` of the window `q - j`, for each j below `reaches`."""
    rank, axes = len(op.window), range(1, x.rank - 1)
    reaches = [dims.fixed(dims.ceil_div(taps, s)) for taps, s in zip(op.window, op.strides, strict=True)]
    leads = [reach - 1 for reach in reaches]
    geometry = zip(x.shape[1:-1], op.strides, y.shape[1:-1], leads, strict=True)
    counts = [_fewer(dims.ceil_div(size, s), windows + lead) for size, s, windows, lead in geometry]

    def by_reach(z: Tensor) -> Tensor:
        """[batch, *j, q, 1, q, 1, ..., channel]"""
        lengths = map(operator.add, leads, map(dims.maximum, counts, z.shape[1:-1]))
        z = placed(z, (0, *leads, 0), (z.shape[0], *lengths, z.shape[-1]))
        back = [(axis, -1, reach) for axis, reach in zip(axes, reaches, strict=True)]
        along = [move for axis in axes for move in ((axis, 1, counts[axis - 1]), (None, 1, 1))]
        return view(z, (0, *leads, 0), [(0, 1, z.shape[0]), *back, *along, (rank + 1, 1, z.shape[-1])])

    numbers = np.full([reach * s for reach, s in zip(reaches, op.strides, strict=True)], -1)  # -1 is no tap
    numbers[tuple(map(slice, op.window))] = np.arange(math.prod(op.window)).reshape(op.window)
    numbers = numbers.reshape([n for pair in zip(reaches, op.strides, strict=True) for n in pair])
    numbers = numbers.transpose([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
    taps = ops.constant(numbers.reshape(1, *reaches, *(n for s in op.strides for n in (1, s)), 1), x.dtype)
    operands = [by_reach(g), taps, *([by_reach(_first_maxima(op, y, x))] if op.kind == "max" else [])]

    def share(g: Tensor, tap: Tensor, winner: Tensor | None = None) -> Tensor:
        return ops.where(tap >= 0 if winner is None else ops.equal(winner, tap), g, 0)

    if math.prod(reaches) > _MOST_TERMS:
        phased = ops.reduce("sum", share(*operands), axes)
    else:
        terms = (share(*(ops.index(z, [slice(None), *j]) for z in operands)) for j in np.ndindex(*reaches))
        phased = reduce(operator.add, terms)
    whole = ops.reshape(phased, (x.shape[0], *map(operator.mul, counts, op.strides), x.shape[-1]))
    return placed(_at_most(whole, x.shape), [0] * x.rank, x.shape)


def _first_maxima(op: p.Pooled, y: Tensor, x: Tensor) -> Tensor:
    """The number of the first tap of each window that holds its maximum, as a float."""
    windows, count = _patches(op, x), math.prod(op.window)
    if count > _MOST_TERMS:
        largest = ops.reshape(y, (*y.shape[:-1], *[1] * len(op.window), y.shape[-1]))
        candidates = ops.where(ops.equal(windows, largest), _tap_numbers(op, x.dtype), count)
        return ops.reduce("min", candidates, range(x.rank - 1, windows.rank - 1))
    first = ops.constant(count - 1, x.dtype)
    for number, tap in reversed(list(enumerate(np.ndindex(*op.window)))[:-1]):
        first = ops.where(ops.equal(ops.index(windows, [..., *tap, slice(None)]), y), number, first)
    return ops.broadcast_to(first, y.shape)


def _patches(op: p.Pooled, x: Tensor) -> Tensor:
    return ops.patches(x, op.window, op.strides, [1] * len(op.window), "valid")


def _tap_numbers(op: p.Pooled, dtype: str) -> Tensor:
    return ops.constant(np.arange(math.prod(op.window)).reshape(*op.window, 1), dtype)
