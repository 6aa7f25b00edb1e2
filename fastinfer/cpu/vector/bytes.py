"""Exact products of bytes. Each int32 lane holds four, whose products are added into the lane of a total."""

from __future__ import annotations

from fastinfer.cpu.target import Target
from fastinfer.cpu.vector.values import Value, bits_of

_X86_NAMES = {  # by the number of int32 lanes
    "dpbusd": {lanes: f"avx512.vpdpbusd.{32 * lanes}" for lanes in (4, 8, 16)},
    "maddubs": {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"},
    "sign": {4: "ssse3.psign.b.128", 8: "avx2.psign.b"},
    "maddwd": {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"},
}


def wants_unsigned(target: Target) -> bool:
    """Whether the left operand is read as 0 to 255. If not, an unsigned one must be below 128."""
    return target.has_byte_dot and target.isa != "neon"


def spare_registers(target: Target, is_signed: bool) -> int:
    """What `add_products` needs beside the operands of a float's multiply-add."""
    return 0 if target.has_byte_dot else 3 if is_signed or target.isa in ("sse", "neon") else 2


def moves_signs(target: Target, is_signed: bool) -> bool:
    """Whether it is quicker to move the left operand's signs to the weights, if none of those is -128."""
    return is_signed and target.isa == "avx2" and not target.has_byte_dot


def add_products(total: Value, a: Value, weights: Value, is_signed: bool, can_negate: bool) -> Value:
    """The weights are always signed. `can_negate` says that none is -128."""
    code, target, lanes = total.code, total.code.target, total.lanes
    if wants_unsigned(target):
        assert not is_signed
        return _x86("dpbusd", [total, a, weights], "int32")
    if target.has_byte_dot:
        operands = [total, a.view("int8"), weights.view("int8")]
        return code.external("llvm.aarch64.neon.sdot.v4i32.v16i8", operands, "int32", lanes)
    if (not is_signed and target.isa in ("avx2", "avx512")) or (
        can_negate and moves_signs(target, is_signed)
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
