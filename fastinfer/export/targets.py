"""The systems and CPUs that a model can be exported for, by the names that C compilers give them."""

from __future__ import annotations

import re
import sys
import sysconfig
from dataclasses import replace

from fastinfer.cpu.target import TARGETS, Target, host_target, targets_for
from fastinfer.errors import DeviceError
from fastinfer.util.record import Record


class System(Record):
    name: str  # as users and Zig spell it
    triple: str  # LLVM's
    oldest: str  # what Zig adds to the name, so that the code runs on this release and all later ones
    wheel_tag: str

    @property
    def architecture(self) -> str:
        return self.name.split("-")[0]

    @property
    def kernel(self) -> str:
        return self.name.split("-")[1]

    def object_file(self, name: str) -> str:
        return f"{name}.obj" if self.kernel == "windows" else f"{name}.o"

    def shared_library(self, name: str) -> str:
        return {"linux": f"lib{name}.so", "macos": f"lib{name}.dylib", "windows": f"{name}.dll"}[self.kernel]

    def archive(self, name: str) -> str:
        """The static library, or on Windows the one that imports the DLL."""
        return f"{name}.lib" if self.kernel == "windows" else f"lib{name}.a"


SYSTEMS = {
    each.name: each
    for each in (
        System("x86_64-linux-gnu", "x86_64-unknown-linux-gnu", ".2.17", "manylinux_2_17_x86_64"),
        System("aarch64-linux-gnu", "aarch64-unknown-linux-gnu", ".2.17", "manylinux_2_17_aarch64"),
        System("x86_64-linux-musl", "x86_64-unknown-linux-musl", "", "musllinux_1_2_x86_64"),
        System("aarch64-linux-musl", "aarch64-unknown-linux-musl", "", "musllinux_1_2_aarch64"),
        System("x86_64-windows", "x86_64-pc-windows-gnu", "-gnu", "win_amd64"),
        System("aarch64-macos", "arm64-apple-macosx11.0.0", ".11.0", "macosx_11_0_arm64"),
    )
}
# Each word of a triple or a wheel's tag that names an architecture or a kernel.
_WORDS = {
    "x86_64": "x86_64|amd64",
    "aarch64": "aarch64|arm64",
    "linux": "linux",
    "windows": "windows|win|mingw32",
    "macos": r"(macosx?|darwin)[\d.]*",
    "musl": "musl",
    "": "unknown|pc|w64|apple|gnu|msvc",
}

_AVX2, _AVX512 = TARGETS["avx2"].features, TARGETS["avx512"].features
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
        "cortex-a55 cortex-a76 cortex-a78 neoverse-n1 apple-m1": ("dotprod",),
        "neoverse-n2 neoverse-v1 neoverse-v2": ("dotprod", "bf16"),
    },
}
# The CPUs that a portable export has code for, the best first. Dot products serve one precision each.
_PORTABLE = {
    ("x86_64", "int8"): "cascadelake x86-64-v4 alderlake x86-64-v3 x86-64",
    ("x86_64", "bfloat16"): "znver4 x86-64-v4 x86-64-v3 x86-64",
    ("x86_64", None): "x86-64-v4 x86-64-v3 x86-64",
    ("aarch64", "int8"): "neoverse-n1 generic",
    ("aarch64", "bfloat16"): "neoverse-v1 generic",
    ("aarch64", None): "generic",
}


def host_system() -> System:
    architecture = "aarch64" if host_target().isa == "neon" else "x86_64"
    is_musl = "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or "")
    return system_named(f"{architecture}-{sys.platform.removesuffix('32')}{'-musl' * is_musl}")


def system_named(target: str) -> System:
    """The system of a triple in any of its usual spellings. An architecture alone means Linux."""
    meant = {
        next((key for key, spellings in _WORDS.items() if re.fullmatch(spellings, word)), word)
        for word in re.split("-|(?<=win)_", str(target).lower())
    } - {""}
    if meant in ({"windows"}, {"macos"}):  # each has one architecture
        return next(each for each in SYSTEMS.values() if each.kernel in meant)
    for each in SYSTEMS.values():
        if {*each.name.split("-")} - {"gnu"} in (meant, meant | {"linux"}):
            return each
    raise DeviceError(f"the target must be one of {', '.join(SYSTEMS)}, not {target!r}")


def export_targets(system: System, cpu: str | None, precision: str) -> list[Target]:
    """The instruction sets to carry, the best first. Without `cpu`, the last runs on any CPU."""
    architecture = system.architecture
    if cpu == "native":
        if architecture != host_system().architecture:
            raise DeviceError(f"this machine's CPU is not one for {system.name}")
        return [replace(host_target(), triple=system.triple)]
    known = {name: features for names, features in _CPUS[architecture].items() for name in names.split()}
    if cpu is not None and cpu not in known:
        raise DeviceError(
            f"the CPU for {system.name} must be native or one of {', '.join(known)}, not {cpu!r}"
        )
    portable = _PORTABLE.get((architecture, precision)) or _PORTABLE[architecture, None]
    names = cpu or ("apple-m1" if system.kernel == "macos" else portable)
    return [next(iter(targets_for(system.triple, {*known[x]}, x).values())) for x in names.split()]
