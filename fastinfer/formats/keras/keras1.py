"""Keras 1's class names and config keys, translated to Keras 2's. Weight layouts are left as they are."""

from typing import Any

from fastinfer.formats.json_values import expect

_CLASSES = {
    "Convolution1D": "Conv1D",
    "Convolution2D": "Conv2D",
    "Convolution3D": "Conv3D",
    "AtrousConvolution1D": "Conv1D",
    "AtrousConvolution2D": "Conv2D",
    "SeparableConvolution2D": "SeparableConv2D",
    "Deconvolution2D": "Conv2DTranspose",
    "TimeDistributedDense": "Dense",
}

_KEYS = {
    "atrous_rate": "dilation_rate",
    "bias": "use_bias",
    "border_mode": "padding",
    "dim_ordering": "data_format",
    "dropout_U": "recurrent_dropout",
    "dropout_W": "dropout",
    "filter_length": "kernel_size",
    "inner_activation": "recurrent_activation",
    "length": "size",
    "nb_filter": "filters",
    "output_dim": "units",
    "p": "rate",
    "pool_length": "pool_size",
    "sigma": "stddev",
    "stride": "strides",
    "subsample": "strides",
    "subsample_length": "strides",
    # These matter only in training, but a key with an unknown name would get the layer refused.
    "init": "kernel_initializer",
    "inner_init": "recurrent_initializer",
    "forget_bias_init": "bias_initializer",
    "W_constraint": "kernel_constraint",
    "W_regularizer": "kernel_regularizer",
    "U_regularizer": "recurrent_regularizer",
    "b_constraint": "bias_constraint",
    "b_regularizer": "bias_regularizer",
}

_KEYS_OF_CLASS = {
    "Embedding": {
        "output_dim": "output_dim",
        "init": "embeddings_initializer",
        "W_constraint": "embeddings_constraint",
        "W_regularizer": "embeddings_regularizer",
    },
    "PReLU": {"init": "alpha_initializer"},
}

_WINDOW_KEYS = ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
_DATA_FORMATS = {"th": "channels_first", "tf": "channels_last"}
_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}


def translate_layer(class_name: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    keys = _KEYS | _KEYS_OF_CLASS.get(class_name, {})
    config = {keys.get(key, key): value for key, value in config.items()}

    if class_name == "Embedding":
        config.pop("dropout", None)
    else:  # elsewhere these only repeat the input's shape
        config.pop("input_dim", None)
        config.pop("input_length", None)
    if window := [config.pop(key) for key in _WINDOW_KEYS if key in config]:
        config["kernel_size"] = window
    if "data_format" in config:
        ordering = expect(config["data_format"], str, "dim_ordering")
        config["data_format"] = _DATA_FORMATS.get(ordering, ordering)
    if class_name.endswith("1D"):
        for key in ("kernel_size", "strides", "pool_size", "dilation_rate"):
            if isinstance(config.get(key), int):
                config[key] = [config[key]]
    if class_name.startswith("ZeroPadding") and "padding" in config:
        config["padding"] = _padding(class_name, config["padding"])
    return _CLASSES.get(class_name, class_name), config


def _padding(class_name: str, padding: Any) -> Any:
    match class_name, padding:
        case "ZeroPadding1D", dict():
            return [padding.get("left_pad", 0), padding.get("right_pad", 0)]
        case "ZeroPadding2D", dict():
            sides = [padding.get(f"{side}_pad", 0) for side in ("top", "bottom", "left", "right")]
            return [sides[:2], sides[2:]]
        case "ZeroPadding2D", [top, bottom, left, right]:
            return [[top, bottom], [left, right]]
        case "ZeroPadding2D" | "ZeroPadding3D", [*amounts]:
            return [[amount, amount] for amount in amounts]
    return padding


def translate_merge(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The layer that took over a mode of `Merge`, a class that lived on until Keras 2.1."""
    match config.get("mode"):
        case str(mode) if mode in _MERGES:
            return _MERGES[mode], {}
        case str("concat"):
            return "Concatenate", {"axis": config.get("concat_axis", -1)}
        case str("dot"):
            return "Dot", {"axes": config.get("dot_axes", -1), "normalize": False}
    # A function has no successor, and "cos" gives another shape than a normalised Dot does.
    return "Merge", config
