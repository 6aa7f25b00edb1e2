"""A model as plain values: the config that its file held, and its weights in Keras's order.

Both are Keras's own notions, so a snapshot means the same to every release of fastinfer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fastinfer.errors import ModelFileError
from fastinfer.formats.architecture import Layer, Needs, Network
from fastinfer.formats.json_values import parse_json
from fastinfer.formats.keras.config import read_network
from fastinfer.formats.model_file import ModelFile
from fastinfer.formats.stored import Binding, Found, StoredArray
from fastinfer.formats.subnetwork import keep_only
from fastinfer.formats.weight_order import WeightOrder
from fastinfer.formats.writer import Writer


def describe(saved: ModelFile) -> dict[str, Any]:
    """All of a model but its weights."""
    writer, vocabularies, found = saved.writer, {}, {}
    for layer, key in _keys(saved.network).items():
        if layer in saved.opaque:
            found[key] = [(spec.folder, spec.shape, spec.dtype) for spec in saved.stored_weights(layer)]
        if (vocabulary := saved.read_vocabulary(layer)) is not None:
            vocabularies[key] = vocabulary
    return {
        "config": saved.config_text,
        "keras": (writer.version, writer.backend, writer.standalone),
        "vocabularies": vocabularies,
        "custom_weights": found,
        "kept_for": saved.kept_for,
    }


def saved_from_snapshot(description: Mapping[str, Any], weights: Sequence[NDArray[Any]]) -> ModelFile:
    text, writer, known = description["config"], Writer(*description["keras"]), description["vocabularies"]
    network = read_network(parse_json(text, "the pickled config"), writer)
    if kept_for := description.get("kept_for"):
        keep_only(network, kept_for)
    vocabularies = {layer: known[key] for layer, key in _keys(network).items() if key in known}
    found = {
        layer: description.get("custom_weights", {}).get(key, []) for layer, key in _keys(network).items()
    }
    store = _WeightsInOrder(weights, network, writer, found)
    saved = ModelFile(text, network, writer, store, vocabularies, ExitStack())
    saved.kept_for = kept_for
    return saved


def without_weights(saved: ModelFile) -> ModelFile:
    """What it takes to lower the same layers again, and no more."""
    layers = list(saved.network.walk())
    vocabularies = {x: text for x in layers if (text := saved.read_vocabulary(x)) is not None}
    found = {
        x: [(spec.folder, spec.shape, spec.dtype) for spec in saved.stored_weights(x)] for x in saved.opaque
    }
    store = _WeightsInOrder([], saved.network, saved.writer, found)
    bare = ModelFile(saved.config_text, saved.network, saved.writer, store, vocabularies, ExitStack())
    bare.kept_for, bare.opaque = saved.kept_for, saved.opaque
    return bare


def _keys(network: Network) -> dict[Layer, tuple[str, int]]:
    """Each layer's name, and how many before it have that name: nested models may repeat one."""
    seen, keys = Counter[str](), {}
    for layer in network.walk():
        keys[layer] = (layer.name, seen[layer.name])
        seen[layer.name] += 1
    return keys


@dataclass(frozen=True)
class _WeightsInOrder:
    weights: Sequence[NDArray[Any]]
    network: Network
    writer: Writer
    found: Mapping[Layer, list[Found]]

    def found_for(self, layer: Layer) -> list[Found]:
        return self.found[layer]

    def forget(self, layers: Collection[Layer]) -> None:
        raise AssertionError("a snapshot is cut down before it gets its weights")

    def arrays(self) -> list[StoredArray]:
        return [StoredArray(str(i), x.shape, x.dtype, x.view) for i, x in enumerate(self.weights)]

    def bind(self, needs: Mapping[Layer, Needs]) -> list[Binding]:
        specs = [spec for _, spec in WeightOrder(needs, self.writer).of_get_weights(self.network)]
        if [spec.shape for spec in specs] != [x.shape for x in self.weights]:
            raise ModelFileError("The pickled weights do not fit the pickled architecture.")
        return [Binding(specs, self.arrays())]
