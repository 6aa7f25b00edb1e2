"""Other ways in which files store the kernel, recurrent kernel and bias of a recurrent cell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.formats import OtherLayout

Arrays = list[NDArray[Any]]

# Keras 1 stored an LSTM's gates as input, candidate, forget, output.
KERAS1_LSTM_GATES = (0, 2, 1, 3)
KERAS1_GRU_GATES = (0, 1, 2)


def gate_by_gate(
    gates: Sequence[int], features: int, units: int, window: Sequence[int] = (), filters_first: bool = False
) -> OtherLayout:
    """Keras 1: three arrays for each gate. `gates` says where the file has each gate of today's order."""

    def shape(rows: int) -> tuple[int, ...]:
        return (units, rows, *window) if filters_first else (*window, rows, units)

    def convert(arrays: Arrays) -> Arrays:
        if filters_first:
            arrays = [np.moveaxis(x, (0, 1), (-1, -2)) if x.ndim > 1 else x for x in arrays]
        return [np.concatenate([arrays[3 * gate + part] for gate in gates], axis=-1) for part in range(3)]

    return OtherLayout([shape(features), shape(units), (units,)] * len(gates), convert)


def cudnn(gates: int, features: int, units: int, sums_biases: bool) -> OtherLayout:
    """Each gate's block holds the elements of its transpose, and both kernels have a bias."""

    def untangle(kernel: NDArray[Any]) -> NDArray[Any]:
        return np.hstack([block.reshape(units, -1).T for block in np.hsplit(kernel, gates)])

    def convert(arrays: Arrays) -> Arrays:
        kernel, recurrent_kernel, bias = arrays
        biases = bias.reshape(2, -1)
        return [untangle(kernel), untangle(recurrent_kernel), biases.sum(axis=0) if sums_biases else biases]

    return OtherLayout([(features, gates * units), (units, gates * units), (2 * gates * units,)], convert)
