"""DLPack's capsules, as `dlpack.h` lays them out."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

CUDA, CUDA_MANAGED = 2, 13  # kinds of device
LEGACY_STREAM = 1  # CUDA's default stream, here and in `__cuda_array_interface__`

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # within what a capsule of that name points to

# Prototypes of our own, since those of `ctypes.pythonapi` are shared with all other modules.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """A `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),  # in elements, or null if it is dense
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype_name(self) -> str:
        name = "bool" if self.code == _BOOL else f"{_KINDS.get(self.code, 'another type of ')}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


def tensor_in(capsule: Any) -> Tensor:
    """It is valid as long as the capsule lives. That is left unconsumed, and so frees the tensor itself."""
    name = _name_of(capsule)
    return Tensor.from_address(_pointer_of(capsule, name) + _TENSOR_OFFSETS[name])


def capsule_for(owner: object, interface: dict[str, Any], device: int, max_version: Any) -> Any:
    """A capsule that keeps `owner` alive.

    NumPy makes it, for an array whose data it never touches. Its deleter is native code, and so is safe to
    call from any thread and at any time.
    """
    array: Any = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    is_versioned = max_version is not None and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    capsule = array.__dlpack__(max_version=max_version) if is_versioned else array.__dlpack__()
    tensor = tensor_in(capsule)
    tensor.device_type, tensor.device_id = CUDA, device
    return capsule
