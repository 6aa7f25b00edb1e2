"""Writes the few lines of a kernel that place its arrays in memory and hand its indices out to threads.

    def kernel(buffer0, buffer1, buffer2, size0, size1):
        arrays0 = (strided(buffer0, 0, (size0, 24), (24, 1)), ...)
        number = cuda.grid(1)
        while number < size1:
            function0(function1(number, (size0, 10)), arrays0)
            number += cuda.gridsize(1)

Launches that differ only in their sizes share one kernel, since compiling takes most of a load. A size that
is the same integer in all of them is written in, so that dividing by it is cheap. The others are arguments.
Of a model file, the text holds only integers. Nothing here imports Numba.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import DRAW, Dim
from fastinfer.kernels import layouts
from fastinfer.schedule.places import Buffer, Layout, Place
from fastinfer.schedule.program import Launch
from fastinfer.util.record import Record

STATUS = Buffer("outputs", -1, 4)  # one int32, which a failing test raises above 0
DRAWN = Buffer("inputs", -1, 8)  # the call's random number. As an argument, it would be fixed in a graph

FunctionKind = Literal["plain", "unravel", "tiled", "rowwise"]


class Template(Record):
    """A kernel's code, with a gap such as `{0}` for each size."""

    body: str
    dtypes: tuple[str, ...]  # of its buffers
    functions: tuple[tuple[FunctionKind, tuple[Hashable, ...]], ...]  # `codegen` makes each from its settings


class KernelSource(Record):
    """All that decides a kernel's code. Each parameter is 8 bytes: the buffers' addresses, then the sizes."""

    template: Template
    gaps: tuple[str, ...]  # an integer, or the name of a parameter
    arguments: tuple[int, ...]  # for each size among the parameters, a gap that it fills

    @staticmethod
    def serving(template: Template, launches: Sequence[Sequence[Dim]]) -> KernelSource:
        """The kernel for several launches, given the sizes that each has for the gaps."""
        columns = list(zip(*launches, strict=True))
        varying = list(dict.fromkeys(x for x in columns if len(set(x)) > 1 or not isinstance(x[0], int)))
        names = {column: f"size{i}" for i, column in enumerate(varying)}
        gaps = tuple(names.get(column, str(column[0])) for column in columns)
        return KernelSource(template, gaps, tuple(map(gaps.index, names.values())))

    @property
    def parameters(self) -> list[str]:
        buffers = [f"buffer{i}" for i in range(len(self.template.dtypes))]
        return buffers + [self.gaps[i] for i in self.arguments]

    @property
    def text(self) -> str:
        return f"def kernel({', '.join(self.parameters)}):\n{self.template.body.format(*self.gaps)}"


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


def _choosing(function: Any) -> Any:
    def choose(a: Any, b: Any) -> Any:
        is_known = isinstance(a, int) and isinstance(b, int)
        return function(a, b) if is_known else _Text(f"{function.__name__}({a}, {b})")

    return choose


class Source:
    """Collects the lines of a template, and what one launch passes to it."""

    def __init__(self) -> None:
        self.buffers: dict[Buffer, str] = {}  # with their dtypes
        self.gaps: list[Dim] = []
        self.own_symbols: dict[str, str] = {}  # those that the kernel sets itself, with their variables
        self.own_buffers: dict[Buffer, str] = {}  # likewise
        self.origins: dict[Buffer, str] = {}  # where a block's share of a buffer starts, in elements
        self._functions: list[tuple[FunctionKind, tuple[Hashable, ...]]] = []
        self._lines: list[str] = []
        self._depth = 1

    @property
    def template(self) -> Template:
        return Template("\n".join(self._lines), tuple(self.buffers.values()), tuple(self._functions))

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
        self.line(f"{variable} = np.int64({first})")
        with self.block(f"while {variable} < {stop}"):
            yield
            self.line(f"{variable} += {step}")

    def size(self, dim: Dim) -> str:
        """A gap for the host to fill, or an expression if only the kernel can know the size."""
        used = sorted(dims.symbols_in(dim))
        if str(DRAW) in used:
            self.own_symbols[str(DRAW)] = f"{self.buffer(DRAWN, 'int64')}[0]"
        if self.own_symbols.keys().isdisjoint(used):
            self.gaps.append(dim)
            return f"{{{len(self.gaps) - 1}}}"
        names = {name: _Text(self.own_symbols.get(name) or self.size(dims.symbol(name))) for name in used}
        return str(dims.evaluate(dim, names, _choosing(min), _choosing(max)))

    def sizes(self, shape: Iterable[Dim]) -> str:
        return f"({''.join(f'{self.size(dim)}, ' for dim in shape)})"

    def function(self, kind: FunctionKind, *settings: Hashable) -> str:
        self._functions.append((kind, settings))
        return f"function{len(self._functions) - 1}"

    def buffer(self, buffer: Buffer, dtype: str) -> str:
        if buffer in self.own_buffers:
            return self.own_buffers[buffer]
        self.buffers.setdefault(buffer, dtype)
        return f"buffer{list(self.buffers).index(buffer)}"

    def array(self, place: Place, layout: Layout) -> str:
        memory, offset = self.buffer(place.buffer, layout.dtype), self.size(place.offset)
        if origin := self.origins.get(place.buffer):
            offset = f"{origin} + {offset}"
        return f"strided({memory}, {offset}, {self.sizes(layout.shape)}, {self.sizes(layout.strides)})"

    def arrays(self, launch: Launch, skipped: int = 0) -> str:
        """Names the tuple that the launch's body takes, less the first operands."""
        core, name = launch.kernel.op.core, f"arrays{len(self._lines)}"
        start = [self.size(core.start)] if isinstance(core, p.Arange) else []
        pairs = list(zip(launch.places, layouts(launch.kernel), strict=True))[skipped:]
        self.line(f"{name} = ({', '.join([*start, *(self.array(*pair) for pair in pairs)])},)")
        return name
