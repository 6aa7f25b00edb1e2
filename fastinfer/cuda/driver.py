"""A real GPU, through NVIDIA's driver bindings.

It shares the process with other libraries, so it keeps to these rules:

- It uses the GPU's primary context, as they do, and leaves the thread's current context as it found it.
- Its streams are blocking ones, so they run after the work that others have put on the default stream.
- It builds graphs node by node. Another thread's wait for the whole GPU would spoil a stream capture.
- It never waits for the whole GPU, and works in the relaxed capture mode, so it spoils no capture of theirs.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from fastinfer.cuda.device import INSTALL, KernelCall, OutOfMemoryError, require_device
from fastinfer.cuda.images import image_of
from fastinfer.cuda.source import KernelSource
from fastinfer.errors import DeviceError
from fastinfer.runtime.compiled import Array

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise DeviceError(f"device='cuda' needs NVIDIA's packages: {INSTALL} ({error})") from None

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_FORKED = "CUDA does not work in a process that was forked after its first use: start processes with 'spawn'"
_first_process = os.getpid()


def _checked(outcome: tuple[Any, ...]) -> Any:
    """The last value that a function of the bindings returned. The first is its status."""
    if not outcome[0]:
        return outcome[-1]
    if outcome[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("the GPU is out of memory")
    raise DeviceError(f"the GPU failed: {_explained(outcome[0])}")


def _explained(status: Any) -> str:
    failure, text = cu.cuGetErrorString(status)
    return str(status.name) if failure else f"{text.decode()} ({status.name})"


class _Current:
    """Makes a context the thread's own for a while."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        if os.getpid() != _first_process:
            raise DeviceError(_FORKED)
        _checked(cu.cuCtxPushCurrent(self._context))
        self._failed, self._mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)

    def __exit__(self, *exception: object) -> None:
        if not self._failed:
            cu.cuThreadExchangeStreamCaptureMode(self._mode)
        cu.cuCtxPopCurrent()


class _Owned:
    """One of the driver's objects. It is released with this one, in whichever thread that happens."""

    def __init__(self, context: Any, handle: Any, release: Callable[[Any], object]) -> None:
        self._context, self.handle, self._release = context, handle, release

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            with suppress(DeviceError), _Current(self._context):
                self._release(self.handle)


class _Memory(_Owned):
    def __init__(self, context: Any, handle: Any, release: Callable[[Any], object], nbytes: int) -> None:
        super().__init__(context, handle, release)
        self.address, self.nbytes = int(handle), nbytes


class _Function(_Owned):
    """A module with its one kernel."""

    def __init__(self, context: Any, name: str, image: bytes) -> None:
        super().__init__(context, None, lambda _: None)  # in case the next line fails
        self.handle, self._release = _checked(cu.cuModuleLoadData(image)), cu.cuModuleUnload
        self.kernel = _checked(cu.cuModuleGetFunction(self.handle, name.encode()))


class _Arguments:
    """A kernel's arguments as the driver takes them: an array of pointers, one to each. It copies them."""

    def __init__(self, values: list[int]) -> None:
        count = len(values)
        self._words = (ctypes.c_int64 * (2 * count))()
        self.address = ctypes.addressof(self._words)
        self._words[:] = [*range(self.address + 8 * count, self.address + 16 * count, 8), *values]


class _Stream(_Owned):
    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            _checked(cu.cuMemcpyAsync(target, source, nbytes, self.handle))

    def launch(self, call: KernelCall) -> None:
        arguments, shape = _Arguments(call.arguments), (call.blocks, 1, 1, call.threads, 1, 1)
        _checked(cu.cuLaunchKernel(call.function.kernel, *shape, 0, self.handle, arguments.address, 0))

    def replay(self, graph: _Owned) -> None:
        _checked(cu.cuGraphLaunch(graph.handle, self.handle))

    def wait(self) -> None:
        _checked(cu.cuStreamSynchronize(self.handle))


class Gpu:
    """Implements `device.Device`."""

    def __init__(self, number: int) -> None:
        require_device(number, _device_count())
        self.number, device = number, _checked(cu.cuDeviceGet(number))
        self.name = _checked(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        self.multiprocessors, major, minor = (
            _checked(
                cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{x}"), device)
            )
            for x in ("MULTIPROCESSOR_COUNT", "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR")
        )
        self._capability = (major, minor)
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(device))  # for as long as the process lives

    def current(self) -> _Current:
        return _Current(self._context)

    def load(self, source: KernelSource) -> _Function:
        return _Function(self._context, *image_of(source, self._capability))

    def allocate(self, nbytes: int) -> _Memory:
        try:
            return _Memory(self._context, _checked(cu.cuMemAlloc(max(nbytes, 1))), cu.cuMemFree, nbytes)
        except OutOfMemoryError:
            raise OutOfMemoryError(
                f"cuda:{self.number} is out of memory: {nbytes / 2**20:,.1f} MiB are needed, "
                f"and {self.free_bytes() / 2**20:,.1f} MiB are free"
            ) from None

    def pinned(self, nbytes: int) -> Array:
        try:
            address = _checked(cu.cuMemHostAlloc(nbytes, 0))
        except OutOfMemoryError:
            raise OutOfMemoryError(
                f"the host is out of memory to pin: {nbytes / 2**20:,.1f} MiB are needed"
            ) from None
        memory: Any = _Memory(self._context, address, cu.cuMemFreeHost, nbytes)
        memory.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }
        return np.asarray(memory)

    def free_bytes(self) -> int:
        _checked(outcome := cu.cuMemGetInfo())
        return int(outcome[1])

    def stream(self) -> _Stream:
        return _Stream(self._context, _checked(cu.cuStreamCreate(0)), cu.cuStreamDestroy)

    def graph(self, calls: Iterable[KernelCall]) -> _Owned:
        return self._chain(calls)

    def timed_graph(self, calls: Iterable[KernelCall]) -> tuple[_Owned, Callable[[], list[float]]]:
        """Events between the nodes see none of the time that the host takes to launch."""

        def event() -> _Owned:
            return _Owned(self._context, _checked(cu.cuEventCreate(0)), cu.cuEventDestroy)

        nodes = [event(), *(node for call in calls for node in (call, event()))]
        events = [node for node in nodes if isinstance(node, _Owned)]

        def seconds() -> list[float]:
            return [_checked(cu.cuEventElapsedTime(a.handle, b.handle)) / 1000 for a, b in pairwise(events)]

        return self._chain(nodes), seconds

    def _chain(self, nodes: Iterable[KernelCall | _Owned]) -> _Owned:
        """An executable graph of kernels and events. They must outlive it."""
        graph, last = _checked(cu.cuGraphCreate(0)), list[Any]()
        try:
            for node in nodes:
                if isinstance(node, _Owned):
                    last = [_checked(cu.cuGraphAddEventRecordNode(graph, last, len(last), node.handle))]
                    continue
                arguments, settings = _Arguments(node.arguments), cu.CUDA_KERNEL_NODE_PARAMS()
                settings.func, settings.kernelParams = node.function.kernel, arguments.address
                settings.gridDimX, settings.gridDimY, settings.gridDimZ = node.blocks, 1, 1
                settings.blockDimX, settings.blockDimY, settings.blockDimZ = node.threads, 1, 1
                last = [_checked(cu.cuGraphAddKernelNode(graph, last, len(last), settings))]
            return _Owned(self._context, _checked(cu.cuGraphInstantiate(graph, 0)), cu.cuGraphExecDestroy)
        finally:
            cu.cuGraphDestroy(graph)

    def owner_of(self, address: int) -> int | None:
        kind, is_managed, number = _checked(cu.cuPointerGetAttributes(3, _WHEREABOUTS, address))
        if not kind:  # the driver has never seen it
            return None
        return int(number) if kind == cu.CUmemorytype.CU_MEMORYTYPE_DEVICE and not is_managed else self.number

    def wait_for(self, stream: int) -> None:
        _checked(cu.cuStreamSynchronize(stream))


_WHEREABOUTS = [
    getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{x}")
    for x in ("MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL")
]


def _device_count() -> int:
    if os.getpid() != _first_process:
        raise DeviceError(_FORKED)
    try:
        (status,) = cu.cuInit(0)
        problem = _explained(status) if status else None
    except RuntimeError as error:  # there is no driver
        problem = " ".join(str(error).split())
    if problem:
        raise DeviceError(
            f"no GPU can be used. It takes an NVIDIA card with its driver, and: {INSTALL} ({problem})"
        )
    return int(_checked(cu.cuDeviceGetCount()))
