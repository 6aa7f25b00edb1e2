"""The code by which an exported model finds the best of its instruction sets that the CPU runs."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from fastinfer.cpu.llvm import machine_code
from fastinfer.cpu.target import Target
from fastinfer.cpu.vector import Builder, Module, Value
from fastinfer.runtime.cpu_features import AMD, EAX, EBX, ECX, FEATURES

_X86_FUNCTIONS = {
    # (leaf, subleaf, words): push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid;
    # mov [r8], eax; mov [r8+4], ebx; mov [r8+8], ecx; mov [r8+12], edx; pop rbx
    "cpuid(i32, i32, ptr)": "53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b",
    # (word): xor ecx, ecx; xgetbv; mov [rdi], eax
    "xgetbv(ptr)": "31c9 0f01d0 8907",
}
_OSXSAVE = 27
_EXTENDED = 0x80000000  # the first leaf of a second range
# By LLVM's name: the entry of Linux's auxiliary vector, and the bit in it.
_ARM_FEATURES = {"dotprod": (16, 20), "bf16": (26, 14)}


def emit_choice(module: Module, targets: Sequence[Target]) -> str:
    """Emits a function that returns the number of the first target that can run, or -1."""
    code = module.function("choose", [], "int32", private=True)
    has = _arm_features(code) if targets[0].isa == "neon" else _x86_features(code)
    for number, target in enumerate(targets):
        needs = [*target.features, *["amd"] * ("avx512bf16" in target.features and len(targets) > 1)]
        with code.if_then(reduce(operator.and_, (has[name] for name in needs))):
            code.ret(code.constant(number, "int32"))
    code.ret(code.constant(-1, "int32"))
    return code.name


def _arm_features(code: Builder) -> dict[str, Value]:
    always = code.constant(True, "bool")
    if "apple" in code.target.triple:  # each of Apple's has what `export_targets` gives it
        return dict.fromkeys(["neon", *_ARM_FEATURES], always)
    return {"neon": always} | {
        name: _bit(code.external("getauxval", [code.constant(entry)], "int64"), bit)
        for name, (entry, bit) in _ARM_FEATURES.items()
    }


def _x86_features(code: Builder) -> dict[str, Value]:
    """As `x86_features` finds them in Python."""
    for signature, digits in _X86_FUNCTIONS.items():
        code.module.declarations[signature] = machine_code(signature, digits)
    words = code.local_array("uint32", 4)

    def ask(leaf: int, subleaf: int) -> list[Value]:
        code.emit(f"call x86_64_sysvcc void @cpuid(i32 {leaf}, i32 {subleaf}, {words})")
        return [(words + i).load() for i in range(4)]

    leaves = {(0, 0), (_EXTENDED, 0), *(key[:2] for key in FEATURES)}
    answers = {key: ask(*key) for key in sorted(leaves)}
    words.store(code.constant(0, "uint32"))
    with code.if_then(_bit(answers[1, 0][ECX], _OSXSAVE)):
        code.emit(f"call x86_64_sysvcc void @xgetbv({words})")
    saved, has = words.load(), {"amd": answers[0, 0][EBX].equals(AMD)}
    for (leaf, subleaf, register, needed), bits in FEATURES.items():
        is_valid = (answers[leaf & _EXTENDED, 0][EAX] >= leaf) & (answers[7, 0][EAX] >= subleaf)
        is_usable = is_valid & (saved & needed).equals(needed)
        has |= {name: is_usable & _bit(answers[leaf, subleaf][register], bit) for name, bit in bits.items()}
    return has


def _bit(word: Value, number: int) -> Value:
    return (word >> number & 1).differs(0)
