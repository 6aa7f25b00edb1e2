"""The errors that fastinfer raises on purpose."""


class FastInferError(Exception):
    """The base of all of fastinfer's errors."""


class ModelFileError(FastInferError):
    """The file is not a whole, well-formed Keras model."""


class UnsupportedError(FastInferError):
    """The model may be valid in Keras, but fastinfer cannot give Keras's numbers for it."""


class InputError(FastInferError, ValueError):
    """An argument does not fit the model."""


class DeviceError(FastInferError):
    """The device or instruction set that was asked for is not available."""
