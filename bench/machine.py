"""The hardware and the software that a result was measured on, and the core's float32 peak."""

import ctypes
import platform
import re
import time
from functools import cache
from importlib import metadata
from pathlib import Path

import llvmlite.binding as llvm
from llvmlite import ir

from fastinfer import __version__
from fastinfer.compare.process import pinned, usable_cores

_PACKAGES = (
    *("numpy", "numba", "llvmlite", "keras", "tf-keras", "tensorflow"),
    *("ai-edge-litert", "onnxruntime", "tf2onnx", "openvino", "torch"),
)
_VECTOR_FEATURES = ("avx512f", "avx2", "fma", "neon", "sve")

# Lanes and independent sums. There must be enough sums to hide the latency, and few enough to stay in
# registers; which pair does both depends on the CPU.
_FMA_LOOPS = ((16, 24), (8, 12), (4, 12), (4, 24))
_FMA_STEPS = 100_000
_FMA_REPEATS = 200  # the best counts: the clock rate wanders


@cache
def versions() -> dict[str, str]:
    found = {"Python": platform.python_version(), "fastinfer": __version__}
    for package in _PACKAGES:
        for distribution in metadata.distributions(name=package):
            found[package] = distribution.version
    return found


def hardware() -> dict[str, str]:
    cpu_info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    features = llvm.get_host_cpu_features()
    caches = [
        "L{} {}".format(*((folder / name).read_text().strip() for name in ("level", "size")))
        for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"))
        if (folder / "size").exists() and (folder / "type").read_text().strip() != "Instruction"
    ]
    return {
        "CPU": f"{named[1] if named else platform.machine()} ({llvm.get_host_cpu_name()})",
        "Cores": str(len(usable_cores())),
        "Vector instructions": ", ".join(name for name in _VECTOR_FEATURES if features.get(name)),
        "Caches": ", ".join(caches) or "unknown",
        "System": f"{platform.system()} {platform.machine()}",
    }


@cache
def peak_flops() -> float:
    """Float32 operations a second on one core, counting two for each lane of a multiply-add."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    with pinned(1):
        return max(_fma_rate(lanes, sums) for lanes, sums in _FMA_LOOPS)


def _fma_rate(lanes: int, sums: int) -> float:
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), features, jit=True
    )
    with llvm.create_mcjit_compiler(llvm.parse_assembly(_fma_loop(lanes, sums)), machine) as engine:
        engine.finalize_object()
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("run"))
        values = (ctypes.c_float * (lanes * (sums + 1)))()
        times = []
        for _ in range(_FMA_REPEATS):
            start = time.perf_counter()
            run(values)
            times.append(time.perf_counter() - start)
    return 2 * lanes * sums * _FMA_STEPS / min(times)


def _fma_loop(lanes: int, sums: int) -> str:
    """for step in range(_FMA_STEPS): for i in range(sums): values[i] += values[-1] * values[-1]"""
    vector, count = ir.VectorType(ir.FloatType(), lanes), ir.IntType(64)
    module = ir.Module()
    fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32")
    run = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer()]), "run")
    entry, loop, end = (run.append_basic_block() for _ in range(3))

    builder = ir.IRBuilder(entry)
    places = [builder.gep(run.args[0], [count(i)]) for i in range(sums + 1)]
    *firsts, factor = [builder.load(place, align=4) for place in places]
    builder.branch(loop)

    builder.position_at_end(loop)
    step, *totals = [builder.phi(count), *(builder.phi(vector) for _ in firsts)]
    next_step = builder.add(step, count(1))
    nexts = [builder.call(fma, [factor, factor, total]) for total in totals]
    for phi, first, following in zip([step, *totals], [count(0), *firsts], [next_step, *nexts], strict=True):
        phi.add_incoming(first, entry)
        phi.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("<", next_step, count(_FMA_STEPS)), loop, end)

    builder.position_at_end(end)
    for total, place in zip(nexts, places[:-1], strict=True):
        builder.store(total, place, align=4)
    builder.ret_void()
    return str(module)
