"""The CPUs that a model can be exported for, by the names that C compilers give them."""

from __future__ import annotations

import re

from fastinfer.cpu.target import TARGETS, Target, host_target, targets_for
from fastinfer.errors import DeviceError

_AVX2, _AVX512 = TARGETS["avx2"].features, TARGETS["avx512"].features
# For each architecture, the first is what all its CPUs run.
_CPUS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "x86-64 x86-64-v2": ("sse2",),
        "x86-64-v3 haswell skylake znver1 znver2 znver3": _AVX2,
        "alderlake": (*_AVX2, "avxvnni"),
        "x86-64-v4 skylake-avx512": _AVX512,
        "cascadelake icelake-server": (*_AVX512, "avx512vnni"),
        "sapphirerapids znver4 znver5": (*_AVX512, "avx512vnni", "avx512bf16"),
    },
    "aarch64": {
        "generic cortex-a53 cortex-a57 cortex-a72": (),
        "cortex-a55 cortex-a76 cortex-a78 neoverse-n1": ("dotprod",),
        "neoverse-n2 neoverse-v1 neoverse-v2": ("dotprod", "bf16"),
    },
}


def export_target(triple: str | None, cpu: str | None) -> Target:
    """The target to export for: by default this machine's CPU; for a triple, any CPU of its architecture."""
    if triple is None and cpu in (None, "native"):
        return host_target()
    if triple is not None:
        if not (
            match := re.fullmatch(r"(x86_64|aarch64)(?:-(?:unknown-|pc-)?linux(?:-(gnu|musl))?)?", triple)
        ):
            raise DeviceError(f"the target must be x86_64-linux-gnu or aarch64-linux-gnu, not {triple!r}")
        triple = f"{match[1]}-unknown-linux-{match[2] or 'gnu'}"
    triple = triple or host_target().triple
    rows = _CPUS["x86_64" if triple.startswith("x86_64") else "aarch64"]
    known = {name: features for names, features in rows.items() for name in names.split()}
    if cpu is not None and cpu not in known:
        raise DeviceError(f"the CPU for {triple} must be one of {', '.join(known)}, not {cpu!r}")
    cpu = cpu or next(iter(known))
    return next(iter(targets_for(triple, {*known[cpu]}, cpu).values()))
