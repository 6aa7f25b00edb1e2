"""Functions and their control flow."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fastinfer.cpu.target import Target
from fastinfer.cpu.vector.memory import Pointer
from fastinfer.cpu.vector.values import Index, Number, Value, ir_literal, ir_type
from fastinfer.graph import dims

# Without the widths, LLVM splits 512-bit vectors in two.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" "probe-stack"="inline-asm"'
# LLVM puts off making a stack frame until its first use. On x86 it then probes a large one with a loop that
# overwrites r11, whatever that holds by then. So each function starts by using its frame.
_FIRST_USE = ("%first_use = alloca i8", "store volatile i8 0, ptr %first_use")


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: list[Builder] = []
        self.declarations: dict[str, str] = {}

    def function(
        self, name: str, parameters: Sequence[str], returns: str = "", private: bool = False
    ) -> Builder:
        """Starts a function. `parameters` are dtypes, with "*" after pointers. It is exported or private."""
        self.functions.append(Builder(self, name, parameters, returns, private))
        return self.functions[-1]

    def declare(self, name: str, returns: str, operands: Sequence[object]) -> None:
        types = (
            text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in map(str, operands)
        )
        self.declarations.setdefault(name, f"declare {returns} @{name}({', '.join(types)})")

    def __str__(self) -> str:
        header = f'target triple = "{self.target.triple}"'
        return "\n\n".join([header, *map(str, self.functions), *self.declarations.values()])


class Builder:
    """A writer of the instructions of one function."""

    def __init__(
        self, module: Module, name: str, parameters: Sequence[str], returns: str, private: bool
    ) -> None:
        self.module, self.target, self.name = module, module.target, name
        self._returns, self._private = ir_type(returns) if returns else "void", private
        self._numbers = itertools.count()
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._computed: dict[str, str] = {}  # from an instruction that has surely run by now to its result
        self._parameters: list[Value | Pointer] = [
            Pointer(self, f"%p{i}", kind[:-1]) if kind.endswith("*") else Value(self, f"%p{i}", kind)
            for i, kind in enumerate(parameters)
        ]
        self.pointers = [each for each in self._parameters if isinstance(each, Pointer)]
        self.scalars = [each for each in self._parameters if isinstance(each, Value)]
        self.symbols: dict[str, Value] = {}  # what the symbols of dimensions stand for

    def inlinable(self, result: Value) -> str:
        """A module of just this function, which has no branch and melts into its callers."""
        head = f"{result.type} @{self.name}({', '.join(map(str, self._parameters))})"
        body = "\n  ".join([*self._lines, f"ret {result}"])
        return "\n".join([f"define {head} alwaysinline {{\n  {body}\n}}", *self.module.declarations.values()])

    def __str__(self) -> str:
        head = f"{'internal ' * self._private}{self._returns} @{self.name}"
        last = "ret void" if self._returns == "void" else f"ret {self._returns} 0"
        body = "\n  ".join([*self._allocations, *_FIRST_USE, *self._lines, last])
        return f"define {head}({', '.join(map(str, self._parameters))}) {_ATTRIBUTES} {{\n  {body}\n}}"

    # Values

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        # Merging repeats here spares LLVM its slowest pass.
        if instruction in self._computed:
            return self._computed[instruction]
        ref = f"%v{next(self._numbers)}"
        self._lines.append(f"{ref} = {instruction}")
        if not instruction.startswith(("load", "call")):
            self._computed[instruction] = ref
        return ref

    def constant(self, number: float, dtype: str = "int64", lanes: int = 0) -> Value:
        return Value(self, ir_literal(number, dtype, lanes), dtype, lanes)

    def value(self, x: Number, dtype: str = "int64", lanes: int = 0) -> Value:
        if isinstance(x, dims.Symbolic):
            return (
                self.value(dims.evaluate(x, self.symbols, self.minimum, self.maximum))
                .cast(dtype)
                .splat(lanes)
            )
        if not isinstance(x, Value):
            return self.constant(x, dtype, lanes)
        assert x.dtype == dtype, f"{x} where {dtype} is needed"
        return x.splat(lanes) if lanes else x

    def minimum(self, a: Index, b: Index) -> Index:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.value(a).at_most(b)

    def maximum(self, a: Index, b: Index) -> Index:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.value(a).at_least(b)

    def lane_numbers(self, lanes: int, dtype: str = "int64") -> Value:
        return Value(
            self, f"<{', '.join(f'{ir_type(dtype)} {lane}' for lane in range(lanes))}>", dtype, lanes
        )

    def first_lanes(self, count: Index, lanes: int) -> Value:
        """A mask. `count` may be negative or more than `lanes`."""
        bounded = self.value(self.maximum(self.minimum(count, lanes), 0))
        return self.lane_numbers(lanes, "int32") < bounded.cast("int32")

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self._allocate(initial.type), initial)
        variable.value = initial
        return variable

    def local_array(self, dtype: str, count: int) -> Pointer:
        """Memory on the stack, so only for a few kilobytes."""
        return Pointer(self, self._allocate(f"[{count} x {ir_type(dtype)}], align 64"), dtype)

    def _allocate(self, kind: str) -> str:
        ref = f"%v{next(self._numbers)}"
        self._allocations.append(f"{ref} = alloca {kind}")
        return ref

    # Calls

    def function_pointer(self, name: str) -> Pointer:
        return Pointer(self, f"@{name}", "uint8")

    def call(self, function: str | Pointer, operands: Sequence[object], declare: bool = False) -> None:
        if declare and isinstance(function, str):
            self.module.declare(function, "void", operands)
        callee = f"@{function}" if isinstance(function, str) else function.ref
        self.emit(f"call void {callee}({', '.join(map(str, operands))})")

    def external(self, name: str, operands: Sequence[object], dtype: str, lanes: int = 0) -> Value:
        """Calls an intrinsic, or a function of the C library."""
        self.module.declare(name, ir_type(dtype, lanes), operands)
        return self.result_of(name, operands, dtype, lanes)

    def result_of(self, name: str, operands: Sequence[object], dtype: str, lanes: int = 0) -> Value:
        call = f"call {ir_type(dtype, lanes)} @{name}({', '.join(map(str, operands))})"
        return Value(self, self.assign(call), dtype, lanes)

    @contextmanager
    def denormals_flushed(self) -> Iterator[None]:
        """Treats denormal numbers as zero within the block, as csrc/platform.h does."""
        if self.target.isa == "neon":
            mode = self.external("llvm.aarch64.get.fpcr", [], "int64")
            self.call("llvm.aarch64.set.fpcr", [mode | 1 << 24], declare=True)
            yield
            self.call("llvm.aarch64.set.fpcr", [mode])
            return
        modes = self.local_array("int32", 2)
        self.call("llvm.x86.sse.stmxcsr", [modes], declare=True)
        (modes + 1).store(modes.load() | 0x8040)
        self.call("llvm.x86.sse.ldmxcsr", [modes + 1], declare=True)
        yield
        self.call("llvm.x86.sse.ldmxcsr", [modes])

    # Control flow

    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """Emits a loop over a range. One that is known to run once or never is not emitted."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        counter, end = self.variable(self.value(start)), self.value(stop)
        with self.while_below(counter, end) as index:
            yield index
            counter.value = index + step

    @contextmanager
    def while_below(self, counter: Variable, stop: Index) -> Iterator[Value]:
        """A `while counter < stop` loop, whose body moves the counter on."""
        test, body, done = self._labels(3)
        self._jump(test, test)
        index = counter.value
        self._branch(index < stop, body, done)
        with self._scope():
            yield index
        self._jump(test, done)

    @contextmanager
    def if_then(self, condition: Value) -> Iterator[None]:
        body, done = self._labels(2)
        self._branch(condition, body, done)
        with self._scope():
            yield
        self._jump(done, done)

    def if_else(self, condition: Value) -> Iterator[bool]:
        """An if-else: yields True to emit one branch, and then False for the other."""
        yes, no, done = self._labels(3)
        self._branch(condition, yes, no)
        with self._scope():
            yield True
        self._jump(done, no)
        with self._scope():
            yield False
        self._jump(done, done)

    def ret(self, result: Value | None = None) -> None:
        """Returns early. At its end, a function returns 0 or nothing."""
        self.emit("ret void" if result is None else f"ret {result}")
        self.emit(f"{self._labels(1)[0]}:")

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """Forgets the results of the code inside it, which may not have run."""
        known = len(self._computed)
        yield
        while len(self._computed) > known:
            self._computed.popitem()

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def _jump(self, to: str, then: str) -> None:
        self._lines += [f"br label %{to}", f"{then}:"]

    def _branch(self, condition: Value, yes: str, no: str) -> None:
        self._lines += [f"br {condition}, label %{yes}, label %{no}", f"{yes}:"]


class Variable:
    """A value that changes from one iteration of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, ref: str, like: Value) -> None:
        self._ref, self._like = ref, like

    @property
    def value(self) -> Value:
        like = self._like
        return Value(
            like.code, like.code.assign(f"load {like.type}, ptr {self._ref}"), like.dtype, like.lanes
        )

    @value.setter
    def value(self, value: Value) -> None:
        self._like.code.emit(f"store {value}, ptr {self._ref}")
