"""Typed pointers. A partial vector never touches memory beyond its last element."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastinfer.cpu.vector.values import Index, Value, bits_of, ir_suffix, ir_type

if TYPE_CHECKING:
    from fastinfer.cpu.vector.builder import Builder


@dataclass(eq=False, slots=True)
class Pointer:
    code: Builder
    ref: str
    dtype: str

    type = "ptr"

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    @property
    def _stored(self) -> str:
        return "uint8" if self.dtype == "bool" else self.dtype

    @property
    def _itemsize(self) -> int:
        return bits_of(self._stored) // 8

    def __add__(self, elements: Index) -> Pointer:
        if isinstance(elements, int) and elements == 0:
            return self
        step = f"getelementptr {ir_type(self._stored)}, {self}, {self.code.value(elements)}"
        return Pointer(self.code, self.code.assign(step), self.dtype)

    def to(self, dtype: str) -> Pointer:
        return Pointer(self.code, self.ref, dtype)

    def in_register(self) -> Pointer:
        """This pointer, kept from being folded into each access, which makes an x86 instruction slower."""
        return Pointer(self.code, self.code.assign(f'call ptr asm "", "=r,0"({self})'), self.dtype)

    def address(self) -> Value:
        return Value(self.code, self.code.assign(f"ptrtoint {self} to i64"), "int64")

    def load_pointer(self, dtype: str) -> Pointer:
        return Pointer(self.code, self.code.assign(f"load ptr, {self}"), dtype)

    def store_pointer(self, pointer: Pointer) -> None:
        self.code.emit(f"store {pointer}, {self}")

    def load(self, lanes: int = 0, count: Index | None = None, stride: Index = 1) -> Value:
        """A scalar, or a vector whose first `count` lanes are read `stride` elements apart."""
        count = lanes if count is None else count
        if lanes and stride == 0:
            return self.load().splat(lanes)
        if lanes and stride != 1:
            return self.gather(self.code.lane_numbers(lanes) * stride, count)
        if count == lanes:
            ref = self.code.assign(f"load {ir_type(self._stored, lanes)}, {self}, align {self._itemsize}")
            return Value(self.code, ref, self._stored, lanes).cast(self.dtype)
        if isinstance(count, int) and count.bit_count() == 1:
            return self.load(count).shuffle([min(lane, count) for lane in range(lanes)])
        return self._masked("load", "p0", self, lanes, count)

    def gather(self, offsets: Value, count: Index) -> Value:
        ref = self.code.assign(f"getelementptr {ir_type(self._stored)}, {self}, {offsets}")
        lanes = offsets.lanes
        return self._masked("gather", f"v{lanes}p0", f"<{lanes} x ptr> {ref}", lanes, count)

    def _masked(self, kind: str, suffix: str, source: object, lanes: int, count: Index) -> Value:
        mask, zeros = self.code.first_lanes(count, lanes), self.code.constant(0, self._stored, lanes)
        name = f"llvm.masked.{kind}.{ir_suffix(self._stored, lanes)}.{suffix}"
        loaded = self.code.external(name, [source, f"i32 {self._itemsize}", mask, zeros], self._stored, lanes)
        return loaded.cast(self.dtype)

    def store(self, value: Value, count: Index | None = None) -> None:
        """Stores all of `value`, or its first `count` lanes."""
        value = value.cast(self._stored)
        if count is None or count == value.lanes:
            self.code.emit(f"store {value}, {self}, align {self._itemsize}")
        elif isinstance(count, int) and (count.bit_count() <= 2 or self.code.target.isa != "avx512"):
            # Plain stores of 8, 4, 2 and 1 lanes: masked ones are slow before AVX-512, and to read back.
            done = 0
            while done < count:
                piece = 1 << (count - done).bit_length() - 1
                (self + done).store(value.shuffle(range(done, done + piece)))
                done += piece
        else:
            name = f"llvm.masked.store.{ir_suffix(self._stored, value.lanes)}.p0"
            mask = self.code.first_lanes(count, value.lanes)
            self.code.call(name, [value, self, f"i32 {self._itemsize}", mask], declare=True)

    def prefetch(self, level: int = 1) -> None:
        """Starts loading this address's cache line into cache `level`. It never faults."""
        self.code.call("llvm.prefetch.p0", [self, "i32 0", f"i32 {4 - level}", "i32 1"], declare=True)
