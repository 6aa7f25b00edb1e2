"""bfloat16, the upper half of a float32. It is held as uint16, or two to an int32 lane."""

from __future__ import annotations

from fastinfer.cpu.vector.values import Value


def narrowed(x: Value) -> Value:
    """The nearest one, and the even one in a tie. NaN stays NaN."""
    bits = x.view("uint32")
    return x.differs(x).select(0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16).cast("uint16")


def widened(words: Value, half: int = 0) -> Value:
    """The lower or the upper half of each word, as float32."""
    return (words & -(1 << 16) if half else words << 16).view("float32")


def paired(first: Value, second: Value, half: int) -> Value:
    """Words that each hold that half of a word of `first`, and then the same of `second`."""
    count = 2 * first.lanes
    picks = [start + lane for lane in range(half, count, 2) for start in (0, count)]
    return first.view("int16").shuffle(picks, second.view("int16")).view("int32")


def add_pair_products(total: Value, a: Value, b: Value) -> Value:
    """Adds the two products of each lane's pairs. Only for a target that `has_bfloat16_dot`."""
    code, lanes = total.code, total.lanes
    kind = f"<{2 * lanes} x bfloat>"
    pairs = [f"{kind} {code.assign(f'bitcast {x} to {kind}')}" for x in (a, b)]
    is_neon = code.target.isa == "neon"
    name = "aarch64.neon.bfdot.v4f32.v8bf16" if is_neon else f"x86.avx512bf16.dpbf16ps.{32 * lanes}"
    return code.external(f"llvm.{name}", [total, *pairs], "float32", lanes)
