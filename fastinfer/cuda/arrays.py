"""Arrays on the GPU, and the memory of those that are results."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from fastinfer.cuda import dlpack
from fastinfer.cuda.device import ALIGNMENT, Device, Memory, OutOfMemoryError, Stream
from fastinfer.graph import dims
from fastinfer.runtime.compiled import Array
from fastinfer.schedule.places import Layout

Shape = tuple[int, ...]

_SPARE_BLOCKS, _SPARE_BYTES = 4, 64 << 20  # how many are kept for later results, and up to which size


class DeviceArray:
    """An array on a GPU. Other libraries take it by DLPack or `__cuda_array_interface__`, with no copy."""

    __slots__ = ("_owner", "address", "device", "dtype", "shape", "steps")

    def __init__(
        self,
        device: Device,
        address: int,
        shape: Shape,
        dtype: np.dtype[Any],
        owner: Any,
        steps: Shape | None = None,
    ) -> None:
        """`owner` keeps the memory alive. `steps` are the strides in elements, or None if it is dense."""
        self.device, self.address, self.shape, self.dtype = device, address, shape, dtype
        self._owner, self.steps = owner, None if steps is None or _is_dense(shape, steps) else steps

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def layout(self) -> Layout:
        name = self.dtype.name
        return (
            Layout.dense(name, self.shape) if self.steps is None else Layout.of(name, self.shape, self.steps)
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<fastinfer array of {self.dtype}{self.shape} on cuda:{self.device.number}>"

    def __getitem__(self, rows: slice | int | None) -> DeviceArray:
        """A view of one row or a run of rows. With None, of the array as one row."""
        if rows is None:
            return self.reshape((1, *self.shape))
        chosen = range(len(self))[rows]
        if isinstance(chosen, int):
            return self[chosen : chosen + 1].reshape(self.shape[1:])
        if chosen.step != 1:
            raise IndexError("an array on the GPU can be cut only into runs of rows")
        step = self.steps[0] if self.steps else math.prod(self.shape[1:])
        address = self.address + chosen.start * step * self.dtype.itemsize
        shape = (len(chosen), *self.shape[1:])
        return DeviceArray(self.device, address, shape, self.dtype, self._owner, self.steps)

    def reshape(self, *shape: Any) -> DeviceArray:
        sizes = np.broadcast_to(0, self.shape).reshape(*shape).shape  # NumPy checks them, and works out a -1
        if (layout := self.layout.reshaped(sizes)) is None:
            raise ValueError(f"{self} cannot take the shape {sizes} without a copy")
        steps = tuple(map(dims.fixed, layout.strides))
        return DeviceArray(self.device, self.address, sizes, self.dtype, self._owner, steps)

    def copy_to_host(self) -> Array:
        assert self.steps is None  # only inputs have other layouts
        result = np.empty(self.shape, self.dtype)
        with self.device.current():
            stream = shared_stream(self.device)
            stream.copy(result.ctypes.data, self.address, self.nbytes)
            stream.wait()
        return result

    numpy = copy_to_host

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot become NumPy's without a copy")
        return np.asarray(self.copy_to_host(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """An address means nothing elsewhere, so a pickle or a copy is NumPy's array."""
        return np.asarray, (self.copy_to_host(),)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._owner.is_reusable = False  # we cannot know on which stream it will be read
        return self._interface(self.address if self.size else 0) | {"strides": None, "stream": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device.number

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """The array is complete, so no stream has to wait for it."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("this array can only be shared where it lies. For a copy, use copy_to_host()")
        if stream not in (None, dlpack.LEGACY_STREAM):
            self._owner.is_reusable = False
        return dlpack.capsule_for(self, self._interface(self.address), self.device.number, max_version)

    def _interface(self, address: int) -> dict[str, Any]:
        return {"data": (address, False), "shape": self.shape, "typestr": self.dtype.str, "version": 3}


def _is_dense(shape: Shape, steps: Shape) -> bool:
    dense = 1
    for size, step in zip(reversed(shape), reversed(steps), strict=True):
        if size != 1 and step != dense:
            return 0 in shape
        dense *= size
    return True


class _Block:
    """The memory of a call's results.

    An allocation takes longer than a small model, so later results use it again. Another library may still
    have reads of it queued. That is safe only on the default stream, which our streams wait for. Otherwise it
    goes back to the driver, which first waits for the whole GPU.
    """

    def __init__(self, memory: Memory, spare: deque[Memory]) -> None:
        self.memory, self._spare, self.is_reusable = memory, spare, memory.nbytes <= _SPARE_BYTES

    def __del__(self) -> None:
        if self.is_reusable:
            self._spare.append(self.memory)


@cache
def _spare_memory(device: Device) -> deque[Memory]:
    return deque(maxlen=_SPARE_BLOCKS)


@cache
def shared_stream(device: Device) -> Stream:
    """For copies that are waited for at once."""
    return device.stream()


def allocate(device: Device, nbytes: int) -> Memory:
    try:
        return device.allocate(nbytes)
    except OutOfMemoryError:
        _spare_memory(device).clear()
    return device.allocate(nbytes)


def aligned_starts(lengths: Sequence[int]) -> list[int]:
    """The offsets of blocks that follow one another, and last where they end."""
    return list(accumulate([length + -length % ALIGNMENT for length in lengths], initial=0))


def empty(device: Device, specs: Sequence[tuple[Shape, np.dtype[Any]]]) -> list[DeviceArray]:
    """Arrays of these shapes and dtypes, in one allocation."""
    starts = aligned_starts([math.prod(shape) * dtype.itemsize for shape, dtype in specs])
    spare = _spare_memory(device)
    block = _Block(_taken(spare, starts[-1]) or allocate(device, starts[-1]), spare)
    first = block.memory.address
    return [DeviceArray(device, first + at, *spec, block) for at, spec in zip(starts, specs, strict=False)]


def _taken(spare: deque[Memory], nbytes: int) -> Memory | None:
    """It takes no lock, since a finalizer can add to `spare` at any moment."""
    for memory in list(spare):
        if nbytes <= memory.nbytes <= 2 * nbytes:
            with suppress(ValueError):  # another thread was quicker
                spare.remove(memory)
                return memory
    return None


def uploaded(device: Device, x: Array) -> DeviceArray:
    with device.current():
        dense, stream = np.ascontiguousarray(x), shared_stream(device)
        (result,) = empty(device, [(x.shape, x.dtype)])
        stream.copy(result.address, dense.ctypes.data, dense.nbytes)
        stream.wait()
    return result


def concatenated(parts: Sequence[DeviceArray]) -> DeviceArray:
    device, rows = parts[0].device, sum(part.shape[0] if part.shape else 1 for part in parts)
    (whole,) = empty(device, [((rows, *parts[0].shape[1:]), parts[0].dtype)])
    stream, address = shared_stream(device), whole.address
    for part in parts:
        stream.copy(address, part.address, part.nbytes)
        address += part.nbytes
    stream.wait()
    return whole
