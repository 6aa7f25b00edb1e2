"""Takes in the arrays that other libraries hold on the GPU."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from fastinfer.cuda import dlpack
from fastinfer.cuda.arrays import DeviceArray
from fastinfer.cuda.device import Device, KernelCall, is_simulated
from fastinfer.cuda.loaded import LoadedStage, load_kernels
from fastinfer.cuda.plain import plain_stage
from fastinfer.cuda.plan import kernels_for
from fastinfer.cuda.tuning import Tuning
from fastinfer.errors import DeviceError, InputError
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.formula import Formula, Term
from fastinfer.graph.tensor import DTYPES
from fastinfer.schedule.places import Buffer, Layout, Place, merge_axes
from fastinfer.schedule.program import Kernel, Launch

_READABLE = {name: np.dtype(name) for name in (*DTYPES, "uint64", "float16")}
_ON_A_GPU = (dlpack.CUDA, dlpack.CUDA_MANAGED)
_DECLINED = (BufferError, RuntimeError, TypeError, ValueError)


def adopted(device: Device, name: str, item: Any) -> DeviceArray | None:
    """`item` if it lies on a GPU, ready for any stream of ours to read. The device must be current."""
    item = item.detach() if hasattr(type(item), "detach") else item
    if isinstance(item, DeviceArray):
        array, owner = item, item.device.number
    elif found := _by_dlpack(device, name, item) or _by_interface(device, name, item):
        array, owner = found
    else:
        return None
    if owner != device.number:
        raise DeviceError(
            f"input {name!r} lies on cuda:{owner}, but the model on cuda:{device.number}. Move one of them"
        )
    if not array.shape:
        raise InputError(f"input {name!r}: expected a batch, but got a single number on the GPU")
    return array


def _by_dlpack(device: Device, name: str, item: Any) -> tuple[DeviceArray, int] | None:
    """It comes first, since only here does PyTorch tell of the stream that it works on."""
    try:
        if not hasattr(type(item), "__dlpack_device__") or item.__dlpack_device__()[0] not in _ON_A_GPU:
            return None
        # The producer makes the default stream wait for its work, and ours wait for that one.
        capsule = item.__dlpack__(stream=dlpack.LEGACY_STREAM)
    except _DECLINED:  # as by TensorFlow, which knows no streams, and for a sparse tensor
        return None
    tensor = dlpack.tensor_in(capsule)
    shape, dtype = tuple(tensor.shape[: tensor.ndim]), _readable(name, tensor.dtype_name)
    steps = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    owner = tensor.device_id if tensor.device_type == dlpack.CUDA else device.number
    return DeviceArray(device, tensor.data + tensor.byte_offset, shape, dtype, capsule, steps), owner


def _by_interface(device: Device, name: str, item: Any) -> tuple[DeviceArray, int] | None:
    if hasattr(type(item), "__cuda_ndarray__") and is_simulated():
        interface = (item := item.copy_to_host()).__array_interface__
    else:
        try:
            interface = item.__cuda_array_interface__
        except (AttributeError, BufferError):  # the latter for one of JAX's that spans several GPUs
            return None
    (address, _), shape, strides = interface["data"], tuple(interface["shape"]), interface.get("strides")
    dtype = _readable(name, str(np.dtype(interface["typestr"])))
    if interface.get("mask") is not None or any(x % dtype.itemsize for x in (address, *(strides or ()))):
        raise InputError(f"input {name!r}: an array on the GPU must be aligned, and have no mask")
    if (owner := device.number if 0 in shape else device.owner_of(address)) is None:
        raise InputError(f"input {name!r}: its __cuda_array_interface__ names memory that no GPU holds")
    if owner == device.number and (interface.get("stream") or 0) > dlpack.LEGACY_STREAM:
        device.wait_for(interface["stream"])
    steps = None if strides is None else tuple(x // dtype.itemsize for x in strides)
    return DeviceArray(device, address, shape, dtype, item, steps), owner


def _readable(name: str, dtype: str) -> np.dtype[Any]:
    if dtype not in _READABLE:
        raise InputError(f"input {name!r}: expected an array of real numbers, but got {dtype} on the GPU")
    return _READABLE[dtype]


def conversion(array: DeviceArray, target: int, dtype: str, tuning: Tuning) -> KernelCall:
    """The launch that writes `array` densely, and as `dtype`, to the address `target`."""
    merged, (merged_steps,) = merge_axes(array.shape, [array.layout.strides])
    shape, steps = ([dims.fixed(x) for x in each] for each in (merged, merged_steps))
    lowest = sum(min((size - 1) * step, 0) for size, step in zip(shape, steps, strict=True))
    sizes = {f"size {i}": x for i, x in enumerate(shape)} | {f"step {i}": x for i, x in enumerate(steps)}
    addresses = {("inputs", 0): array.address + lowest * array.dtype.itemsize, ("outputs", 0): target}
    converter = _converter(array.device, len(shape), array.dtype.name, dtype, tuning)
    return converter.call(addresses, sizes | {"offset": -lowest})


@lru_cache(maxsize=64)
def _converter(device: Device, rank: int, given: str, wanted: str, tuning: Tuning) -> LoadedStage:
    shape, steps = (tuple(dims.symbol(f"{what} {i}") for i in range(rank)) for what in ("size", "step"))
    source = Place(Buffer("inputs", 0, 0), dims.symbol("offset"), Layout(given, shape, steps))
    result = Place.whole("outputs", 0, wanted, shape)
    read = {"float16": "float32", "uint64": "float64" if "float" in wanted else "int64"}.get(given, given)
    op = p.Fused(None, 0, Formula((Term("operand", read), Term("cast", wanted, (0,)))))
    launch = Launch(Kernel(op, (source.layout,), result.layout), (source, result), ())
    stage = plain_stage(launch, tuning, "convert")
    return load_kernels(device, kernels_for([stage]), tuning)[stage]
