"""Groups a program's steps into GPU launches, and picks the kernel for each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from fastinfer.cuda import rowwise, tiled
from fastinfer.cuda.driver import device_function
from fastinfer.cuda.source import STATUS, Source
from fastinfer.cuda.tuning import Tuning
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import BATCH, Dim
from fastinfer.kernels import Arrays, PlainKernel, assemble, identity, toolkit
from fastinfer.kernels.bodies import unraveller
from fastinfer.schedule.places import Buffer
from fastinfer.schedule.program import Assert, ForLoop, Launch, Program
from fastinfer.util.record import Record

_TYPICAL_SIZE = 128  # stands in for run-time sizes when kernels are chosen
_BY_BLOCK: dict[type, Callable[..., Any]] = {p.Softmax: rowwise.softmax, p.Standardize: rowwise.standardize}


class Stage(Record):
    """One launch of a GPU kernel, which may do several steps of the program."""

    name: str
    layers: tuple[str, ...]
    kernel: Callable[..., None]
    signature: str
    buffers: dict[Buffer, str]  # its arguments, with their dtypes
    symbols: list[str]  # and those after them
    blocks: Dim


class HostLoop(Record):
    """A loop whose steps are so large that each of their kernels is a launch."""

    loop: p.Loop
    stages: list[Stage]


class StageBuilder:
    def __init__(self, program: Program, tuning: Tuning, tuned: bool) -> None:
        self._program, self._tuning, self._tuned = program, tuning, tuned
        self.asserts = [step for step in program.leaves() if isinstance(step, Assert)]

    def stages(self, rows_are_independent: bool) -> list[Stage | HostLoop]:
        if self._tuned and rows_are_independent and (rows := self._rows_on_chip()):
            return [self._on_chip(rows)]
        return [self._loop(x) if isinstance(x, ForLoop) else self._alone(x) for x in self._program.steps]

    # A launch for each step

    def _alone(self, step: Launch | Assert) -> Stage:
        source, tuning = Source(), self._tuning
        if self._tuned and isinstance(step, Launch):
            core, length = step.kernel.op.core, step.kernel.result.shape[-1:]
            is_product = isinstance(core, p.MatMul) or (isinstance(core, p.Conv) and core.groups == 1)
            if is_product and step.kernel.operands[0].itemsize > 1:  # a tile's sums have its operands' dtype
                return self._by_tiles(step)
            if type(core) in _BY_BLOCK and _typical(length[0]) >= tuning.long_row:
                return self._by_blocks(step)
        self._strided_loop(source, step, "cuda.grid(1)", source.size(_count(step)), "cuda.gridsize(1)")
        blocks = dims.minimum(dims.ceil_div(_count(step), tuning.threads), tuning.max_blocks)
        return _stage("plain", [step], source, blocks)

    def _strided_loop(
        self, source: Source, step: Launch | Assert, first: str, stop: str, stride: str
    ) -> None:
        """Writes a loop in which each thread takes every `stride`th index of the step's domain."""
        if isinstance(step, Assert):
            (flags,) = step.places
            view, status = source.array(flags, flags.layout), source.buffer(STATUS, "int32")
            with source.counting("number", first, stop, stride), source.block(f"if {view}[number]"):
                source.line(f"cuda.atomic.max({status}, 0, {len(self.asserts) - self.asserts.index(step)})")
            return
        plain, arrays = _plain(*identity(step.kernel)), source.arrays(step)
        index = f"{source.function(plain.unravel)}(number, {source.sizes(_domain(step))})"
        with source.counting("number", first, stop, stride):
            source.line(f"{source.function(plain.body)}({index}, {arrays})")

    def _by_tiles(self, launch: Launch) -> Stage:
        source, kernel, side = Source(), launch.kernel, math.isqrt(self._tuning.threads)
        *leading, columns = kernel.result.shape
        right = kernel.operands[1]
        is_convolution = isinstance(kernel.op.core, p.Conv)
        depth = dims.size(right.shape[:-1]) if is_convolution else right.shape[-2]
        is_shared = is_convolution or all(stride == 0 for stride in right.strides[:-2])
        matrices, rows = (1, dims.size(leading)) if is_shared else (dims.size(leading[:-1]), leading[-1])
        # The largest tile that the columns fill, twice over if it needs most of a thread's registers.
        sizes, width = self._tuning.thread_tiles, _typical(columns)
        thread_tile = max(
            x for x in sizes if x == sizes[0] or side * x * (2 if x == sizes[-1] else 1) <= width
        )
        if kernel.result.itemsize > 4 or right.itemsize > 4:
            thread_tile = min(thread_tile, 4)
        work = source.function(_product(*identity(kernel), thread_tile, self._tuning))
        source.line(f"{work}({source.arrays(launch)}, {source.size(rows)}, {source.size(depth)})")
        blocks = (
            matrices * dims.ceil_div(rows, side * thread_tile) * dims.ceil_div(columns, side * thread_tile)
        )
        return _stage("tiled", [launch], source, blocks)

    def _by_blocks(self, launch: Launch) -> Stage:
        source, leading = Source(), launch.kernel.result.shape[:-1]
        body, unravel = (
            _rowwise(*identity(launch.kernel), self._tuning),
            unraveller(device_function, len(leading)),
        )
        row = f"{source.function(unravel)}(np.int64(cuda.blockIdx.x), {source.sizes(leading)})"
        source.line(f"{source.function(body)}({row}, {source.arrays(launch)})")
        return _stage("rowwise", [launch], source, dims.size(leading))

    # Many steps in one launch. A block keeps to its own rows, so it has only its own threads to wait for

    def _loop(self, repeat: ForLoop) -> Stage | HostLoop:
        launches = [step for step in repeat.steps if isinstance(step, Launch) and _domain(step)]
        leading = {_domain(launch)[0] for launch in launches}
        if not (self._tuned and len(launches) == len(repeat.steps) and len(leading) == 1):
            return HostLoop(repeat.loop, [self._alone(step) for step in repeat.steps])
        (rows,) = leading
        if sum(_typical(_work(launch)) for launch in launches) > self._tuning.step_work * _typical(rows):
            return HostLoop(repeat.loop, [self._alone(step) for step in repeat.steps])
        source = Source()
        source.own_symbols[str(repeat.loop.step)] = "time"
        with source.block(f"for time in range({source.size(repeat.loop.count)})"):
            for launch in launches:
                each = source.size(dims.size(_domain(launch)[1:]))
                first, stop = (
                    f"cuda.blockIdx.x * {each} + cuda.threadIdx.x",
                    f"(cuda.blockIdx.x + 1) * {each}",
                )
                self._strided_loop(source, launch, first, stop, str(self._tuning.threads))
                source.line("cuda.syncthreads()")
        return _stage("loop", launches, source, rows)

    def _rows_on_chip(self) -> int:
        """How many rows a block can take through the whole network, or 0 if that is not the way to run it."""
        program, tuning = self._program, self._tuning
        has_open_sizes = dims.symbols_in(*(dim for x in program.graph.inputs for dim in x.shape[1:]))
        if has_open_sizes or any(isinstance(step, ForLoop) for step in program.steps):
            return 0
        if (
            sum(dims.evaluate(_work(launch), {str(BATCH): 1}) for launch in program.launches())
            > tuning.on_chip_work
        ):
            return 0
        sizes = [buffer.nbytes for buffer in self._buffers() if buffer.space == "scratch"]
        for rows in range(tuning.on_chip_rows, 0, -1):
            if (
                sum(dims.evaluate(dims.round_up(size, 8), {str(BATCH): rows}) for size in sizes)
                <= tuning.on_chip_bytes
            ):
                return rows
        return 0

    def _on_chip(self, rows: int) -> Stage:
        source, steps = Source(), list(self._program.leaves())
        source.line(f"first_row = cuda.blockIdx.x * {rows}")
        source.line(f"rows = min({source.size(BATCH)} - first_row, {rows})")
        source.own_symbols[str(BATCH)] = "rows"
        for number, (buffer, place) in enumerate(self._buffers().items()):
            dtype, itemsize = place.layout.dtype, place.layout.itemsize
            if buffer.space == "scratch":
                length = max(dims.evaluate(buffer.nbytes, {str(BATCH): rows}) // itemsize, 1)
                source.line(f"own{number} = cuda.shared.array({length}, np.{dtype.replace('bool', 'bool_')})")
            elif buffer.space != "weights":
                length = dims.evaluate(buffer.nbytes, {str(BATCH): 1}) // itemsize
                source.line(f"own{number} = {source.buffer(buffer, dtype)}[first_row * {length} :]")
            else:
                continue
            source.own_buffers[buffer] = f"own{number}"
        for step in steps:
            stop = source.size(_count(step))
            self._strided_loop(source, step, "np.int64(cuda.threadIdx.x)", stop, str(self._tuning.threads))
            source.line("cuda.syncthreads()")
        return _stage("network", steps, source, dims.ceil_div(BATCH, rows))

    def _buffers(self) -> dict[Buffer, Any]:
        """The program's buffers, each with one of its places."""
        return {place.buffer: place for step in self._program.leaves() for place in step.places}


def _stage(kind: str, steps: Sequence[Launch | Assert], source: Source, blocks: Dim) -> Stage:
    launches = [step for step in steps if isinstance(step, Launch)]
    name = f"{kind}_{launches[-1].kernel.name if launches else 'test'}"
    layers = tuple(dict.fromkeys(layer for launch in launches for layer in launch.layers))
    return Stage(name, layers, source.kernel(), source.signature, source.buffers, source.symbols, blocks)


def _domain(launch: Launch) -> dims.Shape:
    return launch.kernel.result.shape[: _plain(*identity(launch.kernel)).axes]


def _count(step: Launch | Assert) -> Dim:
    return dims.size(_domain(step) if isinstance(step, Launch) else step.places[0].layout.shape)


def _work(launch: Launch) -> Dim:
    """A launch's multiply-adds, or else the elements that it touches."""
    kernel = launch.kernel
    touched = kernel.operands[0] if isinstance(kernel.op.core, p.Reduce) else kernel.result
    return dims.size(touched.shape) * (kernel.depth or 1)


def _typical(dim: Dim) -> int:
    return int(dims.evaluate(dim, defaultdict(lambda: _TYPICAL_SIZE)))


@lru_cache(maxsize=1024)
def _plain(op: p.Fused, arrays: Arrays, text: str) -> PlainKernel:
    return assemble(op, arrays, device_function)


@lru_cache(maxsize=1024)
def _product(op: p.Fused, arrays: Arrays, text: str, thread_tile: int, tuning: Tuning) -> Any:
    assert isinstance(op.core, p.MatMul | p.Conv)
    return tiled.product(op.core, toolkit(op, arrays, device_function), arrays[-1][1], thread_tile, tuning)


@lru_cache(maxsize=1024)
def _rowwise(op: p.Fused, arrays: Arrays, text: str, tuning: Tuning) -> Any:
    return _BY_BLOCK[type(op.core)](op.core, toolkit(op, arrays, device_function), tuning.threads)
