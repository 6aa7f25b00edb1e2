"""The weights of a model with traced code: one list, in which each layer knows its places.

Code may use any weight of the model, so a weight can belong to several layers or to none.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fastinfer.errors import UnsupportedError
from fastinfer.formats.architecture import Layer, Needs, WeightKey
from fastinfer.formats.stored import Binding, Found, StoredArray
from fastinfer.formats.weight_order import WeightOrder
from fastinfer.formats.writer import Writer


@dataclass(frozen=True)
class PlacedWeights:
    """A `WeightStore`. `places` has the positions of `layer.weights`, for each layer that is not traced."""

    stored: list[StoredArray]
    places: Mapping[Layer, list[int]]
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
            if not (slots := order.of_layer(layer)):
                continue
            needed, held = [spec.shape for _, spec in slots], [self.stored[i].shape for i in places]
            if needed != held:
                raise UnsupportedError(f"{layer}: it should have weights of the shapes {needed}, not {held}")
            found |= {WeightKey.of(*slot): place for slot, place in zip(slots, places, strict=True)}
        return found


def in_memory(weights: Sequence[NDArray[Any]]) -> list[StoredArray]:
    return [StoredArray(str(i), x.shape, x.dtype, x.view) for i, x in enumerate(weights)]
