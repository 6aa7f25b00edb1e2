"""Builds small graphs by hand, and holds their compiled code to the NumPy oracle."""

import ctypes
import mmap
import sys
from functools import partial

import numpy as np
import pytest

from fastinfer.compiler import optimize, plan_for_cpu
from fastinfer.cpu import codegen
from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.passes.words import bfloat16_bits
from fastinfer.cpu.target import runnable_targets
from fastinfer.graph import dims, oracle
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.passes import Guards

every_backend = pytest.mark.parametrize("backend", [*runnable_targets(), "numba"])
every_isa = pytest.mark.parametrize("backend", list(runnable_targets()))


def planned(graph, guards, target, tuned=True, precision="float32"):
    return plan_for_cpu(graph, guards, CpuOptions(target, tuned, precision))


class Sketch:
    """Hands out inputs and random weights."""

    def __init__(self):
        self.inputs, self.weights, self.rng = [], [], np.random.default_rng(0)

    def input(self, *shape, dtype="float32"):
        """Strings are open sizes. The batch axis is added."""
        sizes = [dims.symbol(size) if isinstance(size, str) else size for size in shape]
        self.inputs.append(Tensor(p.Input(len(self.inputs)), (), (dims.BATCH, *sizes), dtype))
        return self.inputs[-1]

    def weight(self, *shape, dtype="float32", value=None):
        if value is None:
            value = self.rng.normal(0, max(np.prod(shape[:-1]), 1) ** -0.5, shape)
        self.weights.append(np.broadcast_to(value, shape).astype(dtype))
        return Tensor(p.Weight(len(self.weights) - 1), (), shape, dtype)

    def graph(self, *outputs):
        return Graph(tuple(self.inputs), outputs)

    def optimized(self, *outputs):
        return optimize(self.graph(*outputs), Guards(self.weights))

    def random_inputs(self, **sizes):
        shapes = [[dims.evaluate(dim, sizes) for dim in x.shape] for x in self.inputs]
        scales = [1 if x.is_float else 5 for x in self.inputs]
        return [
            self.rng.normal(0, scale, shape).astype(x.dtype if x.is_float else "int64").astype(x.dtype)
            for x, shape, scale in zip(self.inputs, shapes, scales, strict=True)
        ]

    def compile(self, backend, *outputs):
        target = runnable_targets().get(backend) or next(iter(runnable_targets().values()))
        return Fenced(
            planned(self.graph(*outputs), Guards(self.weights), target, tuned=backend != "numba"),
            self.weights,
        )

    def check(self, backend, outputs, *cases, tolerance=1e-5):
        """Each case is a dict of sizes, or a list of inputs."""
        compiled = self.compile(backend, *outputs)
        for case in cases:
            inputs = self.random_inputs(**case) if isinstance(case, dict) else case
            expected = oracle.run(self.graph(*outputs), self.weights, inputs)
            for parts in (1, 3):
                for i, (got, want) in enumerate(zip(compiled.run(inputs, parts), expected, strict=True)):
                    assert_equal_within(got, want, tolerance, f"output {i}, {[x.shape for x in inputs]}")


def assert_equal_within(got, want, tolerance, message=""):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), message
    if want.dtype.kind == "f":
        scale = np.abs(want[np.isfinite(want)]).max(initial=1e-3)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=message)
    else:
        np.testing.assert_array_equal(got, want, err_msg=message)


def as_bfloat16(x):
    return (bfloat16_bits(np.asarray(x, "float32").view("uint32")) << 16).view("float32")


def _forbid(start, size):
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(
            start, size, 1, ctypes.byref(ctypes.c_uint32())
        )  # no access
    else:
        assert ctypes.CDLL(None).mprotect(start, size, 0) == 0


def fenced(array, at_start=False):
    """A copy that lies right against an unreadable page, so that an overrun crashes."""
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + pages):
        _forbid(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(mmap.PAGESIZE))
    copy = np.ndarray(
        array.shape, array.dtype, memory, mmap.PAGESIZE + (pages - array.nbytes) * (not at_start)
    )
    copy[...] = array
    return copy


def _pointers(arrays):
    return (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))


class Fenced:
    """Calls the generated functions directly, on fenced buffers and with NaN in all unwritten memory."""

    _KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    _PARALLEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, _KERNEL, ctypes.c_void_p, ctypes.c_int64)

    def __init__(self, plan, weights):
        self.plan, self.library, self.weights = plan, codegen.load(plan), plan.packed_weights(weights)
        self.weights = self.weights[: self.plan.offsets("weights")[-1]]  # only prefetches may go beyond

    def _call(self, name, *arguments):
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * len(arguments))
        pointers = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
        assert signature(self.library.address(name))(*pointers) == 0

    def run(self, inputs, parts=1):
        """With `parts`, large kernels are cut up as for threads, and the parts are run backwards.

        The fences are then before the buffers, and not after them.
        """
        fence = partial(fenced, at_start=parts > 1)
        graph = self.plan.graph
        sizes = {"draw": 1}
        for declared, given in zip(graph.inputs, inputs, strict=True):
            sizes |= dict(zip(map(str, declared.shape), given.shape, strict=True))
        symbols = np.array([sizes[name] for name in self.plan.symbols])
        found = np.zeros(3 + sum(y.rank for y in graph.outputs), np.int64)
        self._call("sizes", symbols, found)
        shapes = np.split(found[3:], np.cumsum([y.rank for y in graph.outputs]))
        outputs = [fence(np.empty(shape, y.dtype)) for shape, y in zip(shapes, graph.outputs, strict=False)]
        scratch = fence(np.full(found[0], 0xFF, np.uint8))
        for y in outputs:
            y.reshape(-1).view(np.uint8)[:] = 0xFF

        @self._PARALLEL
        def parallel(context, kernel, arguments, work):
            for part in reversed(range(parts)):
                kernel(arguments, part * 65536 // parts, (part + 1) * 65536 // parts)

        context = (ctypes.c_void_p * 3)(ctypes.cast(parallel, ctypes.c_void_p) if parts > 1 else None)
        weights, *copies = map(fence, [self.weights, *inputs])
        self._call("run", weights, None, scratch, _pointers(copies), _pointers(outputs), symbols, context)
        return outputs
