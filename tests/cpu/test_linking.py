import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux hands out addresses")

# Leaves the kernel no free pages to hand out first but single ones that lie 3 GB apart.
SCRIPT = """
import ctypes, mmap
from fastinfer.compiler import Build
from fastinfer.cpu.codegen import object_code
from fastinfer.runtime.options import Options
from fastinfer.cpu.llvm import Library
from fastinfer.cpu.target import host_target
from fastinfer.graph import dims, ops, primitives
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor

x = Tensor(primitives.Input(0), (), (dims.BATCH, 16), "float32")
code = object_code(Build.of(Graph((x,), (ops.tanh(x),)), [], Options()).plan)

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_long
def reserve(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))

start = reserve(24 << 30)
fills_gaps = reserve(24 << 30) < start  # qemu-user hands out ever higher addresses, so the loop would not end
while fills_gaps and reserve(mmap.PAGESIZE) > start - (24 << 30):
    pass
for i in range(8):
    libc.munmap(ctypes.c_long(start + i * (3 << 30)), ctypes.c_size_t(mmap.PAGESIZE))
print(Library(code, host_target()).address("run") != 0)
"""


def test_code_loads_in_a_fragmented_address_space():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert done.stdout == "True\n", done.stderr


def test_code_that_calls_the_c_library_loads():
    script = SCRIPT.replace("ops.tanh(x)", 'ops.elementwise("sin", x) + ops.elementwise("cos", x)')
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "True\n", done.stderr
