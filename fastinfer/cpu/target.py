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
    def has_byte_dot(self) -> bool:
        """Whether one instruction multiplies groups of four bytes and adds them up."""
        return any(feature in self.features for feature in _BYTE_DOTS)

    @property
    def has_bfloat16_dot(self) -> bool:
        """Whether one instruction does so for pairs of bfloat16, and gains by it."""
        return any(feature in self.features for feature in _BFLOAT16_DOTS)

    @property
    def cpu(self) -> str:
        """LLVM's model for scheduling, generic so that code depends on the features alone."""
        return {"avx512": "x86-64-v4", "avx2": "x86-64-v3", "sse": "x86-64"}.get(self.isa, "generic")


_BYTE_DOTS = {"avx512vnni": "avx512", "avxvnni": "avx2", "dotprod": "neon"}  # and the sets that they extend
_BFLOAT16_DOTS = {"avx512bf16": "avx512", "bf16": "neon"}
# On AMD's and Arm's own cores, those have twice the peak of float32. On Intel's and Apple's, they have half.
_QUICK_AT_BFLOAT16 = ("znver", "neoverse", "cortex")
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
    try:
        features = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    except RuntimeError:  # some AArch64 systems do not tell
        features = set()
    return targets_for(triple, features, llvm.get_host_cpu_name())


def targets_for(triple: str, features: set[str], cpu: str = "") -> dict[str, Target]:
    """What a CPU with these features runs, the best first. `cpu` is LLVM's name for it."""
    if triple.startswith(("aarch64", "arm64")):
        names = ["neon"]
    else:
        names = [
            isa for isa, x in TARGETS.items() if triple.startswith("x86_64") and features >= {*x.features}
        ]
    dots = _BYTE_DOTS | (_BFLOAT16_DOTS if cpu.startswith(_QUICK_AT_BFLOAT16) else {})

    def with_dots(target: Target) -> Target:
        more = [feature for feature, isa in dots.items() if isa == target.isa and feature in features]
        return replace(target, triple=triple, features=(*target.features, *more))

    return {isa: with_dots(TARGETS[isa]) for isa in names}


def host_target() -> Target:
    """The best that this machine can run, or what FASTINFER_ISA asks for."""
    runnable = runnable_targets()
    if not runnable:
        raise DeviceError(f"fastinfer runs on x86-64 and AArch64, not on {llvm.get_process_triple()}")
    isa = os.environ.get("FASTINFER_ISA", "").lower() or next(iter(runnable))
    if isa not in runnable:
        raise DeviceError(f"FASTINFER_ISA={isa} is not one that this CPU runs: {', '.join(runnable)}")
    return runnable[isa]
