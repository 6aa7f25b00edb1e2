"""Run trained Keras models through fused native kernels, without TensorFlow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastinfer.errors import DeviceError, FastInferError, InputError, ModelFileError, UnsupportedError

__version__ = "0.1.0"
__all__ = [
    "AccuracyReport",
    "DeviceError",
    "FastInferError",
    "InputError",
    "Model",
    "ModelFileError",
    "Stream",
    "UnsupportedError",
    "__version__",
    "accuracy_report",
    "from_keras",
    "load",
    "ops",
]

# Each is imported on first use, so that a program pays only for the parts that it calls.
_MODULE_OF = {
    "AccuracyReport": "accuracy",
    "Model": "model",
    "Stream": "stream",
    "accuracy_report": "accuracy",
    "from_keras": "load",
    "load": "load",
}

if TYPE_CHECKING:
    from fastinfer import ops
    from fastinfer.api.accuracy import AccuracyReport, accuracy_report
    from fastinfer.api.load import from_keras, load
    from fastinfer.api.model import Model
    from fastinfer.api.stream import Stream
else:

    def __getattr__(name: str) -> Any:
        if name in ("ops", "formats", "pickling"):
            return import_module(f"fastinfer.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'fastinfer' has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(f"fastinfer.api.{_MODULE_OF[name]}"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
