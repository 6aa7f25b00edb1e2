"""FarmHash's Fingerprint64, by which TensorFlow sorts strings into buckets.

The letters are those of the algorithm's definition. Python's integers do not wrap, so each is cut to 64
bits before its high bits can reach the low ones.
"""

from __future__ import annotations

_MASK = (1 << 64) - 1
K0, K1, K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def fingerprint(data: bytes) -> int:
    size = len(data)
    return (_up_to_16(data) if size <= 16 else _up_to_64(data) if size <= 64 else _long(data)) & _MASK


def _word(data: bytes, start: int, size: int = 8) -> int:
    start %= len(data)
    return int.from_bytes(data[start : start + size], "little")


def _rotate(value: int, bits: int) -> int:
    value &= _MASK
    return (value >> bits | value << 64 - bits) & _MASK


def _mix(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _combine(u: int, v: int, factor: int) -> int:
    return _mix((v ^ _mix((u ^ v) * factor)) * factor) * factor & _MASK


def _up_to_16(data: bytes) -> int:
    size, factor = len(data), K2 + 2 * len(data)
    if size >= 8:
        a, b = _word(data, 0) + K2, _word(data, -8)
        return _combine(_rotate(b, 37) * factor + a, (_rotate(a, 25) + b) * factor, factor)
    if size >= 4:
        return _combine(size + (_word(data, 0, 4) << 3), _word(data, -4, 4), factor)
    if size:
        return _mix((data[0] + (data[size // 2] << 8)) * K2 ^ (size + (data[-1] << 2)) * K0) * K2
    return K2


def _up_to_64(data: bytes) -> int:
    factor, is_short = K2 + 2 * len(data), len(data) <= 32
    a, b = _word(data, 0) * (K1 if is_short else K2), _word(data, 8)
    c, d = _word(data, -8) * factor, _word(data, -16) * K2
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    z = _combine(y, a + _rotate(b + K2, 18) + c, factor)
    if is_short:
        return z
    e, f = _word(data, 16) * factor, _word(data, 24)
    g, h = (y + _word(data, -32)) * factor, (z + _word(data, -24)) * factor
    return _combine(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


def _long(data: bytes) -> int:
    y = 81 * K1 + 113
    state = [81 * K2 + _word(data, 0), y, _mix(y * K2 + 113) * K2, 0, 0, 0, 0]  # x, y, z, v0, v1, w0, w1
    for start in range(0, len(data) - 64, 64):
        state = _absorb(state, data[start : start + 64], K1, 1)
    x, y, z, v0, v1, w0, w1 = state
    factor = K1 + ((z & 0xFF) << 1)
    w0 += (len(data) - 1) & 63
    x, y, z, v0, v1, w0, w1 = _absorb([x, y, z, v0 + w0, v1, v0 + 2 * w0, w1], data[-64:], factor, 9)
    return _combine(_combine(v0, w0, factor) + _mix(y) * K0 + z, _combine(v1, w1, factor) + x, factor)


def _absorb(state: list[int], block: bytes, factor: int, weight: int) -> list[int]:
    x, y, z, v0, v1, w0, w1 = state
    words = [_word(block, start) for start in range(0, 64, 8)]
    x = _rotate(x + y + v0 + words[1], 37) * factor ^ w1 * weight
    y = _rotate(y + v1 + words[6], 42) * factor + v0 * weight + words[5]
    z = _rotate(z + w0, 33) * factor
    v, w = _weak_hash(words[:4], v1 * factor, x + w0), _weak_hash(words[4:], z + w1, y + words[2])
    return [value & _MASK for value in (z, y, x, *v, *w)]


def _weak_hash(words: list[int], a: int, b: int) -> tuple[int, int]:
    first = a + words[0]
    total = first + words[1] + words[2]
    return total + words[3], _rotate(b + first + words[3], 21) + _rotate(total, 44) + first
