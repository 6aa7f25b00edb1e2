"""SipHash-2-4, by which TensorFlow sorts strings into buckets when it is given a salt."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

_MASK = (1 << 64) - 1
_START = (0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573)

# The steps serve Python's integers and the graph's tensors alike, given a left rotation of 64 bits.
Rotate = Callable[[Any, int], Any]


def siphash(data: bytes, salt: Sequence[int]) -> int:
    padded = data + bytes(7 - len(data) % 8) + bytes([len(data) % 256])
    state = initial_state(salt)
    for start in range(0, len(padded), 8):
        state = absorb(state, int.from_bytes(padded[start : start + 8], "little"), _rotate)
    return int(digest(state, _rotate) & _MASK)


def initial_state(salt: Sequence[int]) -> list[int]:
    return [word ^ (key & _MASK) for word, key in zip(_START, [*salt, *salt], strict=True)]


def absorb(state: Sequence[Any], word: Any, rotate: Rotate) -> list[Any]:
    first, *others = _rounds([*state[:3], state[3] ^ word], 2, rotate)
    return [first ^ word, *others]


def digest(state: Sequence[Any], rotate: Rotate) -> Any:
    a, b, c, d = _rounds([*state[:2], state[2] ^ 0xFF, state[3]], 4, rotate)
    return a ^ b ^ c ^ d


def _rounds(state: Sequence[Any], count: int, rotate: Rotate) -> list[Any]:
    a, b, c, d = state
    for _ in range(count):
        a, c = a + b, c + d
        b, d = rotate(b, 13) ^ a, rotate(d, 16) ^ c
        a, c = rotate(a, 32) + d, c + b
        b, d, c = rotate(b, 17) ^ c, rotate(d, 21) ^ a, rotate(c, 32)
    return [a, b, c, d]


def _rotate(value: int, bits: int) -> int:
    value &= _MASK
    return (value << bits | value >> 64 - bits) & _MASK
