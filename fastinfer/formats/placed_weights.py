"""The weights of a model with traced code: one list, in which each layer knows its places.

Code may use any weight of the model, so a weight can belong to several layers or to none.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from fastinfer.errors import UnsupportedError
from fastinfer.formats.architecture import Layer, Needs, WeightKey
from fastinfer.formats.stored import Binding, Found, StoredArray, WeightStore
from fastinfer.formats.weight_order import WeightOrder
from fastinfer.formats.writer import Writer
from fastinfer.util.record import Record


class PlacedWeights(Record):
    """A `WeightStore`. `places` has the positions of each layer's `layer.weights`."""

    stored: list[StoredArray]
    places: dict[Layer, list[int]]
    writer: Writer

    def holding(self, weights: Sequence[NDArray[Any]]) -> PlacedWeights:
        return PlacedWeights(in_memory(weights), self.places, self.writer)

    def arrays(self) -> list[StoredArray]:
        return self.stored

    def found_for(self, layer: Layer) -> list[Found]:
        return [self.stored[position].found_in("") for position in self.places.get(layer, ())]

    def forget(self, layers: Collection[Layer]) -> None:
        """The list stays whole, since traces refer to positions in it."""

    def bind(self, needs: Mapping[Layer, Needs]) -> list[Binding]:
        raise AssertionError("these weights are found by their positions")

    def positions(self, needs: Mapping[Layer, Needs]) -> dict[WeightKey, int]:
        found = {
            WeightKey.of(layer, spec): spec.position
            for layer, each in needs.items()
            for spec in each.weights
            if spec.position is not None
        }
        order = WeightOrder(needs, self.writer)
        for layer, places in self.places.items():
            slots = order.of_layer(layer)
            if all(spec.position is not None for _, spec in slots):  # it is traced, or was not lowered
                continue
            needed, held = [spec.shape for _, spec in slots], [self.stored[i].shape for i in places]
            if needed != held:
                raise UnsupportedError(f"{layer}: it should have weights of the shapes {needed}, not {held}")
            found |= {WeightKey.of(*slot): place for slot, place in zip(slots, places, strict=True)}
        return found


class PlacedOnDemand(PlacedWeights):
    """`store` finds the weights of `layers` among `stored`, once it is known what those need."""

    store: WeightStore
    layers: list[Layer]

    def found_for(self, layer: Layer) -> list[Found]:
        return self.store.found_for(layer)

    def forget(self, layers: Collection[Layer]) -> None:
        self.store.forget(layers)

    def positions(self, needs: Mapping[Layer, Needs]) -> dict[WeightKey, int]:
        order, numbers = WeightOrder(needs, self.writer), {x: i for i, x in enumerate(self.stored)}
        bindings = self.store.bind(needs)
        if any(binding.layout for binding in bindings):
            raise UnsupportedError("a layer has its weights in the layout of cuDNN")
        found = {spec: x for each in bindings for spec, x in zip(each.specs, each.arrays, strict=True)}
        for layer in self.layers:
            self.places[layer] = [numbers[found[spec]] for _, spec in order.of_layer(layer)]
        return super().positions(needs)


def in_memory(weights: Sequence[NDArray[Any]]) -> list[StoredArray]:
    return [StoredArray(str(i), x.shape, x.dtype, x.view) for i, x in enumerate(weights)]
