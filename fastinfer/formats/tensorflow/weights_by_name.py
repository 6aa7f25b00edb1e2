"""Weights that a file names as Keras does within their layer: "kernel", "cell/bias", "query_dense/kernel"."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from fastinfer.errors import ModelFileError
from fastinfer.formats.architecture import Layer, Needs, WeightSpec
from fastinfer.formats.stored import Binding, Found, StoredArray, bind_layer, left_over_error

# What other releases call the same weight.
_SYNONYMS = {
    "kernel": "depthwise_kernel",
    "depthwise_kernel": "kernel",
    "mean": "adapt_mean",
    "variance": "adapt_variance",
    "idf_weights": "lookup_layer/idf_weights",
    **{f"cell/{name}": name for name in ("kernel", "recurrent_kernel", "bias")},
}


class WeightsByName:
    """A `WeightStore`. One array may have several names."""

    def __init__(self, named: Mapping[Layer, Mapping[str, StoredArray]], label: str) -> None:
        self._named, self._label = dict(named), label

    def arrays(self) -> list[StoredArray]:
        return list(dict.fromkeys(array for named in self._named.values() for array in named.values()))

    def found_for(self, layer: Layer) -> list[Found]:
        return [array.found_in("") for array in self._distinct(layer)]

    def forget(self, layers: Collection[Layer]) -> None:
        self._named = {layer: named for layer, named in self._named.items() if layer not in layers}

    def bind(self, needs: Mapping[Layer, Needs]) -> list[Binding]:
        return [self._bind(layer, needs.get(layer, Needs())) for layer in self._named]

    def _distinct(self, layer: Layer) -> list[StoredArray]:
        return list(dict.fromkeys(self._named.get(layer, {}).values()))

    def _bind(self, layer: Layer, needs: Needs) -> Binding:
        stored = self._distinct(layer)
        if [spec.name for spec in needs.weights] == [f"weight_{i}" for i in range(len(stored))]:
            return bind_layer(layer, needs, needs.weights, stored)  # a custom layer takes what there is
        if layer.class_name == "DenseFeatures":  # "column/embedding_weights", by the order of the columns
            names = sorted(self._named[layer], key=lambda name: name.rpartition("/")[0])
            return bind_layer(layer, needs, needs.weights, [self._named[layer][name] for name in names])
        arrays = [self._find(layer, spec) for spec in needs.weights]
        for array in stored:
            if array not in arrays:
                raise left_over_error(array, layer)
        return bind_layer(layer, needs, needs.weights, arrays)

    def _find(self, layer: Layer, spec: WeightSpec) -> StoredArray:
        named = self._named[layer]
        name = f"{spec.folder}/{spec.name}" if spec.folder else spec.name
        array = named.get(name) or named.get(_SYNONYMS.get(name, name))
        if array is None:
            raise ModelFileError(
                f"{self._label} has no {name!r} for {layer}, but {', '.join(map(repr, named)) or 'nothing'}. "
                "Check that the weights were saved from this architecture."
            )
        return array
