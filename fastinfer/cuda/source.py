"""Writes the few lines of a kernel that place its arrays in memory and hand its indices out to threads.

    def kernel(buffer0, buffer1, buffer2, n):
        arrays0 = (strided(buffer0[0:], (n, 24), (96, 4)), ...)
        number = cuda.grid(1)
        while number < n * 10:
            function0(function1(number, (n, 10)), arrays0)
            number += cuda.gridsize(1)

Sizes are written in as constants, so that dividing by them is cheap. Of a model file, it holds only integers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from fastinfer.cuda.driver import cuda, strided
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.kernels import layouts
from fastinfer.schedule.places import Buffer, Layout, Place
from fastinfer.schedule.program import Launch
from fastinfer.util import debug

STATUS = Buffer("outputs", -1, 4)  # one int32, which a failing test raises above 0


class _Text(str):
    """An integer expression. `dims.evaluate` builds it by its own arithmetic."""

    def __add__(self, other: Any) -> _Text:
        return self if other == 0 else _Text(f"({self} + {other})")

    def __mul__(self, other: Any) -> _Text:
        return self if other == 1 else _Text(f"({self} * {other})")

    def __floordiv__(self, other: Any) -> _Text:
        return _Text(f"({self} // {other})")

    def __rfloordiv__(self, other: Any) -> _Text:
        return _Text(f"({other} // {self})")

    __radd__, __rmul__ = __add__, __mul__


def _choosing(function: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    def choose(a: Any, b: Any) -> Any:
        is_known = isinstance(a, int) and isinstance(b, int)
        return function(a, b) if is_known else _Text(f"{function.__name__}({a}, {b})")

    return choose


class Source:
    def __init__(self) -> None:
        self.buffers: dict[Buffer, str] = {}  # the kernel's arguments, with their dtypes
        self.symbols: list[str] = []  # and those after them
        self.own_symbols: dict[str, str] = {}  # those that the kernel sets itself, with their variables
        self.own_buffers: dict[Buffer, str] = {}  # likewise
        self._functions: list[Any] = []
        self._lines: list[str] = []
        self._depth = 1

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, heading: str) -> Iterator[None]:
        self.line(f"{heading}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def counting(self, variable: str, first: str, stop: str, step: str) -> Iterator[None]:
        """Writes a `while` loop, since a `range` would divide by its step."""
        self.line(f"{variable} = {first}")
        with self.block(f"while {variable} < {stop}"):
            yield
            self.line(f"{variable} += {step}")

    def size(self, dim: Dim) -> str:
        used = sorted(dims.symbols_in(dim))
        self.symbols += [name for name in used if name not in (*self.symbols, *self.own_symbols)]
        names = {name: _Text(self.own_symbols.get(name, name)) for name in used}
        return str(dims.evaluate(dim, names, _choosing(min), _choosing(max)))

    def sizes(self, shape: Iterable[Dim]) -> str:
        return f"({''.join(f'{self.size(dim)}, ' for dim in shape)})"

    def function(self, function: Any) -> str:
        self._functions.append(function)
        return f"function{len(self._functions) - 1}"

    def buffer(self, buffer: Buffer, dtype: str) -> str:
        if buffer in self.own_buffers:
            return self.own_buffers[buffer]
        self.buffers.setdefault(buffer, dtype)
        return f"buffer{list(self.buffers).index(buffer)}"

    def array(self, place: Place, layout: Layout) -> str:
        flat = f"{self.buffer(place.buffer, layout.dtype)}[{self.size(place.offset)}:]"
        strides = self.sizes(stride * layout.itemsize for stride in layout.strides)
        return f"strided({flat}, {self.sizes(layout.shape)}, {strides})"

    def arrays(self, launch: Launch) -> str:
        """Names the tuple that the launch's body takes."""
        core, name = launch.kernel.op.core, f"arrays{len(self._lines)}"
        start = [self.size(core.start)] if isinstance(core, p.Arange) else []
        views = [self.array(*pair) for pair in zip(launch.places, layouts(launch.kernel), strict=True)]
        self.line(f"{name} = ({', '.join([*start, *views])},)")
        return name

    @property
    def signature(self) -> str:
        arrays = [f"{'boolean' if dtype == 'bool' else dtype}[::1]" for dtype in self.buffers.values()]
        return f"void({', '.join([*arrays, *['int64'] * len(self.symbols)])})"

    def kernel(self) -> Callable[..., None]:
        parameters = [*(f"buffer{i}" for i in range(len(self.buffers))), *self.symbols]
        text = "\n".join([f"def kernel({', '.join(parameters)}):", *self._lines])
        debug.dump("ir", "cuda kernel", text)
        return _defined(text, tuple(self._functions))


@lru_cache(maxsize=4096)  # so that equal kernels compile once
def _defined(text: str, functions: tuple[Any, ...]) -> Callable[..., None]:
    namespace: dict[str, Any] = {"cuda": cuda, "np": np, "strided": strided, "__name__": __name__}
    namespace |= {f"function{i}": function for i, function in enumerate(functions)}
    exec(text, namespace)
    kernel: Callable[..., None] = namespace["kernel"]
    return kernel
