"""Exact products of bytes. Each int32 lane holds four, whose products are added into the lane of a total."""

from __future__ import annotations

from fastinfer.cpu.vector.values import Value, bits_of

_X86_NAMES = {  # by the number of int32 lanes
    "dpbusd": {lanes: f"avx512.vpdpbusd.{32 * lanes}" for lanes in (4, 8, 16)},
    "maddubs": {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"},
    "sign": {4: "ssse3.psign.b.128", 8: "avx2.psign.b"},
    "maddwd": {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"},
}


def add_products(total: Value, a: Value, weights: Value, is_signed: bool, can_negate: bool) -> Value:
    """Adds each lane's four products to `total`. The weights are signed; with `can_negate`, none is -128."""
    code, target, lanes = total.code, total.code.target, total.lanes
    if target.reads_bytes_unsigned:
        assert not is_signed
        return _x86("dpbusd", [total, a, weights], "int32")
    if target.has_byte_dot:
        operands = [total, a.view("int8"), weights.view("int8")]
        return code.external("llvm.aarch64.neon.sdot.v4i32.v16i8", operands, "int32", lanes)
    if (not is_signed and target.isa in ("avx2", "avx512")) or (
        can_negate and is_signed and target.moves_byte_signs
    ):
        a, weights = a.view("int8"), weights.view("int8")
        if is_signed:
            a, weights = abs(a), _x86("sign", [weights, a], "int8")
        # The sums of two products saturate at 32,767, and 2 * 127 * 128 is less.
        pairs = _x86("maddubs", [a, weights], "int16")
        return total + _x86("maddwd", [pairs, code.constant(1, "int16", 2 * lanes)], "int32")
    for x, w in zip(_even_and_odd(a), _even_and_odd(weights), strict=True):
        if target.isa == "neon":
            total += code.external("llvm.aarch64.neon.saddlp.v4i32.v8i16", [x * w], "int32", lanes)
        else:
            total += _x86("maddwd", [x, w], "int32")
    return total


def _even_and_odd(words: Value) -> tuple[Value, Value]:
    halves = words.view("int16")
    return halves << 8 >> 8, halves >> 8


def _x86(instruction: str, operands: list[Value], dtype: str) -> Value:
    words = operands[0].view("int32").lanes
    name = f"llvm.x86.{_X86_NAMES[instruction][words]}"
    return operands[0].code.external(name, operands, dtype, words * 32 // bits_of(dtype))
