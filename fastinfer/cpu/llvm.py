"""Compiles LLVM IR to an object file, and loads those that `runtime/loader.py` declines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache

import llvmlite.binding as llvm

from fastinfer.cpu.target import Target, host_target
from fastinfer.errors import DeviceError
from fastinfer.runtime.loader import NOT_EXECUTABLE
from fastinfer.util import debug
from fastinfer.util.fork_lock import unforked

# Dropping a model frees LLVM's objects under this lock, which llvmlite has no public name for.
unforked.other_locks.append(llvm.ffi.lib._lock)

# No more is needed: the kernels have already chosen their vectors, tiles and unrolling.
_CLEANUP_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "simplify_cfg")

# When it loads code, LLVM writes down the address of each C function called, but reserves no memory for them.
# One writable variable makes it reserve a page, which has room for hundreds.
_WRITABLE_PAGE = "\n@writable_page = global i64 0\n"
# The function in csrc/export/dll_start.c. Linkers for Windows agree on no name for theirs.
_PROBE_STACK = "4152 4153 4c8d542418 4d89d3 4929c3 418402 4981ea00100000 4d39da 77f1 418403 415b 415a"


def machine_code(signature: str, digits: str) -> str:
    """The IR of a function of x86 instructions. LLVM can assemble only for the machine that it runs on."""
    data = bytes.fromhex(digits)
    listed = f"[{len(data)} x i8] [{', '.join(f'i8 {byte}' for byte in data)}]"
    return (
        f"\ndefine internal x86_64_sysvcc void @{signature} naked nounwind prologue {listed} {{ ret void }}\n"
    )


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> llvm.TargetMachine:
    _initialize()
    features = ",".join(f"+{feature}" for feature in target.features)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, opt=2, reloc="pic", codemodel="small"
    )


def build_object(
    source: str, libraries: Sequence[str], target: Target, exported: Sequence[str] = (), hidden: bool = False
) -> bytes:
    """Compiles a module. `libraries` are more modules, already optimised, that it calls.

    With `exported`, the object is for a linker, and offers those functions alone. If they are `hidden`,
    a shared library does not pass them on.
    """
    if "windows" in target.triple:  # LLVM has no inline probes there
        source = source.replace('"probe-stack"="inline-asm"', '"probe-stack"="probe_stack"')
        source += machine_code("probe_stack()", _PROBE_STACK)
    # A context of its own, because LLVM frees types and constants only with their context.
    with llvm.create_context() as context, _machine(target) as machine:
        with llvm.parse_assembly(source + _WRITABLE_PAGE * (not exported), context) as module:
            module.data_layout = str(machine.target_data)
            module.verify()
            _run_passes(module, machine, _CLEANUP_PASSES)
            for library in libraries:
                linked = llvm.parse_assembly(library, context)
                linked.triple, linked.data_layout = module.triple, module.data_layout
                module.link_in(linked)
            for each in (*module.functions, *module.global_variables) if exported else ():
                if not each.is_declaration and each.name not in exported:
                    each.linkage = "internal"
                elif hidden and not each.is_declaration:
                    each.visibility = "hidden"
            debug.dump("ir", "optimised", module)
            if debug.wants("asm"):
                debug.dump("asm", target.isa, machine.emit_assembly(module.clone()))
            code: bytes = machine.emit_object(module)
            return code


def _run_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine, names: Sequence[str]) -> None:
    with (
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        with llvm.create_new_module_pass_manager() as passes:
            for name in names:
                getattr(passes, f"add_{name}_pass")()
            passes.run(module, builder)


def isolate(source: str, function: str, new_name: str) -> str:
    """A module that offers only `function`, renamed. It must need nothing but the C library."""
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        for each in (*module.functions, *module.global_variables):
            if each.name == function:
                each.name = new_name
            elif not each.is_declaration:
                each.linkage = "internal"
        _run_passes(module, _machine(host_target()), ["global_dead_code_eliminate", "strip_dead_prototype"])
        needed = [each.name for each in (*module.functions, *module.global_variables) if each.is_declaration]
        if foreign := [name for name in needed if re.match("_?(Py|numba|NRT)", name)]:
            raise RuntimeError(f"the kernel {new_name} cannot stand alone: it needs {foreign}")
        return str(module)


def require_executable_memory() -> None:
    """Without it, LLVM would load code that crashes when it is called, and Numba would fail to import."""
    try:
        llvm.check_jit_execution()
    except OSError:
        raise DeviceError(NOT_EXECUTABLE) from None


class Library:
    """An object file, loaded into this process for as long as this object lives."""

    def __init__(self, code: bytes, target: Target) -> None:
        require_executable_memory()
        # llvmlite's memory manager keeps the sections together. LLVM's own may put constants out of the
        # code's reach of 2 GB, and then aborts the process.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target), use_lmm=True)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))
