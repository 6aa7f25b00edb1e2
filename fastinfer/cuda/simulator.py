"""Numba's simulator as a GPU, under NUMBA_ENABLE_CUDASIM=1. It uses the host's memory, and no queue."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext

from fastinfer.cuda.codegen import python_function
from fastinfer.cuda.device import KernelCall, require_device
from fastinfer.cuda.dialect import cuda
from fastinfer.cuda.dialect.simulated import Pointer
from fastinfer.cuda.source import KernelSource
from fastinfer.runtime.compiled import Array
from fastinfer.runtime.state import aligned_zeros

_one_at_a_time = threading.Lock()  # the simulator keeps the running kernel in a global


class SimulatedKernel:
    def __init__(self, source: KernelSource) -> None:
        self._kernel, self._dtypes = cuda.jit(python_function(source)), source.template.dtypes

    def run(
        self, blocks: int, threads: int, arguments: list[int], room: Callable[[int], int] = lambda _: 1 << 46
    ) -> None:
        """`room` tells how many bytes may be used from an address on."""
        pointers = [Pointer(x, dtype, room(x)) for x, dtype in zip(arguments, self._dtypes, strict=False)]
        with _one_at_a_time:
            self._kernel[blocks, threads](*pointers, *arguments[len(pointers) :])


class _Memory:
    def __init__(self, nbytes: int) -> None:
        self._bytes = aligned_zeros(max(nbytes, 1))
        self.address, self.nbytes = self._bytes.ctypes.data, nbytes


class _Stream:
    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def launch(self, call: KernelCall) -> None:
        call.function.run(call.blocks, call.threads, call.arguments)

    def replay(self, graph: _Graph) -> None:
        for number, call in enumerate(graph.calls):
            start = time.perf_counter()
            self.launch(call)
            graph.seconds[number] = time.perf_counter() - start

    def wait(self) -> None:
        pass


class _Graph:
    def __init__(self, calls: Iterable[KernelCall]) -> None:
        self.calls = list(calls)
        self.seconds = [0.0] * len(self.calls)


class Simulator:
    """Implements `device.Device`."""

    name, multiprocessors = "Numba's simulator", 2  # each block costs it a Python thread for each of its own
    current, load, allocate, stream, graph = nullcontext, SimulatedKernel, _Memory, _Stream, _Graph

    def __init__(self, number: int) -> None:
        require_device(number, 1)
        self.number = number

    def pinned(self, nbytes: int) -> Array:
        return aligned_zeros(nbytes)

    def free_bytes(self) -> int:
        return 1 << 32

    def timed_graph(self, calls: Iterable[KernelCall]) -> tuple[_Graph, Callable[[], list[float]]]:
        graph = _Graph(calls)
        return graph, graph.seconds.copy

    def owner_of(self, address: int) -> int:
        return self.number

    def wait_for(self, stream: int) -> None:
        pass
