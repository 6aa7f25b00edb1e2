"""Groups a program's steps into GPU launches, and picks the kernel for each."""

from __future__ import annotations

from collections import defaultdict

from fastinfer.cuda.plain import GRID, blocks_for, domain, plain_stage, write_loop
from fastinfer.cuda.products import is_product, product
from fastinfer.cuda.source import STATUS, Source
from fastinfer.cuda.steps import MULTIPROCESSORS, HostLoop, Product, Stage, Step
from fastinfer.cuda.tuning import Tuning
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import BATCH, Dim
from fastinfer.kernels import identity
from fastinfer.schedule.places import Buffer, Layout
from fastinfer.schedule.program import Assert, ForLoop, Launch, Program

_TYPICAL_SIZE = 128  # stands in for run-time sizes when kernels are chosen


class StageBuilder:
    def __init__(self, program: Program, tuning: Tuning, tuned: bool) -> None:
        self._program, self._tuning, self._tuned = program, tuning, tuned
        self.asserts = [step for step in program.leaves() if isinstance(step, Assert)]
        self._statuses = {id(step): status for status, step in enumerate(reversed(self.asserts), 1)}

    def steps(self, rows_are_independent: bool) -> list[Step]:
        if self._tuned and rows_are_independent and (rows := self._rows_on_chip()):
            return [self._on_chip(rows)]
        return [self._loop(x) if isinstance(x, ForLoop) else self._alone(x) for x in self._program.steps]

    # A launch for each step

    def _alone(self, step: Launch | Assert) -> Stage | Product:
        if isinstance(step, Assert):
            source = Source()
            self._write_loop(source, step, *GRID)
            return Stage.of("plain", [step], source, blocks_for(_count(step), self._tuning))
        length = _typical(dims.size(step.kernel.result.shape[-1:]))
        if self._tuned and is_product(step):
            return product(step, length, self._tuning)
        is_by_blocks = isinstance(step.kernel.op.core, p.Softmax | p.Standardize)
        if self._tuned and is_by_blocks and length >= self._tuning.long_row:
            return self._by_blocks(step)
        return plain_stage(step, self._tuning)

    def _write_loop(self, source: Source, step: Launch | Assert, first: str, stride: str) -> None:
        stop = source.size(_count(step))
        if isinstance(step, Launch):
            write_loop(source, step, first, stride, stop)
            return
        (flags,) = step.places
        view, status = (
            source.array(flags, flags.layout),
            f"strided({source.buffer(STATUS, 'int32')}, 0, (1,), (1,))",
        )
        with source.counting("number", first, stop, stride), source.block(f"if {view}[number]"):
            source.line(f"cuda.atomic.max({status}, 0, np.int32({source.size(self._statuses[id(step)])}))")

    def _by_blocks(self, launch: Launch) -> Stage:
        source, leading = Source(), launch.kernel.result.shape[:-1]
        row = (
            f"{source.function('unravel', len(leading))}(np.int64(cuda.blockIdx.x), {source.sizes(leading)})"
        )
        body = source.function("rowwise", *identity(launch.kernel), self._tuning.threads)
        source.line(f"{body}({row}, {source.arrays(launch)})")
        return Stage.of("rowwise", [launch], source, dims.size(leading))

    # Many steps in one launch. A block keeps to its own rows, so it has only its own threads to wait for

    def _loop(self, repeat: ForLoop) -> Stage | HostLoop:
        launches = [step for step in repeat.steps if isinstance(step, Launch) and domain(step)]
        leading = {domain(launch)[0] for launch in launches}
        if not (self._tuned and len(launches) == len(repeat.steps) and len(leading) == 1):
            return HostLoop(repeat.loop, [self._alone(step) for step in repeat.steps])
        (rows,) = leading
        if sum(_typical(_work(launch)) for launch in launches) > self._tuning.step_work * _typical(rows):
            return HostLoop(repeat.loop, [self._alone(step) for step in repeat.steps])
        source = Source()
        source.own_symbols[str(repeat.loop.step)] = "time"
        with source.block(f"for time in range({source.size(repeat.loop.count)})"):
            for launch in launches:
                each = source.size(dims.size(domain(launch)[1:]))
                first, stop = (
                    f"cuda.blockIdx.x * {each} + cuda.threadIdx.x",
                    f"(cuda.blockIdx.x + 1) * {each}",
                )
                write_loop(source, launch, first, str(self._tuning.threads), stop)
                source.line("cuda.syncthreads()")
        return Stage.of("loop", launches, source, rows)

    def _rows_on_chip(self) -> int:
        """How many rows a block can take through the whole network, or 0 if that is not the way to run it."""
        program, tuning = self._program, self._tuning
        has_open_sizes = dims.symbols_in(*(dim for x in program.graph.inputs for dim in x.shape[1:]))
        has_loops = any(isinstance(step, ForLoop) for step in program.steps)
        arrays = sum(len(step.places) for step in program.leaves())
        if has_open_sizes or has_loops or arrays > tuning.on_chip_arrays:
            return 0
        if sum(dims.evaluate(_work(x), {str(BATCH): 1}) for x in program.launches()) > tuning.on_chip_work:
            return 0
        total = sum(dims.round_up(x.nbytes, 8) for x in self._buffers() if x.space == "scratch")
        counts = range(tuning.on_chip_rows, 0, -1)
        return next((n for n in counts if dims.evaluate(total, {str(BATCH): n}) <= tuning.on_chip_bytes), 0)

    def _on_chip(self, most_rows: int) -> Stage:
        source, steps = Source(), list(self._program.leaves())
        rows = dims.minimum(dims.maximum(BATCH // MULTIPROCESSORS, 1), most_rows)
        source.line(f"first_row = np.int64(cuda.blockIdx.x) * {source.size(rows)}")
        source.line(f"rows = min({source.size(BATCH)} - first_row, {source.size(rows)})")
        source.own_symbols[str(BATCH)] = "rows"
        for number, (buffer, layout) in enumerate(self._buffers().items()):
            if buffer.space == "scratch":
                length = max(dims.evaluate(buffer.nbytes, {str(BATCH): most_rows}) // layout.itemsize, 1)
                dtype = layout.dtype.replace("bool", "bool_")
                source.line(f"own{number} = cuda.shared.array({length}, np.{dtype})")
                source.own_buffers[buffer] = f"own{number}"
            elif buffer.space != "weights":
                length = dims.evaluate(buffer.nbytes, {str(BATCH): 1}) // layout.itemsize
                source.origins[buffer] = f"first_row * {length}"
        for step in steps:
            self._write_loop(source, step, "cuda.threadIdx.x", str(self._tuning.threads))
            source.line("cuda.syncthreads()")
        return Stage.of("network", steps, source, dims.ceil_div(BATCH, rows))

    def _buffers(self) -> dict[Buffer, Layout]:
        """The program's buffers, each with one of its layouts."""
        return {place.buffer: place.layout for step in self._program.leaves() for place in step.places}


def _count(step: Launch | Assert) -> Dim:
    return dims.size(domain(step) if isinstance(step, Launch) else step.places[0].layout.shape)


def _work(launch: Launch) -> Dim:
    """A launch's multiply-adds, or else the elements that it touches."""
    kernel = launch.kernel
    touched = kernel.operands[0] if isinstance(kernel.op.core, p.Reduce) else kernel.result
    return dims.size(touched.shape) * (kernel.depth or 1)


def _typical(dim: Dim) -> int:
    return int(dims.evaluate(dim, defaultdict(lambda: _TYPICAL_SIZE)))
