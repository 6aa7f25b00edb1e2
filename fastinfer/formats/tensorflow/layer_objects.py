"""Where a checkpoint's object graph keeps each Keras layer, and its weights.

    Keras 2:  layer-3 . forward_layer . cell . kernel
    Keras 3:  _functional . _operations . 3 . forward_layer . cell . kernel

A model's layers go by position. Everything inside a layer goes by the name of the attribute that held it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats import limits
from fastinfer.formats.architecture import Layer, Network
from fastinfer.formats.extent import measure
from fastinfer.formats.stored import TALLYING_CLASSES, StoredArray
from fastinfer.formats.tensorflow.checkpoint import Checkpoint, Trackable
from fastinfer.formats.tensorflow.weights_by_name import WeightsByName

# Attributes, less any leading "_", whose variables are no weights or repeat the layer's own.
_IGNORED = {
    *("keras_api", "variables", "trainable_variables", "non_trainable_variables", "regularization_losses"),
    *("inbound_nodes", "outbound_nodes", "metrics", "optimizer", "states", "num_documents"),
    *("seed_generator", "random_generator", "generator", "rng"),
}
_CHECK = "Check that the weights were saved from this architecture."


def checkpoint_weights(checkpoint: Checkpoint, network: Network) -> WeightsByName:
    """The weights of `network`, from `save_weights` or from a `tf.train.Checkpoint` that held the model."""
    objects = locate_layers(network, _find_model(checkpoint, network), checkpoint.label)
    return WeightsByName(named_weights(checkpoint, network, objects), checkpoint.label)


def locate_layers(network: Network, model: Trackable, label: str) -> dict[Layer, Trackable]:
    """The object of each layer that has one. Copies of a shared layer in `network` become one `Layer`."""
    locator = _Locator(label)
    locator.visit(network, model)
    measure(network, {})  # an original may be larger than the copy that it replaced
    return locator.objects


def named_weights(
    checkpoint: Checkpoint, network: Network, objects: Mapping[Layer, Trackable]
) -> dict[Layer, dict[str, StoredArray]]:
    layers = set(objects.values())
    named: dict[Layer, dict[str, StoredArray]] = {layer: {} for layer in network.walk()}
    visits = 0
    for layer, owner in objects.items():
        if not isinstance(layer, Network) and layer.class_name not in TALLYING_CLASSES:
            keys, count = _variable_keys(owner, layers)
            visits += count
            limits.enforce("MAX_GRAPH_OBJECTS", visits, f"The number of objects in {checkpoint.label}")
            named[layer] = {name: checkpoint.array(key) for name, key in keys.items()}
    return named


def layers_within(owner: Trackable, layers: Collection[Trackable]) -> list[Trackable]:
    """Those of `layers` that the attributes of `owner` lead to."""
    seen, pending = {owner}, [owner]
    while pending:
        for attribute, child in pending.pop().children.items():
            if attribute.lstrip("_") not in _IGNORED and child not in seen:
                seen.add(child)
                pending.append(child)
    return [x for x in seen if x in layers and x is not owner]


def _variable_keys(owner: Trackable, layers: Collection[Trackable]) -> tuple[dict[str, str], int]:
    """The variables under `owner` that none of `layers` has, by path; and how many objects were visited."""
    keys, visits = {}, 0
    seen, pending = {owner}, deque([("", owner, 1)])
    while pending:
        path, parent, level = pending.popleft()
        limits.enforce("MAX_JSON_DEPTH", level, "The nesting of a layer's objects")
        visits += len(parent.children)
        for attribute, child in parent.children.items():
            name = attribute.lstrip("_")
            if name in _IGNORED or child in layers:
                continue
            if child.variable_key is not None:
                keys[path + name] = child.variable_key
            elif child not in seen:
                seen.add(child)
                pending.append((f"{path}{name}/", child, level + 1))
    return keys, visits


def stored_layers(model: Trackable) -> dict[str, Trackable]:
    """A model's layers by position, or nothing if the object is no model."""
    if operations := model.find("_functional", "_operations") or model.find("_operations"):
        return operations.children
    names = [name for name in model.children if name.startswith("layer-")]
    return {name.removeprefix("layer-"): model.children[name] for name in names}


def _pair_layers(network: Network, model: Trackable) -> dict[Layer, Trackable] | None:
    """None if the two have different numbers of layers."""
    stored, layers, first = stored_layers(model), network.layers, 0
    if network.is_sequential:  # whether its input counts as a layer varied between releases
        layers = [layer for layer in layers if layer.class_name != "InputLayer"]
        first = int(len(stored) == len(layers) + 1 and "0" in stored and not stored["0"].find("layer-0"))
        if first and any(child.variable_key for child in stored["0"].children.values()):
            return None
    positions = {layer: str(i) for i, layer in enumerate(layers, first) if not layer.is_operation}
    if len(positions) + first != len(stored) or not all(x in stored for x in positions.values()):
        return None
    return {layer: stored[position] for layer, position in positions.items()}


def _find_model(checkpoint: Checkpoint, network: Network) -> Trackable:
    if not checkpoint.objects:
        raise UnsupportedError(
            f"{checkpoint.label} was written by TensorFlow 1's Saver, and does not say which layer has which "
            "variable. Load it into the Keras model, and save that."
        )
    root = checkpoint.objects[0]
    if stored_layers(root):
        return root
    models = {child: name for name, child in root.children.items() if stored_layers(child)}
    if not models:
        raise ModelFileError(
            f"{checkpoint.label} holds no Sequential or functional model, but only "
            f"{', '.join(map(repr, list(root.children)[:20])) or 'an empty object'}. {_CHECK}"
        )
    fitting = [model for model in models if _pair_layers(network, model) is not None]
    if len(fitting) > 1:
        raise ModelFileError(
            f"{checkpoint.label} holds several models with as many layers as this one: "
            f"{', '.join(repr(models[model]) for model in fitting)}. Save the one that you mean on its own."
        )
    return (fitting or list(models))[0]


class _Locator:
    def __init__(self, label: str) -> None:
        self.objects: dict[Layer, Trackable] = {}
        self._label = label
        self._originals: dict[tuple[Trackable, str], Layer] = {}

    def visit(self, layer: Layer, found: Trackable | None) -> Layer:
        """Records where `layer` is, and gives the `Layer` that stands for it from now on."""
        if found is None or layer in self.objects:
            return layer
        if original := self._originals.get((found, layer.class_name)):
            return original
        self.objects[layer] = found

        if isinstance(layer, Network):
            self._visit_network(layer, found)
        for role, inner in layer.inner.items():
            paths = [(role, str(i)) for i in range(len(inner))] if role.endswith("s") else [(role,)]
            layer.inner[role] = [
                self.visit(x, found.find(*path)) for x, path in zip(inner, paths, strict=True)
            ]
        for key, value in layer.config.items():
            if isinstance(value, Layer):
                layer.config[key] = self.visit(value, found.find(key))
        # Only now, so that no layer is taken for a copy of one that it lies inside.
        if layer.class_name != "InputLayer":
            self._originals[found, layer.class_name] = layer
        return layer

    def _visit_network(self, network: Network, model: Trackable) -> None:
        pairs = _pair_layers(network, model)
        if pairs is None:
            count = sum(x.class_name != "InputLayer" or not network.is_sequential for x in network.layers)
            raise ModelFileError(
                f"The model {network.name!r} has {count} layers, but its counterpart in {self._label} has "
                f"{len(stored_layers(model))}. {_CHECK}"
            )
        kept = {layer: self.visit(layer, pairs.get(layer)) for layer in network.layers}
        network.layers = list(dict.fromkeys(kept.values()))
        for call in network.calls:
            call.layer = kept[call.layer]
