"""Packs narrow weights into the 32-bit words of `Tiled`. These run at load time."""

from __future__ import annotations

import numpy as np

from fastinfer.graph.oracle import Array


def byte_words(matrix: Array) -> Array:
    """int8[4 k, column] as int32[k, column]."""
    depth, columns = matrix.shape
    grouped = matrix.astype("int8", copy=False).reshape(depth // 4, 4, columns).swapaxes(1, 2)
    return np.ascontiguousarray(grouped).view("<i4")[..., 0]


def offset_correction(matrix: Array) -> Array:
    """The bias that makes up for 128 added to each input."""
    sums: Array = matrix.sum(0, dtype="int32")
    return sums * -128


def bfloat16_words(panels: Array, biased: bool, lanes: int) -> Array:
    """float32[panel, biased + k, column] as int32[panel, 2 biased + k, column / 2]."""
    (count, _, width), rows = panels.shape, int(biased)
    bits = np.ascontiguousarray(panels, "float32").view("uint32")
    pairs = bfloat16_bits(bits[:, rows:]).reshape(count, -1, width // lanes // 2, 2, lanes)
    words = (pairs[:, :, :, 0] | pairs[:, :, :, 1] << 16).reshape(count, -1, width // 2)
    return np.concatenate([bits[:, :rows].reshape(count, 2 * rows, width // 2), words], 1).view("int32")


def bfloat16_bits(bits: Array) -> Array:
    """The bits of the nearest bfloat16, and of the even one in a tie. NaN stays NaN."""
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(bits & 0x7FFFFFFF > 0x7F800000, np.uint32(0x7FC0), rounded)
