"""`model.as_numba()`: a function that Numba's compiled code can call."""

from __future__ import annotations

from typing import Any, NoReturn

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload

from fastinfer.cpu.entry import FIRST_SHAPE
from fastinfer.errors import InputError
from fastinfer.export import prange
from fastinfer.runtime.compiled import Compiled, Spec
from fastinfer.runtime.cpu_engine import CpuEngine
from fastinfer.runtime.native import EMBEDDED_ADDRESS

types: Any = numba.types

# A caller holds only addresses, and nothing tells when the last one is gone. So these stay for good.
_FUNCTIONS: dict[CpuEngine, Any] = {}


class _Address(int):
    """An address that refuses to be pickled with Numba's function: it means nothing in another process."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "the function of as_numba cannot be pickled: pickle the model, and call as_numba again"
        )


def numba_function(engine: CpuEngine, draws_noise: bool) -> Any:
    if engine not in _FUNCTIONS:
        prange.pass_errors_on()
        namespace = _namespace(engine.compiled)
        exec(_source(engine.compiled, draws_noise), namespace)
        _FUNCTIONS[engine] = numba.njit(namespace["model"], nogil=True)
    return _FUNCTIONS[engine]


def _source(compiled: Compiled, draws_noise: bool) -> str:
    """The function's source, made of counters and sizes alone. All text comes through the namespace."""
    inputs, outputs = compiled.signature.inputs, compiled.signature.outputs
    xs, ys = [f"x{i}" for i in range(len(inputs))], [f"y{i}" for i in range(len(outputs))]
    lines = [
        f"symbols, pointers = stack({len(compiled.symbols)}), stack({len(xs) + len(ys)})",
        f"found = stack({FIRST_SHAPE + sum(len(y.shape) for y in outputs)})",
        f"symbols[0], symbols[1] = len(given0), {'np.random.randint(1 << 62)' if draws_noise else 0}",
    ]
    for i, (name, x) in enumerate(zip(xs, inputs, strict=True)):
        lines.append(f"{name} = as_input{i}(given{i})")
        wanted = ["symbols[0]"]
        for axis, size in enumerate(x.shape[1:], 1):
            if not isinstance(size, int):
                lines.append(f"symbols[{compiled.symbols.index(str(size))}] = {name}.shape[{axis}]")
            wanted.append(str(size) if isinstance(size, int) else f"max({name}.shape[{axis}], 1)")
        lines.append(f"if {name}.shape != ({', '.join(wanted)},): raise InputError(wrong_input{i})")
    lines.append("if symbols[0] == 0 or sizes(symbols, found): raise InputError(wrong_sizes)")
    position = FIRST_SHAPE
    for i, (name, y) in enumerate(zip(ys, outputs, strict=True)):
        shape = "".join(f"found[{position + axis}], " for axis in range(len(y.shape)))
        lines.append(f"{name} = as_result{i}(out{i}, ({shape}))")
        lines += [
            f"if out{i} is not None and overlap({name}, {other}): raise InputError(shared)"
            for other in xs + ys[:i]
        ]
        position += len(y.shape)
    lines += [f"pointers[{i}] = {name}.ctypes.data" for i, name in enumerate(xs + ys)]
    lines.append(f"status = run(pointers, symbols, found[0], ({', '.join(xs + ys)}))")
    lines.append("if status < 0: raise MemoryError")
    lines += [f"if status == {i}: raise InputError(failure{i})" for i in range(1, len(compiled.failures) + 1)]
    lines.append(f"return {', '.join(ys)}")
    parameters = [*(f"given{i}" for i in range(len(xs))), *(f"out{i}=None" for i in range(len(ys)))]
    return "\n    ".join([f"def model({', '.join(parameters)}):", *lines])


def _namespace(compiled: Compiled) -> dict[str, Any]:
    namespace: dict[str, Any] = {
        "__name__": __name__,
        "np": np,
        "InputError": InputError,
        "stack": intrinsic(prefer_literal=True)(_stack),
        "overlap": numba.njit(_overlap),
        "sizes": _sizes_caller(_Address(compiled.code.address("sizes"))),
        "run": _run_caller(
            compiled.code.address("run"), compiled.weights.ctypes.data, len(compiled.signature.inputs)
        ),
        "wrong_sizes": "the inputs have no rows, or sizes that the model does not take",
        "shared": "a result must not share memory with an input or another result",
    }
    for i, x in enumerate(compiled.signature.inputs):
        shape = tuple(size if isinstance(size, int) else None for size in x.shape)
        namespace[f"wrong_input{i}"] = message = f"input {i} must be an array of numbers of the shape {shape}"
        namespace[f"as_input{i}"] = _input_converter(x, message)
    namespace |= {f"as_result{i}": _result_maker(y, i) for i, y in enumerate(compiled.signature.outputs)}
    return namespace | {f"failure{i}": message for i, message in enumerate(compiled.failures, 1)}


def _input_converter(x: Spec, message: str) -> Any:
    dtype = np.dtype(x.dtype).type

    def as_input(given: Any) -> Any:
        """A stub, of which only the overload is ever called."""

    def implementation(given: Any) -> Any:
        is_real = isinstance(given, types.Array) and isinstance(
            given.dtype, types.Integer | types.Float | types.Boolean
        )
        if not is_real or given.ndim != len(x.shape):
            raise TypingError(message)
        if given.dtype != numba.from_dtype(np.dtype(dtype)):
            return lambda given: np.ascontiguousarray(given.astype(dtype))
        return (lambda given: given) if given.layout == "C" else lambda given: np.ascontiguousarray(given)

    overload(as_input, strict=False, inline="always")(implementation)
    return as_input


def _result_maker(y: Spec, number: int) -> Any:
    dtype, sizes = np.dtype(y.dtype).type, tuple(size if isinstance(size, int) else None for size in y.shape)
    message = f"result {number} must be a writable, C-contiguous {y.dtype} array of the shape {sizes}"

    def as_result(given: Any, shape: Any) -> Any:
        """A stub, of which only the overload is ever called."""

    def checked(given: Any, shape: Any) -> Any:
        if given.shape != shape or not given.flags.c_contiguous:
            raise InputError(message)
        return given

    def implementation(given: Any, shape: Any) -> Any:
        if given is None or isinstance(given, types.NoneType | types.Omitted):
            return lambda given, shape: np.empty(shape, dtype)
        is_fit = isinstance(given, types.Array) and given.mutable and given.ndim == len(y.shape)
        if not is_fit or given.dtype != numba.from_dtype(np.dtype(dtype)):
            raise TypingError(message)
        return checked

    overload(as_result, strict=False)(implementation)
    return as_result


def _overlap(a: Any, b: Any) -> bool:
    first, second = np.int64(a.ctypes.data), np.int64(b.ctypes.data)
    return bool(first < second + b.nbytes and second < first + a.nbytes)


def _stack(typing_context: Any, count: Any) -> Any:
    """An intrinsic that reserves `count` int64 in the caller's frame."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, ir.IntType(64), size=count.literal_value)

    return types.CPointer(types.int64)(count), generate


def _call(context: Any, builder: Any, address: int, arguments: list[Any]) -> Any:
    """Calls an address. It is marked as dynamic, which keeps Numba from writing the caller to its cache."""
    kind = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
    function = builder.bitcast(context.add_dynamic_addr(builder, address, "fastinfer"), kind.as_pointer())
    return builder.call(function, arguments)


def _sizes_caller(address: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(context, builder, address, list(arguments))

    return intrinsic(lambda typing_context, symbols, found: (types.int32(symbols, found), generate))


def _run_caller(run: int, weights: int, input_count: int) -> Any:
    """An intrinsic that calls `run`. It takes the arrays too, or Numba would free them before the call."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers, symbols, scratch_bytes, _ = arguments
        fixed = [context.add_dynamic_addr(builder, address, "fastinfer") for address in (run, weights)]
        outputs = cgutils.gep(builder, pointers, input_count)
        return _call(context, builder, EMBEDDED_ADDRESS, [*fixed, pointers, outputs, symbols, scratch_bytes])

    return intrinsic(
        lambda typing_context, pointers, symbols, scratch, arrays: (
            types.int32(pointers, symbols, scratch, arrays),
            generate,
        )
    )
