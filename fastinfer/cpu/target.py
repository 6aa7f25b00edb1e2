"""The CPU that code is generated for."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from fastinfer.errors import DeviceError
from fastinfer.graph.dims import Dim


@dataclass(frozen=True)
class Target:
    isa: str
    triple: str
    features: tuple[str, ...]  # LLVM's names
    vector_bytes: int
    registers: int  # vector registers that a kernel may fill

    def lanes(self, dtype: str, length: Dim | None = None) -> int:
        """Elements in a vector: fewer for a short row. Integers go in step with float32 at any width."""
        most = self.vector_bytes // (8 if dtype == "float64" else 4)
        return min(most, 1 << max(length - 1, 3).bit_length()) if isinstance(length, int) else most

    @property
    def cpu(self) -> str:
        """LLVM's model for scheduling, generic so that code depends on the features alone."""
        return {"avx512": "x86-64-v4", "avx2": "x86-64-v3", "sse": "x86-64"}.get(self.isa, "generic")


_X86 = "x86_64-unknown-linux-gnu"
_V3 = ("avx2", "fma", "bmi", "bmi2", "lzcnt", "movbe", "f16c", "popcnt")

# From the best down, for each architecture.
TARGETS = {
    "avx512": Target(
        "avx512", _X86, (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"), 64, 32
    ),
    "avx2": Target("avx2", _X86, _V3, 32, 16),
    "sse": Target("sse", _X86, ("sse2",), 16, 15),  # with no fused multiply-add, products need a register
    "neon": Target("neon", "aarch64-unknown-linux-gnu", ("neon",), 16, 32),
}


@cache
def runnable_targets() -> dict[str, Target]:
    """What this machine can run, the best first."""
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return {"neon": replace(TARGETS["neon"], triple=triple)}
    features = llvm.get_host_cpu_features()
    return {
        isa: replace(target, triple=triple)
        for isa, target in TARGETS.items()
        if triple.startswith("x86_64") and all(map(features.get, target.features))
    }


def host_target() -> Target:
    """The best that this machine can run, or what FASTINFER_ISA asks for."""
    runnable = runnable_targets()
    if not runnable:
        raise DeviceError(f"fastinfer runs on x86-64 and AArch64, not on {llvm.get_process_triple()}")
    isa = os.environ.get("FASTINFER_ISA", "").lower() or next(iter(runnable))
    if isa not in runnable:
        raise DeviceError(f"FASTINFER_ISA={isa} is not one that this CPU runs: {', '.join(runnable)}")
    return runnable[isa]
