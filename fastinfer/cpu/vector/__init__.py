"""A small language for vector code. Running a Python function that is written in it emits LLVM IR.

    total = code.variable(code.constant(0, "float32", lanes))
    for i in code.loop(0, count, lanes):          # a loop in the emitted code: the body runs once here
        total.value += (x + i).load(lanes) * 2

A Python `for` over a `range` unrolls, and a Python `if` specialises. Only this package spells IR.
"""

from fastinfer.cpu.vector.builder import Builder, Module, Variable
from fastinfer.cpu.vector.memory import Pointer
from fastinfer.cpu.vector.values import Index, Value, join, lane_sums, transposed

__all__ = ["Builder", "Index", "Module", "Pointer", "Value", "Variable", "join", "lane_sums", "transposed"]
