"""An opened model file."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

from numpy.typing import NDArray

from fastinfer.formats.architecture import Layer, Needs, Network, WeightKey, WeightSpec
from fastinfer.formats.placed_weights import PlacedWeights
from fastinfer.formats.stored import WeightStore, enforce_budgets
from fastinfer.formats.subnetwork import keep_only
from fastinfer.formats.traces import OwnCode
from fastinfer.formats.weight_order import WeightOrder
from fastinfer.formats.writer import Writer


class ModelFile:
    """The architecture is read at once. The weights wait until their shapes can be checked against it."""

    def __init__(
        self,
        config_text: str,
        network: Network,
        writer: Writer,
        weights: WeightStore,
        vocabularies: Mapping[Layer, bytes],
        closer: ExitStack,
    ) -> None:
        self.config_text = config_text  # the JSON that `network` was read from
        self.network = network
        self.writer = writer
        self.kept_for: list[str] | None = None  # the layers that `network` has been cut down to
        self.opaque: set[Layer] = set()  # the layers that take whatever weights the file holds for them
        self.code = OwnCode()
        self._weights = weights
        self._vocabularies = vocabularies
        self._closer = closer
        self._is_closed = False
        self._is_detached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        self._closer.close()

    def read_weights(self, needs: Mapping[Layer, Needs]) -> dict[WeightKey, NDArray[Any]]:
        """A fresh array for each needed weight, in the order of the writer's `model.get_weights()`.

        Arrays keep their stored dtype, except that bfloat16 is widened to float32. None is read unless
        the file has exactly the weights that `needs` asks for.
        """
        self._require_readable()
        bindings = self._weights.bind(needs)
        enforce_budgets(array for binding in bindings for array in binding.arrays)
        values = {spec: value for binding in bindings for spec, value in binding.read().items()}
        order = WeightOrder(needs, self.writer).of_get_weights(self.network)
        return {WeightKey.of(layer, spec): values[spec] for layer, spec in order}

    def list_weights(self, needs: Mapping[Layer, Needs]) -> tuple[list[NDArray[Any]], dict[WeightKey, int]]:
        """Keras's `model.get_weights()`, and the position in it of each weight that a layer needs."""
        if (placed := self.placed_weights) is None:
            found = self.read_weights(needs)
            return list(found.values()), {key: i for i, key in enumerate(found)}
        self._require_readable()
        enforce_budgets(placed.stored)
        return [array.read() for array in placed.stored], placed.positions(needs)

    @property
    def placed_weights(self) -> PlacedWeights | None:
        return self._weights if isinstance(self._weights, PlacedWeights) else None

    def with_network(self, network: Network) -> ModelFile:
        """The same layers, wired in another way."""
        twin = copy.copy(self)
        twin.network = network
        return twin

    def with_placed_weights(self, weights: Sequence[NDArray[Any]]) -> ModelFile:
        twin, placed = copy.copy(self), self.placed_weights
        assert placed is not None
        twin._weights = placed.holding(weights)
        return twin

    def keep_only(self, names: Collection[str]) -> None:
        """Cuts away the layers that those with `names` do not need, and their weights."""
        self._weights.forget(keep_only(self.network, names))
        self.kept_for = list(names)

    def stored_weights(self, layer: Layer) -> list[WeightSpec]:
        """Whatever the file holds for a custom layer, in the file's order."""
        self.opaque.add(layer)
        found = enumerate(self._weights.found_for(layer))
        return [
            WeightSpec(f"weight_{i}", shape, folder=folder, dtype=dtype)
            for i, (folder, shape, dtype) in found
        ]

    def read_vocabulary(self, layer: Layer) -> bytes | None:
        """The vocabulary that a lookup layer learnt: a token on each line, the special ones included."""
        return self._vocabularies.get(layer)

    def detach(self) -> None:
        """Copies the weights to memory, so that `read_weights` goes on working once the file is closed."""
        self._require_readable()
        if self._is_detached:
            return
        arrays = [array for array in self._weights.arrays() if array.is_numeric]
        enforce_budgets(arrays)
        for array in arrays:
            array.read = array.read().copy
        self._is_detached = True

    def _require_readable(self) -> None:
        if self._is_closed and not self._is_detached:
            raise ValueError("The model file is closed. Call detach() first to read weights afterwards.")
