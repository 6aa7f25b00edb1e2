"""The load-time arithmetic of Winograd's convolution. `tuned/winograd.py` explains the method."""

from __future__ import annotations

import numpy as np

from fastinfer.graph.oracle import Array

# The polynomials are evaluated at plus and minus each of these, at infinity, and at 0 if the number of points
# is even. They lose least to rounding: for six points, half as much as the usual 1 and 2.
_PAIRS = ((), (1.0,), (0.625, 1.5), (0.5, 1.0, 2.0))
_UNIT = 2.0**30  # so that energies neither overflow nor vanish, for pixels from 1e-27 to 1e8
_LEAST_WEIGHT = 1e-12  # a value that would overflow a transform does so to its energy, in any channel


def filter_transform(taps: int, side: int) -> Array:
    """G, which takes a filter's taps along one axis to `side` points."""
    points = finite_points(side)
    rows = [x ** np.arange(taps) / np.prod([x - other for other in points if other != x]) for x in points]
    return np.array([*rows, np.eye(taps)[-1]])


def paired_points(side: int) -> tuple[float, ...]:
    return _PAIRS[(side - 1) // 2]


def finite_points(side: int) -> list[float]:
    return [0.0] * (side % 2 == 0) + [sign * x for x in paired_points(side) for sign in (1, -1)]


def weighting(kernel: Array, bias: Array | None = None) -> Array:
    """A weight for each channel, and last the energy of a typical bias, which every window has as well."""
    taps = kernel.reshape(-1, *kernel.shape[-2:])
    squares = np.einsum("tcf,tcf->cf", taps, taps).astype("float64")
    totals = squares.sum(0)
    is_live = totals != 0
    shares = (squares[:, is_live] / totals[is_live]).sum(1) / (len(taps) * max(is_live.sum(), 1))
    floor = np.median(bias[is_live] ** 2 / totals[is_live]) if bias is not None and is_live.any() else 0
    return np.append(np.sqrt(shares) * _UNIT + _LEAST_WEIGHT, floor * _UNIT**2)
