"""The two functions that a compiled model offers.

    int32 sizes(const int64 *symbols, int64 *found)
    int32 run(weights, state, scratch, void **inputs, void **outputs, const int64 *symbols, context)

`sizes` tests the graph's conditions, and finds the scratch bytes, the rows in a block, the work for all
rows, and then every dimension of every output. Each returns 0, or the number (from 1) of the condition
or test that failed; `sizes` returns -1 for sizes that no memory holds.
`context` is the `fi_context` of csrc/fastinfer.h. The code holds no address.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from functools import reduce

from fastinfer.cpu import work
from fastinfer.cpu.plan import Plan, Variant
from fastinfer.cpu.tuned.context import FRACTION_BITS
from fastinfer.cpu.vector import Builder, Module, Pointer, Value
from fastinfer.graph import dims
from fastinfer.graph.dims import BATCH, Dim
from fastinfer.schedule.memory import starts
from fastinfer.schedule.places import Buffer, Place
from fastinfer.schedule.program import Assert, ForLoop, Kernel, Launch
from fastinfer.util.record import Record

FIRST_SHAPE = 3  # among what `sizes` finds
RUN_PARAMETERS = ["uint8*"] * 3 + ["int64*"] * 4
_MAX_STEPS = 256  # in one function, since LLVM's time grows with the square of a function's length


class Callee(Record):
    """A kernel's function, and the integers that follow the pointers in its arguments."""

    name: str
    integers: Sequence[Dim]


def emit_sizes(module: Module, plan: Plan, prefix: str) -> None:
    code = module.function(f"{prefix}sizes", ["int64*", "int64*"], "int32")
    symbols, found = code.pointers
    _read_symbols(code, plan, symbols)
    graph = plan.graph
    for number, condition in enumerate(graph.conditions, 1):
        need = condition.requirement
        left = code.value(need.left)
        with code.if_then(left.differs(need.right) if need.relation == "==" else left < need.right):
            code.ret(code.constant(number, "int32"))
    if len(plan.symbols) > 2 or plan.block_rows is None:
        with code.if_then(_overflows(code, plan)):
            code.ret(code.constant(-1, "int32"))
    block = BATCH if plan.block_rows is None else plan.block_rows
    results = [block, work.of_program(plan.general.program), *(dim for x in graph.outputs for dim in x.shape)]
    for i, dim in enumerate(results, 1):
        (found + i).store(code.value(dim))
    rows, scratch = code.value(BATCH), code.constant(0)
    for variant in plan.variants:
        code.symbols[str(BATCH)] = rows.at_most(variant.max_rows)
        needed = starts(variant.memory.slot_bytes)[-1]
        scratch = (rows < variant.min_rows).select(scratch, scratch.at_least(needed))
    found.store(scratch)


def _overflows(code: Builder, plan: Plan) -> Value:
    """Whether a product of open sizes passes 2⁶², and could wrap. It is computed in floats, which do not."""
    values = {name: value.cast("float64") for name, value in code.symbols.items()}

    def estimate(size: Dim) -> Value:
        bounds = (lambda a, b, f=f: f(code.value(a, "float64"), b) for f in (Value.at_most, Value.at_least))
        return code.value(dims.evaluate(size, values, *bounds), "float64")

    sizes = [work.of_program(plan.general.program), *(variant.memory.total for variant in plan.variants)]
    return reduce(operator.or_, (estimate(size) > 2.0**62 for size in sizes))


def emit_run(module: Module, plan: Plan, callees: Mapping[Kernel, Callee], timed: bool, prefix: str) -> None:
    """Emits `run`. With `timed`, each launch adds up its ticks, and stores the time after all counters."""
    code = module.function(f"{prefix}run", RUN_PARAMETERS, "int32")
    _read_symbols(code, plan, code.pointers[5])
    run = _Run(plan, callees, timed)
    rows, position = code.value(BATCH), code.variable(code.constant(0))
    for variant, constant_offsets in zip(plan.variants, plan.constant_offsets(), strict=True):
        if plan.block_rows is None:
            _Block(run, variant, constant_offsets, code, code.constant(0)).emit(variant.program.steps)
            return
        most = code.value(variant.max_rows)
        with code.while_below(position, rows - (variant.min_rows - 1)) as first_row:
            code.symbols[str(BATCH)] = taken = most.at_most(rows - first_row)
            _Block(run, variant, constant_offsets, code, first_row).emit(variant.program.steps)
            position.value = first_row + taken


def _read_symbols(code: Builder, plan: Plan, symbols: Pointer) -> None:
    code.symbols = {name: (symbols + i).load() for i, name in enumerate(plan.symbols)}


class _Run:
    """The state that all blocks of a model share while they are emitted."""

    def __init__(self, plan: Plan, callees: Mapping[Kernel, Callee], timed: bool) -> None:
        self.plan, self.callees, self.timed = plan, callees, timed
        counts = [len(x.places) + len(callees[x.kernel].integers) for x in plan.launches()]
        self.launch_count, self.max_arguments = len(counts), max(counts, default=1)
        self.state_offsets = plan.offsets("state")
        self.test_numbers, self.launch_numbers = itertools.count(1), itertools.count()


class _Block:
    """Writes the steps for one block of rows into a function that has the parameters of `run`."""

    def __init__(
        self, run: _Run, variant: Variant, constant_offsets: list[int], code: Builder, first_row: Value
    ) -> None:
        self.run, self.variant, self.constant_offsets = run, variant, constant_offsets
        self.code, self.first_row = code, first_row
        self.weights, self.state, scratch, self.inputs, self.outputs, _, self.context = code.pointers
        self.arguments = code.local_array("int64", run.max_arguments)
        self.slots = [scratch + start for start in starts(variant.memory.slot_bytes)[:-1]]

    def emit(self, steps: Sequence[Launch | Assert | ForLoop]) -> None:
        if len(steps) > _MAX_STEPS:
            for first in range(0, len(steps), _MAX_STEPS):
                self._call_part(steps[first : first + _MAX_STEPS])
            return
        for step in steps:
            if isinstance(step, ForLoop):
                for time in self.code.loop(0, step.loop.count):
                    self.code.symbols[str(step.loop.step)] = self.code.value(time)
                    for leaf in step.steps:
                        self._step(leaf)
            else:
                self._step(step)

    def _call_part(self, steps: Sequence[Launch | Assert | ForLoop]) -> None:
        code, module = self.code, self.code.module
        name = f"{code.name}.part.{len(module.functions)}"
        part = module.function(name, [*RUN_PARAMETERS, "int64", "int64"], "int32", private=True)
        _read_symbols(part, self.run.plan, part.pointers[5])
        first_row, part.symbols[str(BATCH)] = part.scalars
        _Block(self.run, self.variant, self.constant_offsets, part, first_row).emit(steps)
        status = code.result_of(name, [*code.pointers, self.first_row, code.value(BATCH)], "int32")
        with code.if_then(status.differs(0)):
            code.ret(status)

    def _step(self, step: Launch | Assert) -> None:
        if isinstance(step, Assert):
            self._test(step)
        elif not self.run.timed:
            self._launch(step)
        else:
            started = self.code.external("llvm.readcyclecounter", [], "int64")
            self._launch(step)
            now = self.code.external("llvm.readcyclecounter", [], "int64")
            counters = (self.context + 1).load_pointer("int64")
            own = counters + next(self.run.launch_numbers)
            own.store(own.load() + now - started)
            (counters + self.run.launch_count).store(now)

    def _test(self, test: Assert) -> None:
        number, (flags,) = next(self.run.test_numbers), test.places
        for i in self.code.loop(0, flags.layout.shape[0]):
            with self.code.if_then((self._address(flags) + i * flags.layout.strides[0]).load()):
                self.code.ret(self.code.constant(number, "int32"))

    def _launch(self, launch: Launch) -> None:
        code, callee = self.code, self.run.callees[launch.kernel]
        for i, place in enumerate(launch.places):
            (self.arguments + i).store_pointer(self._address(place))
        for i, integer in enumerate(callee.integers, len(launch.places)):
            (self.arguments + i).store(code.value(integer))
        whole = [self.arguments, code.constant(0), code.constant(1 << FRACTION_BITS)]
        if not work.may_run_in_parallel(launch.kernel):
            code.call(callee.name, whole)
            return
        amount, parallel = code.value(work.of_kernel(launch.kernel)), self.context.load_pointer("uint8")
        for is_parallel in code.if_else((amount >= work.PARALLEL_THRESHOLD) & parallel.address().differs(0)):
            if is_parallel:
                code.call(
                    parallel, [self.context, code.function_pointer(callee.name), self.arguments, amount]
                )
            else:
                code.call(callee.name, whole)

    def _address(self, place: Place) -> Pointer:
        return self._buffer(place.buffer).to(place.layout.dtype) + place.offset

    def _buffer(self, buffer: Buffer) -> Pointer:
        match buffer.space:
            case "scratch":
                return self.slots[self.variant.memory.slots[buffer]]
            case "weights":
                return self.weights + self.constant_offsets[buffer.index]
            case "state":
                return self.state + self.run.state_offsets[buffer.index]
        pointers = self.inputs if buffer.space == "inputs" else self.outputs
        whole = (pointers + buffer.index).load_pointer("uint8")
        if self.run.plan.block_rows is None:
            return whole
        return whole + self.first_row * (buffer.nbytes // self.variant.program.graph.outputs[0].shape[0])
