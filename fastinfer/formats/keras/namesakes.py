"""Tells Keras's layer classes from users' classes of the same names.

Since 2.13 a .keras file names each class's module. HDF5 and older JSON do not, and there a user's `Attention`
shows only by settings that are missing, or by a release of Keras that had no such class.
"""

import re
from typing import Any

from fastinfer.formats.writer import Writer
from fastinfer.util.nest import flatten

_KERAS_PACKAGES = ("keras.", "tf_keras.", "keras_core.", "tensorflow.keras.", "tensorflow.python.keras.")

# Some of what every release since 2.0 saves for a class. "a|b" stands for a key that was renamed.
_ALWAYS_SAVED = {
    "Attention AdditiveAttention": "use_scale",
    "MultiHeadAttention": "num_heads key_dim value_dim use_bias attention_axes",
    "GroupedQueryAttention GroupQueryAttention": "head_dim num_query_heads num_key_value_heads use_bias",
    "BatchNormalization LayerNormalization": "axis epsilon center scale",
    "GroupNormalization": "groups axis epsilon center scale",
    "RMSNormalization": "axis epsilon",
    "Normalization UnitNormalization Softmax Concatenate": "axis",
    "SpectralNormalization": "power_iterations",
    "Rescaling": "scale offset",
    "Resizing": "height width interpolation",
    "ReLU": "max_value",
    "LeakyReLU": "alpha|negative_slope",
    "ELU": "alpha",
    "PReLU": "shared_axes",
    "ThresholdedReLU": "theta",
    "Masking": "mask_value",
    "Dot": "axes normalize",
    "Dense": "units activation use_bias",
    "Embedding": "input_dim output_dim mask_zero",
    "Conv1D Conv2D Conv3D Conv2DTranspose SeparableConv2D DepthwiseConv2D": "strides padding use_bias",
    "MaxPooling1D MaxPooling2D AveragePooling1D AveragePooling2D": "pool_size strides padding",
    "SimpleRNN LSTM GRU": "units activation use_bias return_sequences",
    "SimpleRNNCell LSTMCell GRUCell": "units activation use_bias",
    "RandomFlip": "mode",
    "RandomRotation RandomContrast RandomBrightness": "factor",
    "RandomTranslation RandomZoom": "height_factor width_factor fill_mode",
}
_SAVED_KEYS = {name: keys.split() for names, keys in _ALWAYS_SAVED.items() for name in names.split()}

# The first release with each class. Those of 2.2 came with tf.keras: multi-backend Keras never had them.
_NEW_IN = {
    (2, 2): """Attention AdditiveAttention LayerNormalization Normalization Rescaling Resizing CenterCrop
        RandomCrop RandomFlip RandomRotation RandomZoom RandomContrast RandomTranslation""",
    (2, 4): "MultiHeadAttention EinsumDense",
    (2, 9): "UnitNormalization RandomBrightness",
    (2, 11): "GroupNormalization",
    (2, 12): "Identity SpectralNormalization",
    (3, 0): "GroupedQueryAttention GroupQueryAttention",
    (3, 1): "MelSpectrogram",
    (3, 6): "AutoContrast Pipeline Solarization",
    (3, 7): "MaxNumBoundingBoxes STFTSpectrogram",
    (3, 8): """Equalization MixUp RandAugment RandomColorDegeneration RandomColorJitter RandomGrayscale
        RandomHue RandomPosterization RandomSaturation RandomSharpness RandomShear""",
    (3, 9): "AugMix CutMix RMSNormalization RandomErasing RandomGaussianBlur RandomInvert RandomPerspective",
    (3, 10): "RandomElasticTransform",
    (3, 12): "ReversibleEmbedding",
    (3, 13): " ".join(f"Adaptive{kind}Pooling{rank}D" for kind in ("Max", "Average") for rank in "123"),
    (3, 16): "Mosaic TernaryDense",
}
_FIRST_RELEASES = {name: release for release, names in _NEW_IN.items() for name in names.split()}

# `keras.applications` has classes of its own. What gives each away in HDF5 is the layer that feeds it.
_APPLICATIONS = re.compile(r"(keras|tf_keras|keras_core)(\.src)?\.applications\.")
_CONVNEXT_BLOCK = re.compile(r"_stage_\d+_block_\d+_")
_FED_BY = {
    "LayerScale": _CONVNEXT_BLOCK,
    "StochasticDepth": _CONVNEXT_BLOCK,
    "CustomScaleLayer": re.compile(r"block(35|17|8)_\d+_conv"),
}


def is_keras_module(module: object) -> bool:
    return f"{module}.".startswith(_KERAS_PACKAGES)


def identify_class(entry: dict[str, Any], config: dict[str, Any], writer: Writer) -> tuple[str, bool]:
    """The name of a serialised layer's class, and whether that is the user's."""
    name, module, registered = entry["class_name"], entry.get("module"), entry.get("registered_name")
    if (bare := name.removeprefix("Custom>")) in _FED_BY:  # Keras 2 registers one of them as a user would
        return bare, not _is_of_application(bare, entry)
    if name == "PruneLowMagnitude" and str(module).startswith("tensorflow_model_optimization."):
        return name, False
    if ">" in name or registered not in (None, name):
        return name, True
    if module is not None:
        return name, not is_keras_module(module)
    is_unlike_keras = _lacks_settings(name, config, writer) or _is_early(name, writer)
    return name, registered is not None or (is_unlike_keras and not writer.takes_usual_reading)


def _is_of_application(name: str, entry: dict[str, Any]) -> bool:
    if entry.get("module") is not None:
        return bool(_APPLICATIONS.match(str(entry["module"])))
    feeders = [item for item in flatten(entry.get("inbound_nodes")) if isinstance(item, str)]
    return any(map(_FED_BY[name].search, feeders))


def _lacks_settings(name: str, config: dict[str, Any], writer: Writer) -> bool:
    # No release since 2.3 saves a name without a dtype. In a config written by hand, Keras's defaults hold.
    is_by_hand = "name" in config and "dtype" not in config and not writer.standalone
    if writer.generation == 1 or is_by_hand:
        return False
    return any(config.keys().isdisjoint(key.split("|")) for key in _SAVED_KEYS.get(name, ()))


def _is_early(name: str, writer: Writer) -> bool:
    return name in _FIRST_RELEASES and (writer.standalone or writer.version < _FIRST_RELEASES[name])
