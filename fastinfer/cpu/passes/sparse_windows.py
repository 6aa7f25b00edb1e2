"""Packs a pruned matrix for the sparse kernel's single rows on AVX-512.

A strip of columns goes down the matrix in steps. A step's window begins at the first weight that is left in
the strip, and each column takes its next weight if that lies within. With 90% zeros, seven in ten do.
"""

from __future__ import annotations

import numpy as np

from fastinfer.cpu.primitives import STEPS_AT_ONCE, STRIP, WINDOW
from fastinfer.graph import dims
from fastinfer.graph.oracle import Array
from fastinfer.graph.tensor import Tensor, precompute
from fastinfer.passes import Guards

_STEP_COST = 4  # in weights whose inputs are gathered
_NONE = 1 << 30  # in place of the k of a weight


def pack(matrix: Tensor, gathered_weights: int, guards: Guards) -> tuple[Tensor, ...]:
    """The operands that `Sparse.in_windows` adds; or none, if it is quicker to gather for so many weights."""
    depth, columns = map(dims.fixed, matrix.shape)
    starts = precompute(_starts, [matrix], (dims.ceil_div(columns, STRIP) + 1,), "int64")
    steps = int(guards.value_of(starts)[-1] * 1.05) + 1  # with room for other weights that are pruned alike
    if depth < WINDOW or steps * _STEP_COST > gathered_weights:
        return ()
    guards.assume(starts <= steps)
    ks = precompute(_ks, [matrix, starts], (steps, STRIP), "int32", steps)
    firsts = precompute(_firsts, [ks], (steps,), "uint16", depth)
    picks = precompute(_picks, [ks, firsts], ks.shape, "uint8")
    return starts, firsts, picks, precompute(_weights, [matrix, starts, ks], ks.shape, "float32")


def _schedule(matrix: Array) -> Array:
    """The k that each column takes, as [strip, step, column within it]."""
    columns, ks = np.nonzero(matrix.T)
    numbers = np.arange(dims.fixed(dims.round_up(matrix.shape[1], STRIP))).reshape(-1, STRIP)
    upcoming, ends = (np.searchsorted(columns, numbers + i) for i in (0, 1))
    ks, steps = np.append(ks, _NONE).astype("int32"), list[Array]()
    while (upcoming < ends).any() or len(steps) % STEPS_AT_ONCE or not steps:
        wanted = np.where(upcoming < ends, ks[upcoming], _NONE)
        steps.append(np.where(wanted < wanted.min(1, keepdims=True) + WINDOW, wanted, _NONE))
        upcoming += steps[-1] != _NONE
    return np.stack(steps, 1)


def _starts(matrix: Array) -> Array:
    counts = (_schedule(matrix).min(2) != _NONE).sum(1)
    return np.cumsum(np.append(0, counts + -counts % STEPS_AT_ONCE))


def _ks(matrix: Array, starts: Array, steps: int) -> Array:
    schedule = _schedule(matrix)
    taken = schedule[np.arange(schedule.shape[1]) < np.diff(starts)[:, None]]
    return np.pad(taken, [(0, steps - len(taken)), (0, 0)], constant_values=_NONE)


def _firsts(ks: Array, depth: int) -> Array:
    """The first k of each step's window. One that would pass the end of the row moves back."""
    firsts: Array = np.minimum(ks.min(1), depth - WINDOW)
    return firsts


def _picks(ks: Array, firsts: Array) -> Array:
    return np.where(ks == _NONE, 0, ks - firsts[:, None])


def _weights(matrix: Array, starts: Array, ks: Array) -> Array:
    steps, lanes = np.nonzero(ks != _NONE)
    strips = np.searchsorted(starts, steps, side="right") - 1
    weights = np.zeros(ks.shape, matrix.dtype)
    weights[steps, lanes] = matrix[ks[steps, lanes], strips * STRIP + lanes]
    return weights
