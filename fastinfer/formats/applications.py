"""Tells the layer classes that `keras.applications` defines from users' classes of the same names."""

import re
from typing import Any

from fastinfer.formats.structure import flatten

_MODULE = re.compile(r"(keras|tf_keras|keras_core)(\.src)?\.applications\.")
# HDF5 records no modules. What gives each class away there is the name of the layer that feeds it.
_CONVNEXT_BLOCK = re.compile(r"_stage_\d+_block_\d+_")
_FED_BY = {
    "LayerScale": _CONVNEXT_BLOCK,
    "StochasticDepth": _CONVNEXT_BLOCK,
    "CustomScaleLayer": re.compile(r"block(35|17|8)_\d+_conv"),
}


def application_class(entry: dict[str, Any]) -> tuple[str, bool] | None:
    """The class's name and whether it is a user's, or None if no application has a class of that name."""
    name = entry["class_name"].removeprefix("Custom>")  # Keras 2 registers one of them as a user would
    if name not in _FED_BY:
        return None
    if entry.get("module") is not None:
        return name, not _MODULE.match(str(entry["module"]))
    feeders = [item for item in flatten(entry.get("inbound_nodes")) if isinstance(item, str)]
    return name, not any(map(_FED_BY[name].search, feeders))
