"""TensorFlow's hashes of integers, computed in the graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.hashes import siphash
from fastinfer.layers.hashes.farmhash import K0, K1, K2
from fastinfer.layers.hashes.unsigned import Uint64, choose, shifted

DEFAULT_CROSS_KEY = 0xDECAFCAFFE

_CROSS_FACTOR = 0xC6A4A7935BD1E995
_GROUP = 10**8  # as many digits as a word holds


def crossed(features: Sequence[Tensor], buckets: int, key: int = DEFAULT_CROSS_KEY) -> Tensor:
    """`tf.sparse.cross_hashed`, of integers as they are and of strings' fingerprints."""
    state, factor = Uint64.of(key), _CROSS_FACTOR
    for x in features:
        state = (state ^ factor ^ (Uint64.of(x) * factor).mixed() * factor) * factor
        state = (state.mixed() * factor).mixed()
    return state % buckets


def integer_bucket(x: Tensor, buckets: int, salt: Sequence[int] | None = None) -> Tensor:
    """The bucket of an integer, which is that of its decimal digits as a string."""
    text = _decimal(ops.cast(x, "int64"))
    return (_fingerprint(text) if salt is None else _siphash(text, salt)) % buckets


def signed(bits: int) -> int:
    """The int64 with these 64 bits."""
    return (bits + (1 << 63)) % (1 << 64) - (1 << 63)


@dataclass(frozen=True)
class _Decimal:
    """Up to 20 characters, in words of eight whose lowest byte comes first."""

    size: Tensor
    words: list[Tensor]  # three, from the first character on, and filled up with zero bytes
    tail: list[Tensor]  # the last 16 digits, with zeros in front


def _decimal(x: Tensor) -> _Decimal:
    sign, less_sign = ops.cast(x < 0, "int64"), ops.where(x < 0, ~x, x)  # 2**63 itself would not fit
    upper = ops.elementwise("floor_divide", less_sign, _GROUP)
    low = less_sign - upper * _GROUP + sign
    upper, low = upper + ops.cast(low >= _GROUP, "int64"), ops.where(low < _GROUP, low, 0)
    top = ops.elementwise("floor_divide", upper, _GROUP)
    middle = upper - top * _GROUP
    leading = ops.where(top > 0, top, ops.where(upper > 0, middle, low))
    size = sign + 1 + (ops.cast(top > 0, "int64") + ops.cast(upper > 0, "int64")) * 8
    for power in range(1, 8):
        size = size + ops.cast(leading >= 10**power, "int64")

    # Move the 24 digits forward past their leading zeros: by whole words, and then by bytes.
    digits = [_eight_digits(group) for group in (top, middle, low)]
    padded = digits + [ops.constant(0, "int64")] * 2
    moved = [ops.where(size > 16, padded[i], ops.where(size > 8, *padded[i + 1 : i + 3])) for i in range(3)]
    bits = (-size & 7) * 8
    leaving, scale = shifted(1 << 56, 56 - bits) - 1, shifted(1 << 56, bits)
    words = [shifted(word, bits) for word in moved]
    words[0] = words[0] + (moved[1] & leaving) * scale * 256 + sign * (ord("-") - ord("0"))
    words[1] = words[1] + (moved[2] & leaving) * scale * 256
    return _Decimal(size, words, digits[1:])


def _eight_digits(group: Tensor) -> Tensor:
    """The characters of a number below 10**8. Each step halves all fields, dividing by multiplication."""
    high = shifted(group * 109_951_163, 40)
    fields = high + (group - high * 10_000) * (1 << 32)
    high = shifted(fields * 10_486, 20) & 0x0000007F0000007F
    fields = high + (fields - high * 100) * (1 << 16)
    high = shifted(fields * 103, 10) & 0x000F000F000F000F
    return high + (fields - high * 10) * (1 << 8) + 0x3030303030303030


def _fingerprint(text: _Decimal) -> Uint64:
    """`farmhash.fingerprint`, with its cases for up to 3, 7, 16 and 32 bytes side by side."""
    size, start = text.size, text.words[0]
    first, second, before_last = map(Uint64.of, (start, text.words[1], text.tail[0]))
    factor, last = Uint64.of(size * 2) + K2, Uint64.of(ops.where(size > 8, text.tail[1], start))

    def from_byte(position: Tensor) -> Tensor:
        return shifted(start, (position & 7) * 8)

    y = Uint64.of((start & 0xFF) + (from_byte(shifted(size, 1)) & 0xFF) * 256)
    z = Uint64.of(size + (from_byte(size - 1) & 0xFF) * 4)
    up_to_3 = (y * K2 ^ z * K0).mixed() * K2
    up_to_7 = Uint64.of(size + first.low * 8), Uint64.of(from_byte(size - 4))
    a = first + K2
    up_to_16 = last.rotated(37) * factor + a, (a.rotated(25) + last) * factor
    a, c = first * K1, last * factor
    up_to_32 = (a + second).rotated(43) + c.rotated(30) + before_last * K2, a + (second + K2).rotated(18) + c
    u, v = (
        choose(size > 16, long, choose(size > 7, medium, short))
        for short, medium, long in zip(up_to_7, up_to_16, up_to_32, strict=True)
    )
    return choose(size > 3, ((v ^ ((u ^ v) * factor).mixed()) * factor).mixed() * factor, up_to_3)


def _siphash(text: _Decimal, salt: Sequence[int]) -> Uint64:
    def rotate_left(x: Uint64, bits: int) -> Uint64:
        return x.rotated(64 - bits)

    state = [Uint64.of(word) for word in siphash.initial_state(salt)]
    last = shifted(text.size, 3)  # the word whose highest byte is the size
    for i, word in enumerate(text.words):
        marked = word + ops.where(ops.equal(last, i), text.size * (1 << 56), 0)
        following = siphash.absorb(state, Uint64.of(marked), rotate_left)
        state = [choose(last >= i, new, old) for new, old in zip(following, state, strict=True)]
    result: Uint64 = siphash.digest(state, rotate_left)
    return result
