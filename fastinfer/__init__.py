"""Run trained Keras models through fused native kernels, without TensorFlow."""

from fastinfer import ops, pickling  # noqa: F401  (importing the latter lets models be pickled)
from fastinfer._version import __version__
from fastinfer.accuracy import AccuracyReport, accuracy_report
from fastinfer.errors import DeviceError, FastInferError, InputError, ModelFileError, UnsupportedError
from fastinfer.loading import from_keras, load
from fastinfer.model import Model
from fastinfer.stream import Stream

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
