"""The orders in which Keras lists a layer's weights, which depend on what was frozen."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fastinfer.formats.architecture import Layer, Needs, Network, WeightSpec
from fastinfer.formats.writer import Writer

Slot = tuple[Layer, WeightSpec]


def trainable_first(specs: Iterable[WeightSpec]) -> list[WeightSpec]:
    return sorted(specs, key=lambda spec: not spec.trainable)


class WeightOrder:
    def __init__(self, needs: Mapping[Layer, Needs], writer: Writer) -> None:
        self._needs, self._writer = needs, writer
        self._splits: dict[Layer, tuple[list[Slot], list[Slot]]] = {}

    def of_get_weights(self, network: Network) -> list[Slot]:
        if self._writer.lists_weights_layer_by_layer:
            return self._plain(network)
        return _joined(self._variables(layer) for layer in network.layers)

    def of_layer(self, layer: Layer) -> list[Slot]:
        """Keras's `layer.weights`."""
        return self._plain(layer) if self._writer.lists_weights_layer_by_layer else self._variables(layer)

    def in_hdf5_group(self, layer: Layer) -> list[Slot]:
        """Keras's `layer.trainable_weights + layer.non_trainable_weights`."""
        if not self._writer.lists_weights_layer_by_layer:
            return _joined(self._split(layer))
        slots = self._plain(layer)
        if layer.trainable:
            slots.sort(key=lambda slot: not (slot[0].trainable and slot[1].trainable))
        return slots

    def _own(self, layer: Layer) -> list[Slot]:
        specs = self._needs[layer].weights if layer in self._needs else []
        return [(layer, spec) for spec in trainable_first(specs)]

    def _plain(self, layer: Layer) -> list[Slot]:
        return [slot for part in layer.walk() for slot in self._own(part)]

    def _variables(self, layer: Layer) -> list[Slot]:
        """Keras 2's `layer.weights`. Only the models of tf.keras go layer by layer."""
        if isinstance(layer, Network) and not self._writer.standalone:
            return self.of_get_weights(layer)
        return _joined(self._split(layer))

    def _split(self, layer: Layer) -> tuple[list[Slot], list[Slot]]:
        """Keras 2's trainable and non-trainable weights of a layer."""
        if layer not in self._splits:
            own, children = self._own(layer), layer.children()
            halves = [self._split(child) for child in children]
            trainable = _joined([[slot for slot in own if slot[1].trainable], *(half[0] for half in halves)])
            fixed = _joined([[slot for slot in own if not slot[1].trainable], *(half[1] for half in halves)])
            if layer.class_name == "PruneLowMagnitude":  # it lists its own last, and is never frozen itself
                self._splits[layer] = halves[0][0], _joined([halves[0][1], own])
            elif layer.trainable:
                self._splits[layer] = trainable, fixed
            elif isinstance(layer, Network):
                self._splits[layer] = [], _joined([trainable, fixed])
            else:
                self._splits[layer] = [], _joined([own, *map(self._variables, children)])
        return self._splits[layer]


def _joined(lists: Iterable[list[Slot]]) -> list[Slot]:
    """A shared layer's weights are listed once, where they first appear."""
    return list(dict.fromkeys(slot for slots in lists for slot in slots))
