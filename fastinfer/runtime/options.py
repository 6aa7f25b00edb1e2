"""The options of `load` that decide how a model runs."""

from __future__ import annotations

import operator
import re
from dataclasses import field
from typing import Any

from fastinfer.errors import DeviceError, InputError, UnsupportedError
from fastinfer.util.record import Record

PRECISIONS = ("float32", "float64", "bfloat16", "int8")


class Options(Record):
    """The options as the caller gave them, so that a None is settled anew wherever a pickle is opened."""

    device: str = "cpu"
    backend: str = "auto"
    threads: int | None = None
    precision: str = "float32"
    seed: int | None = None
    calibration: Any = None  # once the model is built, an array for each input
    custom_objects: dict[str, Any] = field(default_factory=dict)  # those that the model uses

    @property
    def gpu_number(self) -> int:
        return int(self.device.partition(":")[2] or 0)

    @staticmethod
    def checked(
        device: Any, backend: Any, threads: Any, precision: Any, seed: Any, calibration: Any
    ) -> Options:
        if not re.fullmatch(r"cpu|cuda(:\d+)?", device := str(device)):
            raise DeviceError(f"device={device!r} is not available: choose 'cpu', 'cuda' or 'cuda:1'")
        if device != "cpu" and threads is not None:
            raise DeviceError("threads is an option of the CPU, and has no meaning with device='cuda'")
        if precision not in PRECISIONS:
            raise UnsupportedError(f"precision={precision!r} is not available: choose one of {PRECISIONS}")
        if precision in ("bfloat16", "int8") and device != "cpu":
            raise DeviceError(f"precision={precision!r} is available only on the CPU")
        if precision == "bfloat16" and backend == "numba":
            raise UnsupportedError("backend='numba' has no bfloat16 kernels")
        if calibration is not None and precision != "int8":
            raise InputError("calibration has a meaning only with precision='int8'")
        if backend not in ("auto", "numba"):
            raise InputError(f"backend must be 'auto' or 'numba', not {backend!r}")
        if seed is not None and not hasattr(seed, "__index__"):
            raise InputError(f"seed must be an integer or None, not {seed!r}")
        seed = None if seed is None else operator.index(seed) % 2**64
        return Options(device, backend, positive_or_none("threads", threads), precision, seed, calibration)


def positive_or_none(name: str, value: Any) -> int | None:
    if value is not None and not (hasattr(value, "__index__") and operator.index(value) > 0):
        raise InputError(f"{name} must be a positive integer or None, not {value!r}")
    return None if value is None else operator.index(value)
