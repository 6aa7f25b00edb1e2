"""The kernels for bfloat16: those that widen it, and those that use the CPU's dot product of pairs."""

import numpy as np
import pytest
from native import Fenced, Sketch, as_bfloat16, assert_equal_within, every_isa, planned

from fastinfer.cpu.codegen import object_code
from fastinfer.cpu.primitives import Tiled
from fastinfer.cpu.target import TARGETS, Target, host_target, runnable_targets, targets_for
from fastinfer.cpu.vector import bfloat16
from fastinfer.graph import ops, oracle
from fastinfer.passes import Guards


@pytest.fixture
def spelled_out(monkeypatch):
    """For CPUs that lack the dot product: all that is around it, with its definition in its place."""

    def add_pair_products(total, a, b):
        return sum((bfloat16.widened(a, half) * bfloat16.widened(b, half) for half in (1, 0)), total)

    monkeypatch.setattr(Target, "has_bfloat16_dot", True)
    monkeypatch.setattr(bfloat16, "add_pair_products", add_pair_products)
    monkeypatch.setenv("FASTINFER_CACHE_DIR", "")


def built(s, graph, target):
    return planned(graph, Guards(s.weights), target, precision="bfloat16")


def products(s):
    """Each reads an input, so that the reference rounds exactly what the kernel does."""
    return s.graph(
        ops.matmul(ops.maximum(s.input(131), 0), s.weight(131, 150)) + s.weight(150),
        ops.tanh(ops.matmul(s.input("t", 150), s.weight(150, 117))),
        ops.conv(s.input(14, 71), s.weight(5, 71, 53), (2,), (1,), "same"),
        ops.conv(s.input(6, 9, 64), s.weight(2, 3, 64, 64), (1, 2), (2, 1)) + s.weight(64),
    )


def assert_is_float32_on_rounded_numbers(target):
    s = Sketch()
    graph = products(s)
    plan = built(s, graph, target)
    kernels = [x.kernel for x in plan.launches() if isinstance(x.kernel.op.core, Tiled)]
    read_as = "uint16" if target.has_bfloat16_dot else "float32"
    assert [(x.op.core.words, x.operands[0].dtype) for x in kernels] == [("bfloat16", read_as)] * 4
    compiled, weights = Fenced(plan, s.weights), [as_bfloat16(x) if x.ndim > 1 else x for x in s.weights]
    for rows, steps, parts in ((1, 1, 1), (1, 3, 3), (13, 2, 1), (13, 1, 3)):
        inputs = s.random_inputs(n=rows, t=steps)
        for x in inputs:
            x.reshape(rows, -1)[3:4, 0] = np.uint32(0x7FFFFFFF).view("float32")  # a NaN that could carry over
        seen = [as_bfloat16(x) for x in inputs] if target.has_bfloat16_dot else inputs
        for got, want in zip(compiled.run(inputs, parts), oracle.run(graph, weights, seen), strict=True):
            assert_equal_within(got, want, 1e-5)


def test_rounding():
    given = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -3.4e38, np.inf, np.nan]
    np.testing.assert_array_equal(as_bfloat16(given), [1, 1 + 2**-6, 1 + 2**-7, -np.inf, np.inf, np.nan])


@every_isa
def test_it_is_float32_on_rounded_numbers(backend):
    assert_is_float32_on_rounded_numbers(runnable_targets()[backend])


def test_pairs_are_float32_on_rounded_numbers(spelled_out):
    assert_is_float32_on_rounded_numbers(host_target())


@pytest.mark.parametrize("depth", [131, 2048])
def test_one_rounded_row_skips_its_zeros(depth, spelled_out):
    s = Sketch()
    graph = s.graph(ops.matmul(ops.maximum(s.input(depth), 0), s.weight(depth, 150)))
    plan, (x,) = built(s, graph, host_target()), s.random_inputs(n=1)
    x[0, 55] = 0
    (expected,) = oracle.run(graph, [as_bfloat16(s.weights[0])], [as_bfloat16(x)])
    s.weights[0][55] = np.nan  # behind the guards' back
    assert_equal_within(Fenced(plan, s.weights).run([x])[0], expected, 1e-5)


def test_inputs_are_rounded_as_weights_are(spelled_out):
    s = Sketch()
    graph = s.graph(ops.matmul(s.input(130), s.weight(130, 130, value=np.eye(130) + 2.0**-100)))
    x = s.rng.normal(size=(3, 130)).astype("float32")
    x[0, :3] = 1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20
    (y,) = Fenced(built(s, graph, host_target()), s.weights).run([x])
    np.testing.assert_array_equal(y, as_bfloat16(x))


@pytest.mark.parametrize(("cpu", "gains"), [("znver4", True), ("sapphirerapids", False)])
def test_the_x86_instruction_is_used_where_it_gains(cpu, gains, monkeypatch, capsys):
    monkeypatch.setenv("FASTINFER_DEBUG", "asm")
    s, avx512 = Sketch(), TARGETS["avx512"]
    target = targets_for(avx512.triple, {*avx512.features, "avx512bf16"}, cpu)["avx512"]
    object_code(built(s, s.graph(ops.matmul(s.input(131), s.weight(131, 150))), target))
    assert ("vdpbf16ps" in capsys.readouterr().err) == gains
