"""Scalars and vectors, with NumPy's operators."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from fastinfer.graph.dims import Symbolic

if TYPE_CHECKING:
    from fastinfer.cpu.vector.builder import Builder

Index: TypeAlias = "Value | Symbolic | int"  # an int64 scalar
Number: TypeAlias = "Value | Symbolic | float"


@cache
def bits_of(dtype: str) -> int:
    return 1 if dtype == "bool" else np.dtype(dtype).itemsize * 8


@cache
def ir_type(dtype: str, lanes: int = 0) -> str:
    element = {"float32": "float", "float64": "double"}.get(dtype) or f"i{bits_of(dtype)}"
    return f"<{lanes} x {element}>" if lanes else element


@cache
def ir_suffix(dtype: str, lanes: int) -> str:
    """The spelling of a type in an intrinsic's name."""
    return f"v{lanes}" * bool(lanes) + "if"[dtype.startswith("float")] + str(bits_of(dtype))


def ir_literal(number: float, dtype: str, lanes: int) -> str:
    if dtype.startswith("float"):
        rounded = ctypes.c_float(number).value if dtype == "float32" else number
        text = "0x" + struct.pack(">d", rounded).hex()
    else:
        text = str(bool(number)).lower() if dtype == "bool" else str(int(number))
    return f"splat ({ir_type(dtype)} {text})" if lanes else text


@dataclass(eq=False, slots=True)
class Value:
    code: Builder
    ref: str
    dtype: str
    lanes: int = 0  # 0 for a scalar, which is spread over the lanes when it meets a vector

    @property
    def type(self) -> str:
        return ir_type(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_signed(self) -> bool:
        return self.dtype.startswith("int")

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use code.if_then")

    def _emit(self, instruction: str, dtype: str | None = None, lanes: int | None = None) -> Value:
        ref = self.code.assign(instruction)
        return Value(self.code, ref, dtype or self.dtype, self.lanes if lanes is None else lanes)

    def _alike(self, *others: Number) -> list[Value]:
        """This value and the others, in its dtype and with one number of lanes."""
        lanes = max(x.lanes for x in (self, *others) if isinstance(x, Value))
        return [self.code.value(x, self.dtype, lanes) for x in (self, *others)]

    def _binary(self, other: Number, *opcodes: str, dtype: str | None = None) -> Value:
        """Emits an instruction. `opcodes` are for floats, signed and unsigned; the last serves the rest."""
        a, b = self._alike(other)
        kind = 0 if self.is_float else 1 if self.is_signed else 2
        return a._emit(f"{opcodes[min(kind, len(opcodes) - 1)]} {a}, {b.ref}", dtype)

    def _is_identity(self, other: Number, identity: int) -> bool:
        return not self.is_float and isinstance(other, int) and other == identity

    def __add__(self, other: Number) -> Value:
        return self if self._is_identity(other, 0) else self._binary(other, "fadd", "add")

    def __sub__(self, other: Number) -> Value:
        return self if self._is_identity(other, 0) else self._binary(other, "fsub", "sub")

    def __mul__(self, other: Number) -> Value:
        return self if self._is_identity(other, 1) else self._binary(other, "fmul", "mul")

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Number) -> Value:
        return self._alike(other)[1] - self

    def __truediv__(self, other: Number) -> Value:
        return self._binary(other, "fdiv")

    def __rtruediv__(self, other: Number) -> Value:
        return self._alike(other)[1] / self

    def __floordiv__(self, other: Number) -> Value:
        """Floor division by a positive divisor."""
        if self.is_float:
            return (self / other).intrinsic("floor")
        if self._is_identity(other, 1):
            return self
        sign = self >> bits_of(self.dtype) - 1 if self.is_signed else self & 0
        return (self ^ sign)._binary(other, "udiv") ^ sign

    def __rfloordiv__(self, other: Number) -> Value:
        return self._alike(other)[1] // self

    def divmod(self, divisor: Number) -> tuple[Value, Value]:
        """The quotient and remainder of integers that are not negative. It is cheaper than `//`."""
        quotient = self if self._is_identity(divisor, 1) else self._binary(divisor, "udiv")
        return quotient, self - quotient * divisor

    def truncated_remainder(self, divisor: Number) -> Value:
        """C's `%` and `fmod`: it has the dividend's sign."""
        return self._binary(divisor, "frem", "srem", "urem")

    def truncated_quotient(self, divisor: Number) -> Value:
        return self._binary(divisor, "fdiv", "sdiv", "udiv")

    def __neg__(self) -> Value:
        return self._emit(f"fneg {self}") if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def __and__(self, other: Number) -> Value:
        return self._binary(other, "and")

    def __or__(self, other: Number) -> Value:
        return self._binary(other, "or")

    def __xor__(self, other: Number) -> Value:
        return self._binary(other, "xor")

    def __lshift__(self, other: Number) -> Value:
        return self._binary(other, "shl")

    def __rshift__(self, other: Number) -> Value:
        return self._binary(other, "", "ashr", "lshr")

    def __lt__(self, other: Number) -> Value:
        return self._binary(other, "fcmp olt", "icmp slt", "icmp ult", dtype="bool")

    def __le__(self, other: Number) -> Value:
        return self._binary(other, "fcmp ole", "icmp sle", "icmp ule", dtype="bool")

    def __gt__(self, other: Number) -> Value:
        return self._binary(other, "fcmp ogt", "icmp sgt", "icmp ugt", dtype="bool")

    def __ge__(self, other: Number) -> Value:
        return self._binary(other, "fcmp oge", "icmp sge", "icmp uge", dtype="bool")

    def equals(self, other: Number) -> Value:
        return self._binary(other, "fcmp oeq", "icmp eq", dtype="bool")

    def differs(self, other: Number) -> Value:
        return self._binary(other, "fcmp une", "icmp ne", dtype="bool")

    def select(self, if_true: Number, if_false: Number) -> Value:
        """`np.where(self, if_true, if_false)`"""
        values = [x for x in (if_true, if_false) if isinstance(x, Value)]
        dtype, lanes = values[0].dtype if values else "int64", max(x.lanes for x in (self, *values))
        a, b = (self.code.value(x, dtype, lanes) for x in (if_true, if_false))
        return a._emit(f"select {self}, {a}, {b}")

    def at_least(self, bound: Number) -> Value:
        """The maximum, in one instruction. NaN in this value stays; NaN in `bound` is passed over."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Number) -> Value:
        return (self > bound).select(bound, self)

    def fma(self, factor: Number, addend: Number) -> Value:
        """`self * factor + addend`, rounded once where the CPU can."""
        return self.intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def intrinsic(self, name: str, *others: Number) -> Value:
        """An LLVM intrinsic whose operands and result have one type."""
        operands = self._alike(*others)
        full_name = f"llvm.{name}.{ir_suffix(self.dtype, operands[0].lanes)}"
        return self.code.external(full_name, operands, self.dtype, operands[0].lanes)

    def cast(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return self.differs(0)
        grows, to_float = bits_of(dtype) - bits_of(self.dtype), dtype.startswith("float")
        if self.is_float and not to_float:
            # By way of a signed integer, as C compilers go. Out of range the result is arbitrary, but fixed.
            wide = "int32" if bits_of(dtype) < 32 or dtype == "int32" else "int64"
            converted = self._emit(f"fptosi {self} to {ir_type(wide, self.lanes)}", wide)
            return converted._emit(f"freeze {converted}").cast(dtype)
        if self.is_float:
            opcode = "fpext" if grows > 0 else "fptrunc"
        elif to_float:
            opcode = "sitofp" if self.is_signed else "uitofp"
        else:
            opcode = (
                "trunc" if grows < 0 else "bitcast" if not grows else "sext" if self.is_signed else "zext"
            )
        return self._emit(f"{opcode} {self} to {ir_type(dtype, self.lanes)}", dtype)

    def view(self, dtype: str) -> Value:
        """The same bits under another dtype."""
        lanes = self.lanes * bits_of(self.dtype) // bits_of(dtype)
        return self._emit(f"bitcast {self} to {ir_type(dtype, lanes)}", dtype, lanes)

    def lane(self, index: int) -> Value:
        return self._emit(f"extractelement {self}, i32 {index}", lanes=0)

    def with_lane(self, index: int, scalar: Value) -> Value:
        return self._emit(f"insertelement {self}, {scalar}, i32 {index}")

    def shuffle(self, picks: Sequence[int], second: Value | None = None) -> Value:
        """The chosen lanes of this vector followed by `second`, which is zeros if not given."""
        other = f"{self.type} zeroinitializer" if second is None else second
        listed = ", ".join(f"i32 {pick}" for pick in picks)
        return self._emit(f"shufflevector {self}, {other}, <{len(picks)} x i32> <{listed}>", lanes=len(picks))

    def split(self, lanes: int) -> list[Value]:
        starts = range(0, self.lanes, lanes)
        return [self] if lanes >= self.lanes else [self.shuffle(range(i, i + lanes)) for i in starts]

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        single = self._emit(f"insertelement {ir_type(self.dtype, 1)} poison, {self}, i32 0", lanes=1)
        mask = f"<{lanes} x i32> zeroinitializer"
        return single._emit(f"shufflevector {single}, {single.type} poison, {mask}", lanes=lanes)

    def all_reduce(self, combine: Callable[[Value, Value], Value], group: int = 0) -> Value:
        """All lanes combined, in every lane; or those of each `group` lanes."""
        result, distance = self, (group or self.lanes) // 2
        while distance:
            result = combine(result, result.shuffle([lane ^ distance for lane in range(self.lanes)]))
            distance //= 2
        return result

    def compress(self, is_kept: Value) -> Value:
        """The chosen lanes moved to the front. The others are undefined."""
        name = f"llvm.experimental.vector.compress.{ir_suffix(self.dtype, self.lanes)}"
        return self.code.external(name, [self, is_kept, f"{self.type} undef"], self.dtype, self.lanes)

    def bits(self) -> Value:
        """A mask of fewer than 64 lanes as an integer, whose lowest bit is the first lane."""
        packed = self.code.assign(f"bitcast {self} to i{self.lanes}")
        return self._emit(f"zext i{self.lanes} {packed} to i64", "int64", 0)

    def any(self) -> Value:
        """Whether a mask is true in any lane."""
        packed = self.code.assign(f"bitcast {self} to i{self.lanes}")
        return self._emit(f"icmp ne i{self.lanes} {packed}, 0", "bool", 0)

    def lowest_bit(self) -> Value:
        """The position of the lowest one, in an integer that is not zero."""
        return self.code.external(f"llvm.cttz.{ir_suffix(self.dtype, 0)}", [self, "i1 true"], self.dtype)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = total.fma(x, coefficient)
    return total


def transposed(lines: Sequence[Value]) -> list[Value]:
    """A square of vectors, whose side is a power of two."""
    side = len(lines)
    halves = [[half + lane // 2 + lane % 2 * side for lane in range(side)] for half in (0, side // 2)]
    for _ in range(side.bit_length() - 1):
        lines = [lines[i].shuffle(half, lines[i + side // 2]) for i in range(side // 2) for half in halves]
    return list(lines)


def lane_sums(vectors: Sequence[Value], group: int) -> list[Value]:
    """The sums of each `group` neighbouring lanes, in order, in as few vectors as hold them."""
    lanes = vectors[0].lanes
    while group > 1:
        group //= 2
        low, high = ([i for i in range(2 * lanes) if i // group % 2 == half] for half in (0, 1))
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs]
    return list(vectors)


def join(parts: Sequence[Value]) -> Value:
    """1, 2 or 4 vectors as one. Its operations become one instruction for each, side by side."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)
