"""On a CPU, the plain kernels give each element of a line a lane of a vector."""

import re

import pytest
from native import Sketch, planned

from fastinfer.cpu import plain
from fastinfer.cpu.target import host_target
from fastinfer.graph import ops
from fastinfer.passes import Guards

NETWORKS = {
    "gates": lambda s, x: ops.tanh(x) * ops.elementwise("sigmoid", s.input(*x.shape[1:], dtype=x.dtype)),
    "product": lambda s, x: ops.erf(ops.matmul(x, s.weight(37, 37, dtype=x.dtype))),
    "pooling": lambda s, x: ops.exp(ops.pool("max", x, (2, 3), (2, 2), "valid")),
}


@pytest.mark.parametrize(("name", "dtype"), [*((name, "float32") for name in NETWORKS), ("gates", "float64")])
def test_formulas_run_on_vectors_and_call_no_library(name, dtype):
    s = Sketch()
    y = NETWORKS[name](s, s.input(5, 7, 37, dtype=dtype))
    (launch,) = planned(s.graph(y), Guards(s.weights), host_target(), tuned=False).launches()
    _, source = plain.compile_kernel(launch.kernel)
    assert re.search(r"select <\d+ x i1>", source)  # each of these functions clamps its operand
    assert not re.findall(r"declare .*@(?!llvm\.)|@llvm\.(?:exp|tanh|x86|aarch64)\.", source)
    s.check("numba", [y], {"n": 1}, {"n": 5})


def test_lines_of_any_length_and_stride_are_shared_among_threads():
    s = Sketch()
    x, row = s.input(3, "length"), s.input(1, "length")
    outputs = [ops.exp(x) + row, ops.tanh(ops.transpose(x, (0, 2, 1)))]
    s.check("numba", outputs, *({"n": 2, "length": length} for length in (1, 15, 16, 33, 20_011)))
