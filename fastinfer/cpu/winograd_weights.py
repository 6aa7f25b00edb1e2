"""The load-time arithmetic of Winograd's convolution. `tuned/winograd.py` explains the method."""

from __future__ import annotations

import numpy as np

from fastinfer.graph.oracle import Array

# The polynomials are evaluated at 0, at plus and minus each of these, and at infinity. The usual 1 and 2
# for tiles of four would lose about twice as much to rounding.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}
_UNIT = 2.0**30  # so that energies neither overflow nor vanish, for pixels from 1e-27 to 1e8
_LEAST_WEIGHT = 1e-12  # a value that would overflow a transform does so to its energy, in any channel


def filter_transform(size: int) -> Array:
    """G, which takes a filter's three taps to the points."""
    points = finite_points(size)
    rows = [x ** np.arange(3) / np.prod([x - other for other in points if other != x]) for x in points]
    return np.array([*rows, [0, 0, 1]])


def finite_points(size: int) -> list[float]:
    return [0.0, *(sign * x for x in POINTS[size] for sign in (1, -1))]


def weighting(kernel: Array, bias: Array | None = None) -> Array:
    """A weight for each channel, and last the energy of a typical bias, which every window has as well."""
    squares = np.einsum("ijcf,ijcf->cf", kernel, kernel).astype("float64")
    totals = squares.sum(0)
    is_live = totals != 0
    shares = (squares[:, is_live] / totals[is_live]).sum(1) / (9 * max(is_live.sum(), 1))
    floor = np.median(bias[is_live] ** 2 / totals[is_live]) if bias is not None and is_live.any() else 0
    return np.append(np.sqrt(shares) * _UNIT + _LEAST_WEIGHT, floor * _UNIT**2)
