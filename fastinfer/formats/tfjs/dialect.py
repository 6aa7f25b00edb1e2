"""The config that TensorFlow.js itself saves, as one that means the same to Keras."""

from __future__ import annotations

from typing import Any

from fastinfer.errors import UnsupportedError
from fastinfer.formats.keras.releases import dicts_in

KERAS_VERSION = "2.2.4-tf"  # whose layers TensorFlow.js follows

_RECURRENT = ("GRU", "LSTM", "RNN", "SimpleRNN", "ConvLSTM2D")
# With any other, a mask goes further in TensorFlow.js than in Keras, or counts for less.
_MASKING_AS_KERAS = (
    *("Functional", "Model", "Sequential", "InputLayer", "Embedding", "Masking", "GRU", "LSTM", "SimpleRNN"),
    *("Activation", "BatchNormalization", "Bidirectional", "Concatenate", "Dense", "Dropout", "Flatten"),
    *("LeakyReLU", "SpatialDropout1D", "TimeDistributed"),
)


def as_keras_config(config: Any, label: str) -> Any:
    config = _without_nulls(config)
    layers: list[tuple[str, dict[str, Any]]] = []
    for entry in dicts_in(config):
        match entry:
            case {"class_name": str(kind), "config": {"name": _} as settings}:
                layers.append((kind, settings))
    for kind, settings in layers:
        match kind, settings:
            case "DepthwiseConv2D", _:
                settings.pop("dilation_rate", None)  # it saves the setting, and does not use it
            case "RNN", {"cell": {"config": dict(of_cell)}}:  # it repeats the settings of its cell
                for key in of_cell.keys() - {"name", "trainable", "dtype"}:
                    settings.pop(key, None)
            case ("UpSampling2D", {"interpolation": "bilinear"}) | ("Resizing", _):
                raise _unlike_keras(label, settings, "resizes")
    _settle_masks(layers, label)
    return config


def _without_nulls(value: Any) -> Any:
    """TensorFlow.js writes null for a setting that is at its default."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _settle_masks(layers: list[tuple[str, dict[str, Any]]], label: str) -> None:
    if not any(kind in _RECURRENT for kind, _ in layers):  # only those obey a mask
        for _, settings in layers:
            settings.pop("mask_zero", None)
    if any(kind == "Masking" or settings.get("mask_zero") for kind, settings in layers):
        for kind, settings in layers:
            gives_steps = any(x.get("return_sequences") for x in dicts_in(settings.get("layer")))
            if kind not in _MASKING_AS_KERAS or (kind == "Bidirectional" and gives_steps):
                raise _unlike_keras(label, settings, "handles a mask")


def _unlike_keras(label: str, settings: dict[str, Any], action: str) -> UnsupportedError:
    return UnsupportedError(
        f"TensorFlow.js saved {label}, and its layer {settings['name']!r} {action} in another way than "
        "Keras's does. That is not implemented."
    )
