"""The CPU that code is generated for."""

from __future__ import annotations

import os
import platform
import sys
from dataclasses import replace
from functools import cache

from fastinfer.errors import DeviceError
from fastinfer.graph.dims import Dim
from fastinfer.runtime.cpu_features import x86_features
from fastinfer.util.record import Record


class Target(Record):
    isa: str
    triple: str
    features: tuple[str, ...]  # LLVM's names
    vector_bytes: int
    registers: int  # vector registers that a kernel may fill

    def lanes(self, dtype: str, length: Dim | None = None) -> int:
        """The elements in a vector: fewer for a short row. Integers go in step with float32 at any width."""
        most = self.vector_bytes // (8 if dtype == "float64" else 4)
        return min(most, 1 << max(length - 1, 3).bit_length()) if isinstance(length, int) else most

    @property
    def has_byte_dot(self) -> bool:
        """Whether one instruction multiplies groups of four bytes and adds them up."""
        return any(feature in self.features for feature in _BYTE_DOTS)

    @property
    def reads_bytes_unsigned(self) -> bool:
        """Whether a product's left operand is read as 0 to 255. If not, an unsigned one must be below 128."""
        return self.has_byte_dot and self.isa != "neon"

    @property
    def moves_byte_signs(self) -> bool:
        """Whether it is quicker to move the left operand's signs to the weights, if none of those is -128."""
        return self.isa == "avx2" and not self.has_byte_dot

    def registers_for_bytes(self, is_signed: bool) -> int:
        """The registers that a product of bytes leaves for its tile."""
        return self.registers - (
            0 if self.has_byte_dot else 3 if is_signed or self.isa in ("sse", "neon") else 2
        )

    @property
    def has_bfloat16_dot(self) -> bool:
        """Whether one instruction multiplies pairs of bfloat16 and adds them up, and gains by it."""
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
# The triples of code that runtime/loader.py loads. LLVM can write ELF for Windows's calling convention too.
_LOADED_AS = {"linux": _X86, "win32": "x86_64-pc-windows-msvc-elf"}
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
    """The targets that this machine can run, the best first."""
    if sys.platform in _LOADED_AS and (found := x86_features()):
        return targets_for(_LOADED_AS[sys.platform], found, "znver" if "amd" in found else "")
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    try:
        features = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    except RuntimeError:  # some AArch64 systems do not tell
        features = set()
    return targets_for(triple, features, llvm.get_host_cpu_name())


def targets_for(triple: str, features: set[str], cpu: str = "") -> dict[str, Target]:
    """The targets that a CPU with these features runs, the best first. `cpu` is LLVM's name for it."""
    if triple.startswith(("aarch64", "arm64")):
        names = ["neon"]
        features = features | {"dotprod"} if "apple" in triple else features  # macOS may not list it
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
    """The best target that this machine can run, or the one that FASTINFER_ISA asks for."""
    runnable = runnable_targets()
    if not runnable:
        raise DeviceError(f"fastinfer runs on x86-64 and AArch64, not on {platform.machine()}")
    isa = os.environ.get("FASTINFER_ISA", "").lower() or next(iter(runnable))
    if isa not in runnable:
        raise DeviceError(f"FASTINFER_ISA={isa} is not one that this CPU runs: {', '.join(runnable)}")
    return runnable[isa]
