"""Unsigned 64-bit arithmetic in the graph, for hashes.

Numba assumes that signed integers never overflow, and its code is wrong where they do. So a number is two
halves of 32 bits, each in an int64, and no step leaves that dtype's range.
"""

from __future__ import annotations

from dataclasses import dataclass

from fastinfer.graph import ops
from fastinfer.graph.tensor import Operand, Tensor

_HALF = (1 << 32) - 1


def shifted(x: Operand, bits: Operand) -> Tensor:
    return ops.elementwise("shift_right", x, bits)


@dataclass(frozen=True)
class Uint64:
    """A tensor of numbers that wrap around at 2**64."""

    high: Tensor
    low: Tensor

    @staticmethod
    def of(x: Uint64 | Tensor | int) -> Uint64:
        """A tensor must be int64, and keeps its bits."""
        if isinstance(x, int):
            return Uint64(ops.constant(x >> 32 & _HALF, "int64"), ops.constant(x & _HALF, "int64"))
        return x if isinstance(x, Uint64) else Uint64(shifted(x, 32) & _HALF, x & _HALF)

    def __xor__(self, other: Uint64 | int) -> Uint64:
        other = Uint64.of(other)
        return Uint64(self.high ^ other.high, self.low ^ other.low)

    def __add__(self, other: Uint64 | int) -> Uint64:
        other = Uint64.of(other)
        low = self.low + other.low
        return Uint64((self.high + other.high + shifted(low, 32)) & _HALF, low & _HALF)

    def __mul__(self, other: Uint64 | int) -> Uint64:
        # With the halves of one factor between -2**31 and 2**31, each product of halves fits.
        other = Uint64.of(other)
        low_factor, high_factor = _signed(other.low), _signed((other.high + shifted(other.low, 31)) & _HALF)
        low = self.low * low_factor
        high = shifted(low, 32) + (self.low * high_factor & _HALF) + (self.high * low_factor & _HALF)
        return Uint64(high & _HALF, low & _HALF)

    def __mod__(self, divisor: int) -> Tensor:
        """As int64."""
        bits = _signed(self.high) * (1 << 32) + self.low
        rest = ops.elementwise("remainder", bits, divisor)
        rest = rest + ops.cast(bits < 0, "int64") * ((1 << 64) % divisor - divisor)
        return rest + ops.cast(rest < 0, "int64") * divisor

    def rotated(self, bits: int) -> Uint64:
        """To the right."""
        high, low = (self.low, self.high) if bits >= 32 else (self.high, self.low)
        bits %= 32
        if not bits:
            return Uint64(high, low)
        carry = 1 << 32 - bits
        return Uint64(shifted(high, bits) | low * carry & _HALF, shifted(low, bits) | high * carry & _HALF)

    def mixed(self) -> Uint64:
        """x ^ x >> 47"""
        return Uint64(self.high, self.low ^ shifted(self.high, 15))


def choose(condition: Tensor, a: Uint64, b: Uint64) -> Uint64:
    return Uint64(ops.where(condition, a.high, b.high), ops.where(condition, a.low, b.low))


def _signed(half: Tensor) -> Tensor:
    return (half ^ 1 << 31) - (1 << 31)
