"""Run trained Keras models through fused native kernels, without TensorFlow."""

from fastinfer._version import __version__
from fastinfer.errors import DeviceError, FastInferError, InputError, ModelFileError, UnsupportedError
from fastinfer.loading import from_keras, load
from fastinfer.model import Model

__all__ = [
    "DeviceError",
    "FastInferError",
    "InputError",
    "Model",
    "ModelFileError",
    "UnsupportedError",
    "__version__",
    "from_keras",
    "load",
]
