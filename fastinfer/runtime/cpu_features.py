"""Asks an x86-64 CPU which instructions it has, without LLVM."""

from __future__ import annotations

from fastinfer.runtime.native import cpuid, saved_registers

EAX, EBX, ECX, EDX = range(4)
AMD = int.from_bytes(b"Auth", "little")  # the start of its name, in EBX of leaf 0
_YMM, _ZMM = 0x06, 0xE6  # the bits of XCR0 by which the system says that it saves these registers

# By leaf, subleaf and register of CPUID, and by the registers that they need: the bits, under LLVM's names.
FEATURES = {
    (1, 0, EDX, 0): {"sse2": 26},
    (1, 0, ECX, 0): {"movbe": 22, "popcnt": 23},
    (1, 0, ECX, _YMM): {"fma": 12, "f16c": 29},
    (7, 0, EBX, 0): {"bmi": 3, "bmi2": 8},
    (7, 0, EBX, _YMM): {"avx2": 5},
    (7, 0, EBX, _ZMM): {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, ECX, _ZMM): {"avx512vnni": 11},
    (7, 1, EAX, _YMM): {"avxvnni": 4},
    (7, 1, EAX, _ZMM): {"avx512bf16": 5},
    (0x80000001, 0, ECX, 0): {"lzcnt": 5},
}


def x86_features() -> set[str]:
    """The features that kernels can use, and "amd" for that maker. Empty on any other architecture."""
    found = {"amd"} if cpuid(0, 0)[EBX] == AMD else set()
    saved, last_subleaf = saved_registers(), cpuid(7, 0)[EAX]
    for (leaf, subleaf, register, needed), bits in FEATURES.items():
        if saved & needed == needed and subleaf <= last_subleaf:
            word = cpuid(leaf, subleaf)[register]
            found |= {name for name, bit in bits.items() if word >> bit & 1}
    return found
