"""Joins a model's code for several instruction sets behind one `sizes` and one `run`.

The first call of either chooses a set, and packs the weights for it into static memory.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fastinfer.cpu.emit import emit
from fastinfer.cpu.entry import RUN_PARAMETERS
from fastinfer.cpu.plan import Plan
from fastinfer.cpu.target import TARGETS, host_target
from fastinfer.cpu.vector import Builder, Module
from fastinfer.errors import UnsupportedError
from fastinfer.export.choice import emit_choice
from fastinfer.export.packing import Packing, Store
from fastinfer.runtime.compiled import Array
from fastinfer.runtime.state import ALIGNMENT
from fastinfer.util.record import Record

# `@state` is 0 at first, 1 while one thread is in `start`, and then 3 more than what that returned.
_READY = """
@state = internal global i32 0

define i32 @ready() nounwind {
  br label %look
look:
  %state = load atomic i32, ptr @state acquire, align 4
  %is_done = icmp sgt i32 %state, 1
  br i1 %is_done, label %done, label %claim
claim:
  %exchange = cmpxchg ptr @state, i32 0, i32 1 acquire acquire
  %is_first = extractvalue {i32, i1} %exchange, 1
  br i1 %is_first, label %first, label %look
first:
  %chosen = call i32 @start()
  %next = add i32 %chosen, 3
  store atomic i32 %next, ptr @state release, align 4
  br label %look
done:
  %number = sub i32 %state, 3
  ret i32 %number
}
"""


class Source(Record):
    """LLVM IR with the two functions of `cpu/entry.py`, and with `@weights` for `run`."""

    module: Module
    libraries: list[str]  # of plain kernels and data
    failures: list[str]  # the message for each status of `run`, from 1 on


def failures_of(plan: Plan) -> list[str]:
    return [test.message for test in plan.asserts()]


def fixed_source(plan: Plan, weights: Sequence[Array]) -> Source:
    """For one instruction set, with the weights already packed."""
    module, libraries = _emitted(plan)
    return Source(
        module, [*libraries, _data(module, "weights", plan.packed_weights(weights))], failures_of(plan)
    )


def portable_source(plans: Sequence[Plan], weights: Sequence[Array]) -> Source:
    """For the first of the plans that the CPU runs. `ready()` gives its number, or -1 if there is none."""
    last, store = plans[-1].target, Store()
    oldest = TARGETS["neon" if last.isa == "neon" else "sse"]
    module = Module(replace(oldest, triple=last.triple))
    packings = [Packing.of(plan, weights, store, module.target) for plan in plans]
    libraries = [text for i, plan in enumerate(plans) for text in _include(module, plan, f"cpu{i}.")]
    libraries += [text for i, x in enumerate(packings) if x for text in _include(module, x.plan, f"pack{i}.")]

    sizes = {
        "weights": max(plan.offsets("weights")[-1] + plan.prefetch_margin for plan in plans),
        "scratch": max((each.scratch_bytes for each in packings if each), default=0),
    }
    for name, size in sizes.items():
        module.declarations[name] = (
            f"@{name} = internal global [{size} x i8] zeroinitializer, align {ALIGNMENT}"
        )
    libraries.append(_data(module, "stored", np.frombuffer(store.content, "uint8")))
    module.declarations["ready"] = _READY
    _emit_start(module, emit_choice(module, [plan.target for plan in plans]), packings)

    code = module.function("sizes", ["int64*", "int64*"], "int32")
    for number in _each_case(code, len(plans)):
        code.ret(code.result_of(f"cpu{number}.sizes", code.pointers, "int32"))
    failures = [*dict.fromkeys(message for plan in plans for message in failures_of(plan))]
    code = module.function("run", RUN_PARAMETERS, "int32")
    for number in _each_case(code, len(plans)):
        own = status = code.result_of(
            f"cpu{number}.run", [code.function_pointer("weights"), *code.pointers[1:]], "int32"
        )
        for i, message in enumerate(failures_of(plans[number]), 1):
            status = own.equals(i).select(code.constant(failures.index(message) + 1, "int32"), status)
        code.ret(status)
    return Source(module, libraries, failures)


def _each_case(code: Builder, count: int) -> Iterator[int]:
    chosen = code.result_of("ready", [], "int32")
    for number in range(count - 1):
        with code.if_then(chosen.equals(number)):
            yield number
    yield count - 1


def _emit_start(module: Module, choose: str, packings: Sequence[Packing | None]) -> None:
    code = module.function("start", [], "int32", private=True)
    stored, weights, scratch = map(code.function_pointer, ("stored", "weights", "scratch"))
    arrays = code.local_array("int64", max((len(x.inputs + x.outputs) for x in packings if x), default=1))
    zeros = code.local_array("int64", 3)  # as symbols, which a packing has none of, and as a context
    zeros.store(code.constant(0))
    chosen = code.result_of(choose, [], "int32")
    for number, packing in enumerate(packings):
        if packing:
            with code.if_then(chosen.equals(number)):
                places = [*(stored + x for x in packing.inputs), *(weights + x for x in packing.outputs)]
                for i, place in enumerate(places):
                    (arrays + i).store_pointer(place)
                ports = arrays, arrays + len(packing.inputs)
                arguments = [stored + packing.weights, zeros, scratch, *ports, zeros, zeros]
                code.result_of(f"pack{number}.run", arguments, "int32")
    code.ret(chosen)


def _include(module: Module, plan: Plan, prefix: str) -> list[str]:
    """Adds the plan's functions to `module`, for the plan's own CPU. Returns those of its plain kernels."""
    own, libraries = _emitted(plan, prefix)
    features = ",".join(f"+{feature}" for feature in plan.target.features)
    attributes = f' "target-cpu"="{plan.target.cpu}" "target-features"="{features}"'

    def for_its_cpu(source: str) -> str:
        return re.sub(r"(?m)^define .*\)( \w*unnamed_addr)?", lambda head: head[0] + attributes, source)

    module.declarations |= own.declarations | {x.name: for_its_cpu(str(x)) for x in own.functions}
    return [for_its_cpu(library) for library in libraries]


def _emitted(plan: Plan, prefix: str = "") -> tuple[Module, list[str]]:
    module, libraries = emit(plan, prefix=prefix)
    if any("numba.dynamic.globals" in library for library in libraries):  # an address in this process
        raise UnsupportedError(
            "a Numba kernel reads a global array that is large or strided: give it to ops.kernel instead"
        )
    allowed = "aarch64" if plan.target.isa == "neon" else r"x86\.sse2?"
    is_for_here = plan.target.features == host_target().features
    if not is_for_here and any(re.search(rf"llvm\.(?!{allowed}\.)(x86|aarch64)\.", x) for x in libraries):
        raise UnsupportedError(
            "Numba compiled a kernel of this model for this machine's CPU: export it on the target itself, "
            "with cpu='native'"
        )
    return module, libraries


def _data(module: Module, name: str, content: Array) -> str:
    """A module that holds the bytes. It stays apart from `module`, and so from LLVM's passes."""
    module.declarations[name] = f"@{name} = external hidden constant i8"
    digits = np.frombuffer(content.tobytes().hex().encode(), "uint8").reshape(-1, 2)
    escaped = np.insert(digits, 0, ord("\\"), axis=1).tobytes().decode()
    return f'@{name} = hidden constant [{len(content)} x i8] c"{escaped}", align {ALIGNMENT}'
