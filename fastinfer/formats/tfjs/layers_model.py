"""A TensorFlow.js layers model: a Keras config, and weights that are named after their layers."""

from __future__ import annotations

import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastinfer.errors import ModelFileError
from fastinfer.formats import limits
from fastinfer.formats.architecture import Layer, Network
from fastinfer.formats.files import File
from fastinfer.formats.stored import TALLYING_CLASSES, StoredArray, left_over_error
from fastinfer.formats.tensorflow.messages import damaged
from fastinfer.formats.tensorflow.weights_by_name import WeightsByName
from fastinfer.formats.tfjs.dialect import KERAS_VERSION, as_keras_config
from fastinfer.formats.tfjs.manifest import read_manifest

# The names of attention's projections, and the attributes that hold them.
_PROJECTIONS = {name: f"{name}_dense" for name in ("query", "key", "value")} | {
    "attention_output": "output_dense"
}
_SCOPE_NUMBER = re.compile(r"_\d+$")  # TensorFlow adds one to a name scope that is taken


@dataclass(frozen=True)
class LayersModel:
    config: Any
    version: Any
    backend: Any
    arrays: list[StoredArray]
    label: str

    def weights(self, network: Network) -> WeightsByName:
        """The weights of `network`, which was read from `config`."""
        named: dict[Layer, dict[str, StoredArray]] = {layer: {} for layer in network.walk()}
        owners = _Owners()
        for array in self.arrays:
            *scopes, name = array.name.removesuffix(":0").split("/")
            limits.enforce("MAX_NESTING", len(scopes), f"The nesting of a weight's name in {self.label}")
            found = owners.find(network, scopes, name)
            if found is None:
                raise left_over_error(array, self.label)
            layer, scopes = found
            path = "/".join([*(_PROJECTIONS.get(x, x) for x in scopes if "cell" not in x.lower()), name])
            earlier = named[layer].setdefault(path, array)
            if earlier is not array and not np.array_equal(earlier.read(), array.read()):
                raise ModelFileError(
                    f"Cannot load {self.label}: it has two weights {path!r} for {layer}, and their names "
                    "do not say whose each is. Give every layer a name of its own, in nested models too."
                )
        # A layer that two models share is in both their configs, but its weights have only one name.
        weighted = {(layer.name, layer.class_name): found for layer, found in named.items() if found}
        for layer in named:
            is_tally = layer.class_name in TALLYING_CLASSES
            named[layer] = (
                {} if is_tally else named[layer] or weighted.get((layer.name, layer.class_name), {})
            )
        return WeightsByName(named, self.label)


def read_layers_model(document: dict[str, Any], file: File, closer: ExitStack) -> LayersModel:
    """`document` is the parsed `file`."""
    topology = document.get("modelTopology")
    if not isinstance(topology, dict):
        raise damaged(file.label, "its modelTopology is not a JSON object")
    config = topology.get("model_config", topology)
    version, backend = topology.get("keras_version"), topology.get("backend")
    if isinstance(version, str) and version.startswith("tfjs"):
        config, version, backend = as_keras_config(config, file.label), KERAS_VERSION, "tensorflow"
    return LayersModel(config, version, backend, read_manifest(document, file, closer), file.label)


class _Owners:
    """Follows the scopes of a weight's name to its layer. Any but the layer's own may be left out."""

    def __init__(self) -> None:
        self._inside: dict[Layer, dict[str, Layer]] = {}

    def find(self, layer: Layer, scopes: list[str], name: str) -> tuple[Layer, list[str]] | None:
        """The layer that has the weight, and the scopes that are left within it."""
        if isinstance(layer, Network) and scopes[:1] == [layer.name] and len(scopes) > 1:
            scopes = scopes[1:]
        if found := self._named(layer, scopes):
            return self.find(*found, name)
        if isinstance(layer, Network):
            return None
        scope = scopes[0] if scopes else ""
        for role, inner in layer.inner.items():
            if role in ("forward_layer", "backward_layer") and scope.startswith(role.removesuffix("layer")):
                return self.find(inner[0], scopes[1:], name)
            if role == "cells" and scope in (numbered := [f"RNNCell_{i}" for i in range(len(inner))]):
                return self.find(inner[numbered.index(scope)], scopes[1:], name)
            if role in ("layer", "cell") and name != "vector_u":  # that one is SpectralNormalization's own
                return self.find(inner[0], scopes, name)
        return layer, scopes

    def _named(self, outer: Layer, scopes: list[str]) -> tuple[Layer, list[str]] | None:
        """The first layer inside `outer` that the scopes name. A name with slashes takes several."""
        inside = self._layers_inside(outer)
        for is_exact in (True, False):
            for start in range(len(scopes)):
                for end in range(len(scopes), start, -1):
                    name = "/".join(scopes[start:end])
                    if layer := inside.get(name if is_exact else _SCOPE_NUMBER.sub("", name)):
                        return layer, scopes[end:]
        return None

    def _layers_inside(self, outer: Layer) -> dict[str, Layer]:
        """By name. A layer directly inside hides its namesakes further in."""
        if outer not in self._inside:
            layers = [*outer.children(), *list(outer.walk())[1:]]
            self._inside[outer] = {layer.name: layer for layer in reversed(layers)}
        return self._inside[outer]
