"""A model's JSON config to a `Network` of `Layer`s."""

from dataclasses import replace
from typing import Any

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats import limits
from fastinfer.formats.architecture import FunctionName, Layer, Network
from fastinfer.formats.extent import Extent, measure
from fastinfer.formats.json_values import decode, expect, malformed
from fastinfer.formats.keras import keras1, settings
from fastinfer.formats.keras.functional import wire_functional
from fastinfer.formats.keras.namesakes import identify_class
from fastinfer.formats.keras.output_order import restore_output_order
from fastinfer.formats.keras.policies import layer_policy, read_policy, scopes_within
from fastinfer.formats.keras.sequential import wire_branches, wire_sequential
from fastinfer.formats.writer import Writer

_MODEL_CLASSES = ("Sequential", "Functional", "Model")
_BOOKKEEPING = ("name", "trainable", "batch_input_shape", "batch_shape", "input_shape", "input_dtype")
# For each wrapper, the config key that holds what it wraps, and the role of that in `Layer.inner`.
WRAPPED = {
    "TimeDistributed": {"layer": "layer"},
    "SpectralNormalization": {"layer": "layer"},
    "PruneLowMagnitude": {"layer": "layer"},
    "Bidirectional": {"layer": "forward_layer", "backward_layer": "backward_layer"},
    "RNN": {"cell": "cell"},
    "StackedRNNCells": {"cells": "cells"},
    "Pipeline": {"layers": "layers"},
}
# The beginnings of the names of the layers whose config, in Keras 3, lacks what all other layers save.
_OMIT_TRAINABLE = ("Discretization", "FeatureSpace", "HashedCrossing", "SpatialDropout", "TFD", *WRAPPED)


def read_network(document: Any, writer: Writer) -> Network:
    """Reads a whole serialised model, or the bare result of its `get_config()`."""
    entry = with_class_name(document)
    network = _Reader(writer).layer(entry)
    if not isinstance(network, Network):
        raise no_graph_error(network.class_name)
    return network


def read_layer(entry: Any, writer: Writer) -> Layer:
    return _Reader(writer).layer(entry)


def no_graph_error(class_name: str) -> UnsupportedError:
    bare = class_name.rpartition(">")[2]
    return UnsupportedError(
        f"{class_name!r} is a subclassed model: what it computes is Python code, and its config holds no "
        f"graph that stands for that code. Pass the class, as in custom_objects={{{bare!r}: TheClass}}, or "
        "give the live model to fastinfer.from_keras."
    )


def with_class_name(document: Any) -> Any:
    match document:
        case {"class_name": _}:
            return document
        case {"layers": _, "input_layers": _}:
            return {"class_name": "Functional", "config": document}
        case {"layers": _} | [_, *_]:
            return {"class_name": "Sequential", "config": document}
    raise ModelFileError("The JSON is not a Keras architecture, such as model.to_json() gives.")


class _Reader:
    """Reads the entries of one file. An entry is a dict with a `class_name` and a `config`."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._layer_count = 0
        self._shared: dict[tuple[int, str, str], Layer] = {}
        self._extents: dict[Layer, Extent] = {}
        self._scopes = [[""]]  # for each level down to the layer in hand, how its path may start

    def layer(self, entry: Any) -> Layer:
        self._count_layers(1)
        entry = expect(entry, dict, "a layer")
        class_name = expect(entry.get("class_name"), str, "a layer's class_name")
        config = entry.get("config", {})
        if class_name == "Sequential" and isinstance(config, list):  # up to Keras 2.2.2
            config = {"layers": config}
        config = expect(config, dict, f"the config of a {class_name}")
        name = expect(entry.get("name") or config.get("name") or class_name.lower(), str, "a layer's name")

        identity = entry.get("shared_object_id")
        key = (identity, class_name, name) if isinstance(identity, int) else None
        if key in self._shared:
            return self._shared[key]
        recorded = entry.get("path")  # see `live.py`
        paths = [recorded] if isinstance(recorded, str) else [scope + name for scope in self._scopes[-1]]
        self._scopes.append(scopes_within(class_name, paths))
        layer = self._new_layer(name, entry, config, paths)
        self._scopes.pop()
        measure(layer, self._extents)
        if key is not None:
            layer.is_shared = True
            self._shared[key] = layer
        return layer

    def _count_layers(self, count: int) -> None:
        self._layer_count += count
        limits.enforce("MAX_NODES", self._layer_count, "The number of layers")

    def _new_layer(self, name: str, entry: dict[str, Any], config: dict[str, Any], paths: list[str]) -> Layer:
        class_name, is_custom = identify_class(entry, config, self._writer)
        trainable = bool(config.get("trainable", True))
        if class_name in _MODEL_CLASSES and not is_custom and "layers" in config:
            network = Network(name, class_name, {}, trainable, is_sequential=class_name == "Sequential")
            self._fill_network(network, entry, config)
            return network
        if class_name == "InputLayer" and not is_custom:
            return Layer(name, class_name, _input_config(name, config))

        wrapped = {} if is_custom else WRAPPED.get(class_name, {})
        own = {key: decode(value) for key, value in config.items() if key not in wrapped}
        layer = Layer(name, class_name, own, trainable, is_custom=is_custom)
        layer.is_operation = _is_operation(entry, config)
        if layer.is_operation:
            _tidy_operation(layer)
        else:
            self._tidy_layer(layer, paths)
        if is_custom and "parts" in entry:  # see `own_code.py`
            layer.inner["parts"] = [*map(self.layer, expect(entry["parts"], list, f"the parts of {layer}"))]
        for key, role in wrapped.items():
            if key == "backward_layer" and config.get(key) is None:
                self._count_layers(self._extents[layer.inner["forward_layer"][0]].nodes)
                _derive_backward_layer(layer)
            else:
                entries = config.get(key)
                entries = expect(entries, list, f"the {key} of {layer}") if key.endswith("s") else [entries]
                layer.inner[role] = [self.layer(inner) for inner in entries]
        return layer

    def _tidy_layer(self, layer: Layer, paths: list[str]) -> None:
        config = {key: value for key, value in layer.config.items() if key not in _BOOKKEEPING}
        if layer.class_name == "Merge" and self._writer.standalone:
            layer.class_name, config = keras1.translate_merge(config)
        elif self._writer.has_keras_1_layouts:
            layer.class_name, config = keras1.translate_layer(layer.class_name, config)

        config["dtype"], mode = layer_policy(config.get("dtype"), layer, paths, self._writer)
        if mode is not None:
            config["quantization_mode"] = mode
        for key in settings.ACTIVATION_KEYS:
            if key in config and not layer.is_custom:
                config[key] = self._activation(config[key])
        layer.config = config

    def _activation(self, activation: Any) -> str | FunctionName | Layer:
        name = settings.activation_name(activation, self._writer)
        return self.layer(activation) if name is None else name

    def _fill_network(self, network: Network, entry: dict[str, Any], config: dict[str, Any]) -> None:
        entries = expect(config["layers"], list, f"the layers of model {network.name!r}")
        limits.enforce("MAX_NODES", self._layer_count + len(entries), "The number of layers")
        layers = [self.layer(inner) for inner in entries]
        nodes = sum(self._extents[layer].nodes for layer in layers)
        limits.enforce("MAX_NODES", nodes, "The number of layer calls")
        if not layers:
            raise malformed(f"model {network.name!r} has no layers")
        if not network.is_sequential:
            wire_functional(network, layers, entries, config)
            if len(self._scopes) > 2 and "output_items" not in config:
                restore_output_order(network, self._writer)
            return
        match entries[0]:
            case {"class_name": "Merge", "config": {"layers": list(branches)}} if self._writer.standalone:
                wire_branches(network, [self.layer(branch) for branch in branches], layers)
            case _:
                wire_sequential(network, layers, entries[0], entry, self._writer)


def _input_config(name: str, config: dict[str, Any]) -> dict[str, Any]:
    shape = decode(config.get("batch_shape", config.get("batch_input_shape")))
    return {
        "batch_shape": settings.batch_shape(shape, f"the shape of input {name!r}"),
        "dtype": read_policy(config.get("dtype", config.get("input_dtype"))).name,
        **{key: bool(config[key]) for key in ("sparse", "ragged", "optional") if key in config},
    }


def _is_operation(entry: dict[str, Any], config: dict[str, Any]) -> bool:
    match entry:
        case {"module": str(module)}:
            return f"{module}.".startswith(("keras.src.ops.", "keras.ops.", "keras.src.activations."))
        case {"inbound_nodes": [{"args": list()}, *_]}:
            # Keras 3 leaves the module out of an HDF5 file, but only a layer can be frozen.
            return "trainable" not in config and not entry["class_name"].startswith(_OMIT_TRAINABLE)
    return False


def _tidy_operation(operation: Layer) -> None:
    operation.config.pop("name", None)
    if "dtype" in operation.config:
        operation.config["dtype"] = read_policy(operation.config["dtype"]).name


def _derive_backward_layer(bidirectional: Layer) -> None:
    """Like Keras, makes two renamed copies of the wrapped layer and reverses the second."""
    [wrapped] = bidirectional.inner["forward_layer"]
    forward, backward = _copy(wrapped), _copy(wrapped)
    forward.name, backward.name = f"forward_{wrapped.name}", f"backward_{wrapped.name}"
    backward.config["go_backwards"] = wrapped.config.get("go_backwards") is not True
    bidirectional.inner = {"forward_layer": [forward], "backward_layer": [backward]}


def _copy(layer: Layer) -> Layer:
    if isinstance(layer, Network) or "backward_layer" in layer.inner:
        raise malformed(f"a Bidirectional wraps {layer}, which is not a recurrent layer")
    config = {key: _copy(value) if isinstance(value, Layer) else value for key, value in layer.config.items()}
    inner = {role: [_copy(child) for child in children] for role, children in layer.inner.items()}
    return replace(layer, config=config, inner=inner, is_shared=False)
