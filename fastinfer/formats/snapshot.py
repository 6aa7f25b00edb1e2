"""A model as plain values: the config that its file held, and its weights in Keras's order.

A user's own code is held as TensorFlow graphs. None of these notions is fastinfer's, so a snapshot means
the same to every release of it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import ModelFileError
from fastinfer.formats.architecture import Layer, Needs, Network
from fastinfer.formats.json_values import parse_json
from fastinfer.formats.keras.config import read_layer, read_network
from fastinfer.formats.model_file import ModelFile
from fastinfer.formats.placed_weights import PlacedWeights, in_memory
from fastinfer.formats.sharing import share, shared_places
from fastinfer.formats.stored import Binding, Found, StoredArray, WeightStore
from fastinfer.formats.subclassed import inputs_of, network_around
from fastinfer.formats.subnetwork import keep_only
from fastinfer.formats.traces import Trace, Whole
from fastinfer.formats.weight_order import WeightOrder
from fastinfer.formats.writer import Writer
from fastinfer.util.record import Record


def describe(saved: ModelFile) -> dict[str, Any]:
    """All of a model but its weights."""
    writer, network, code, placed = saved.writer, saved.network, saved.code, saved.placed_weights
    keys = _keys(network)

    def by_key(values: Mapping[Layer, Any]) -> dict[tuple[str, int], Any]:
        return {keys[layer]: value for layer, value in values.items() if layer in keys}

    return {
        "config": saved.config_text,
        "keras": (writer.version, writer.backend, writer.standalone, (), writer.takes_usual_reading),
        "vocabularies": by_key(_vocabularies(saved)),
        "custom_weights": by_key(_custom_weights(saved)),
        "shared": shared_places(network),
        "kept_for": saved.kept_for,
        "inputs": inputs_of(network) if network.is_subclassed or code.whole else None,
        "whole": code.whole and (*code.whole,),
        "places": placed and by_key(placed.places),
        "traced_layers": [key for layer, key in keys.items() if layer in code.layers],
        "traces": by_key({layer: [x.to_plain() for x in each] for layer, each in code.traces.items()}),
    }


def saved_from_snapshot(description: Mapping[str, Any], weights: Sequence[NDArray[Any]]) -> ModelFile:
    text, writer = description["config"], Writer(*description["keras"])
    document = parse_json(text, "the pickled config")
    if inputs := description.get("inputs"):
        network = network_around(read_layer(document, writer), *inputs)
        network.is_subclassed = not description.get("whole")
    else:
        network = read_network(document, writer)
        share(network, description.get("shared", ()))
    if kept_for := description.get("kept_for"):
        keep_only(network, kept_for)
    layers = {key: layer for layer, key in _keys(network).items()}

    def by_layer(name: str) -> dict[Layer, Any]:
        return {layers[key]: value for key, value in description.get(name, {}).items()}

    store: WeightStore = _WeightsInOrder(weights, network, writer, by_layer("custom_weights"))
    if description.get("places") is not None:
        store = PlacedWeights(in_memory(weights), by_layer("places"), writer)
    saved = ModelFile(text, network, writer, store, by_layer("vocabularies"), ExitStack())
    saved.kept_for = kept_for
    saved.code.layers = {layers[key] for key in description.get("traced_layers", ())}
    saved.code.traces = {layer: [*map(Trace.from_plain, each)] for layer, each in by_layer("traces").items()}
    saved.code.whole = Whole(*whole) if (whole := description.get("whole")) else None
    return saved


def without_weights(saved: ModelFile) -> ModelFile:
    """What it takes to lower the same layers again, and no more."""
    store: WeightStore = _WeightsInOrder([], saved.network, saved.writer, _custom_weights(saved))
    if placed := saved.placed_weights:  # their shapes alone
        store = placed.holding([np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in placed.stored])
    bare = ModelFile(saved.config_text, saved.network, saved.writer, store, _vocabularies(saved), ExitStack())
    bare.kept_for, bare.opaque, bare.code = saved.kept_for, saved.opaque, saved.code
    return bare


def _vocabularies(saved: ModelFile) -> dict[Layer, bytes]:
    return {x: text for x in saved.network.walk() if (text := saved.read_vocabulary(x)) is not None}


def _custom_weights(saved: ModelFile) -> dict[Layer, list[Found]]:
    return {x: [(w.folder, w.shape, w.dtype) for w in saved.stored_weights(x)] for x in list(saved.opaque)}


def _keys(network: Network) -> dict[Layer, tuple[str, int]]:
    """Each layer's name, and how many before it have that name: nested models may repeat one."""
    seen, keys = Counter[str](), {}
    for layer in network.walk():
        keys[layer] = (layer.name, seen[layer.name])
        seen[layer.name] += 1
    return keys


class _WeightsInOrder(Record):
    weights: Sequence[NDArray[Any]]
    network: Network
    writer: Writer
    found: Mapping[Layer, list[Found]]

    def found_for(self, layer: Layer) -> list[Found]:
        return self.found.get(layer, [])

    def forget(self, layers: Collection[Layer]) -> None:
        raise AssertionError("a snapshot is cut down before it gets its weights")

    def arrays(self) -> list[StoredArray]:
        return in_memory(self.weights)

    def bind(self, needs: Mapping[Layer, Needs]) -> list[Binding]:
        specs = [spec for _, spec in WeightOrder(needs, self.writer).of_get_weights(self.network)]
        if [spec.shape for spec in specs] != [x.shape for x in self.weights]:
            raise ModelFileError("The pickled weights do not fit the pickled architecture.")
        return [Binding(specs, self.arrays())]
