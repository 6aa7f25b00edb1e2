"""The functions that the header declares, around a compiled model's own two."""

from __future__ import annotations

from fastinfer.cpu.entry import FIRST_SHAPE
from fastinfer.cpu.llvm import build_object
from fastinfer.cpu.vector import Builder, Module, Pointer, Value
from fastinfer.export.interface import Interface
from fastinfer.export.portable import Source
from fastinfer.graph import dims
from fastinfer.runtime.state import ALIGNMENT


def object_code(interface: Interface, source: Source) -> bytes:
    module = source.module
    exported = [write(module, interface) for write in (_scratch_bytes, _output_shapes, _predict)]
    return build_object(str(module), source.libraries, module.target, exported)


def _find_sizes(code: Builder, interface: Interface, failure: Value) -> tuple[Pointer, Pointer]:
    """The symbols, and what `sizes` finds for them. Returns from the function if they do not fit."""
    plan = interface.plan
    symbols = code.local_array("int64", len(plan.symbols))
    found = code.local_array("int64", FIRST_SHAPE + sum(y.rank for y in plan.graph.outputs))
    (symbols + plan.symbols.index(str(dims.DRAW))).store(code.constant(0))
    for name, size in zip(interface.sizes, code.scalars, strict=False):
        with code.if_then(size < 1):
            code.ret(failure)
        (symbols + plan.symbols.index(name)).store(size)
    with code.if_then(code.result_of("sizes", [symbols, found], "int32").differs(0)):
        code.ret(failure)
    return symbols, found


def _scratch_bytes(module: Module, interface: Interface) -> str:
    code = module.function(f"{interface.name}_scratch_bytes", ["int64"] * len(interface.sizes), "int64")
    code.ret(_find_sizes(code, interface, code.constant(0))[1].load() + ALIGNMENT)
    return code.name


def _output_shapes(module: Module, interface: Interface) -> str:
    parameters = ["int64"] * len(interface.sizes) + ["int64*"]
    code = module.function(f"{interface.name}_output_shapes", parameters, "int32")
    _, found = _find_sizes(code, interface, code.constant(1, "int32"))
    for i in range(sum(y.rank for y in interface.outputs.values())):
        (code.pointers[0] + i).store((found + FIRST_SHAPE + i).load())
    return code.name


def _predict(module: Module, interface: Interface) -> str:
    plan, count = interface.plan, len(interface.inputs) + len(interface.outputs)
    parameters = ["int64"] * len(interface.sizes) + ["uint8*"] * (count + bool(interface.state_bytes))
    code = module.function(
        f"{interface.name}_predict", [*parameters, *["int64"] * plan.draws_noise, "uint8*"], "int32"
    )
    symbols, _ = _find_sizes(code, interface, code.constant(1, "int32"))
    if plan.draws_noise:  # spread out, as the runtime's draws are, so that seeds 1 and 2 are unrelated
        draw = (code.scalars[-1] * 6364136223846793005 + 1442695040888963407).cast("uint64") >> 2
        (symbols + plan.symbols.index(str(dims.DRAW))).store(draw.cast("int64"))
    arrays, context = code.local_array("int64", count), code.local_array("int64", 3)
    for i, pointer in enumerate(code.pointers[:count]):
        (arrays + i).store_pointer(pointer)
    context.store(code.constant(0))  # no other threads
    state, scratch = code.pointers[count], code.pointers[-1]
    arguments = [code.function_pointer("weights"), state, scratch + (-scratch.address() & ALIGNMENT - 1)]
    with code.denormals_flushed():
        status = code.result_of(
            "run", [*arguments, arrays, arrays + len(interface.inputs), symbols, context], "int32"
        )
    code.ret(status + status.at_most(1))
    return code.name
