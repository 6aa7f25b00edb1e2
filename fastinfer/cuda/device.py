"""What the engine needs of a GPU. NVIDIA's driver provides it, and so does Numba's simulator."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from fastinfer.errors import DeviceError

if TYPE_CHECKING:
    from fastinfer.cuda.source import KernelSource
    from fastinfer.runtime.compiled import Array

INSTALL = "pip install 'fastinfer[cuda12]', or 'fastinfer[cuda13]' if nvidia-smi shows CUDA 13"
ALIGNMENT = 256  # bytes, as DLPack asks, and as the driver aligns an allocation


class OutOfMemoryError(DeviceError):
    """An allocation failed. Unlike other failures of a GPU, this one leaves it usable."""


class KernelCall(NamedTuple):
    function: Any  # from `Device.load`
    blocks: int
    threads: int
    arguments: list[int]  # each passed in 8 bytes


class Memory(Protocol):
    """An allocation, which lasts as long as this object."""

    address: int
    nbytes: int


class Stream(Protocol):
    """A queue of work. It waits for all that was put on the legacy default stream before."""

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Either address may be the host's or the GPU's."""

    def launch(self, call: KernelCall) -> None: ...

    def replay(self, graph: Any) -> None: ...

    def wait(self) -> None: ...


class Device(Hashable, Protocol):
    """A GPU. Its other methods, and those of its streams, must be called within `current()`."""

    number: int
    name: str
    multiprocessors: int

    def current(self) -> AbstractContextManager[object]: ...

    def load(self, source: KernelSource) -> Any: ...

    def allocate(self, nbytes: int) -> Memory: ...

    def pinned(self, nbytes: int) -> Array:
        """Bytes on the host that a stream can copy while the host goes on."""

    def free_bytes(self) -> int: ...

    def stream(self) -> Stream: ...

    def graph(self, calls: Iterable[KernelCall]) -> Any:
        """The calls, one after the other, for `Stream.replay`."""

    def timed_graph(self, calls: Iterable[KernelCall]) -> tuple[Any, Callable[[], list[float]]]:
        """Also gives a function that tells the seconds of each call in the last replay."""

    def owner_of(self, address: int) -> int | None:
        """The number of the GPU that holds this memory: our own if all can read it, None if none can."""

    def wait_for(self, stream: int) -> None:
        """Waits for another library's stream."""


def is_simulated() -> bool:
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "") not in ("", "0")


@cache
def open_device(number: int) -> Device:
    if is_simulated():
        from fastinfer.cuda.simulator import Simulator

        return Simulator(number)
    from fastinfer.cuda.driver import Gpu

    return Gpu(number)


def require_device(number: int, count: int) -> None:
    if number >= count:
        raise DeviceError(f"device='cuda:{number}' is not available: this process sees {count} GPUs")
