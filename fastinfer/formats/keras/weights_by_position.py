"""The weights of a legacy HDF5 file: one flat list of arrays for each top-level layer, in order."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import groupby

from fastinfer.errors import ModelFileError
from fastinfer.formats.architecture import Layer, Needs, Network, WeightSpec
from fastinfer.formats.keras.hdf5 import Handle, Hdf5
from fastinfer.formats.stored import (
    TALLYING_CLASSES,
    Binding,
    Found,
    StoredArray,
    bind_layer,
    left_over_error,
)
from fastinfer.formats.weight_order import Slot, WeightOrder, trainable_first
from fastinfer.formats.writer import Writer

# These all have one shape, so that only their names can reveal a mix-up.
_NORMALIZATION_WEIGHTS = {"gamma", "beta", "moving_mean", "moving_variance"}

Groups = list[tuple[str, list[StoredArray]]]


def index_groups(file: Hdf5, top: Handle, layer_names: list[str]) -> Groups:
    """The name and the arrays of each layer that has any."""
    groups = []
    for name in layer_names:
        group = file.group(top, name)
        if weight_names := file.names(group, "weight_names"):
            groups.append((name, [file.array(group, weight_name) for weight_name in weight_names]))
    return groups


class WeightsByPosition:
    def __init__(self, groups: Groups, network: Network, writer: Writer) -> None:
        tallying = {layer.name for layer in network.layers if layer.class_name in TALLYING_CLASSES}
        self._groups = [(name, arrays) for name, arrays in groups if name not in tallying]
        self._network, self._writer = network, writer

    def arrays(self) -> list[StoredArray]:
        return [array for _, arrays in self._groups for array in arrays]

    def found_for(self, layer: Layer) -> list[Found]:
        """Only names can tell: the group's, or within a nested model or wrapper a part of the array's."""
        tops = {top.name: top for top in self._network.layers if layer in top.walk()}
        for name, arrays in self._groups:
            if name in tops:
                is_sole = all(layer in part.walk() for part in tops[name].walk())
                return [x.found_in("") for x in arrays if is_sole or layer.name in x.name.split("/")[:-1]]
        return []

    def forget(self, layers: Collection[Layer]) -> None:
        """Here too only names can tell."""
        gone = {layer.name for layer in layers} - {layer.name for layer in self._network.walk()}
        groups = [
            (name, [x for x in arrays if gone.isdisjoint(x.name.split("/")[:-1])])
            for name, arrays in self._groups
            if name not in gone
        ]
        self._groups = [(name, arrays) for name, arrays in groups if arrays]

    def bind(self, needs: Mapping[Layer, Needs]) -> list[Binding]:
        order = WeightOrder(needs, self._writer)
        weighted = {layer: slots for layer in self._network.layers if (slots := order.in_hdf5_group(layer))}
        if len(weighted) != len(self._groups):
            raise self._count_error(list(weighted))
        # A layer that two models share is stored with each of them. One copy is enough.
        bindings: dict[Layer, Binding] = {}
        for (layer, slots), (_, arrays) in zip(weighted.items(), self._groups, strict=True):
            bindings |= _by_name(slots, arrays, needs) or _by_position(layer, slots, arrays, needs)
        return list(bindings.values())

    def _count_error(self, layers: list[Layer]) -> ModelFileError:
        """Names are not binding in this format, but they are the best guess at the odd one out."""
        if len(layers) < len(self._groups):
            known = {layer.name for layer in layers}
            name, arrays = next((group for group in self._groups if group[0] not in known), self._groups[-1])
            return left_over_error(arrays[0], f"layer {name!r}")
        stored = {name for name, _ in self._groups}
        missing = next((layer for layer in layers if layer.name not in stored), layers[-1])
        return ModelFileError(
            f"The file has weights for {len(self._groups)} layers, but {len(layers)} need them: "
            f"those of {missing} are missing. Check that the weights were saved from this architecture."
        )


def _by_name(
    slots: list[Slot], arrays: list[StoredArray], needs: Mapping[Layer, Needs]
) -> dict[Layer, Binding] | None:
    """Splits a nested model's arrays by the layer names in their paths, if those account for everything.

    Unlike the order, that holds even where the config no longer says what was frozen at the time.
    """
    layers = {layer.name: layer for layer, _ in slots}
    if len(layers) < 2 or any(layers[layer.name] is not layer for layer, _ in slots):
        return None
    owned: dict[Layer, list[StoredArray]] = {layer: [] for layer in layers.values()}
    for array in arrays:
        owners = [layers[part] for part in array.name.split("/")[:-1] if part in layers]
        if not owners:
            return None
        owned[owners[-1]].append(array)
    try:
        return {layer: _bind(layer, needs[layer], found) for layer, found in owned.items()}
    except ModelFileError:
        return None


def _by_position(
    top: Layer, slots: list[Slot], arrays: list[StoredArray], needs: Mapping[Layer, Needs]
) -> dict[Layer, Binding]:
    owned: dict[Layer, list[StoredArray]] = {}
    position = 0
    for layer, run in groupby(slots, key=lambda slot: slot[0]):
        count = len(list(run))
        if len(arrays) != len(slots) and count == len(needs[layer].weights):
            count = _longest_layout(needs[layer], arrays, position) or count
        owned.setdefault(layer, []).extend(arrays[position : position + count])
        position += count
    bindings = {layer: _bind(layer, needs[layer], found) for layer, found in owned.items()}
    if position < len(arrays):
        raise left_over_error(arrays[position], top)
    return bindings


def _longest_layout(needs: Needs, arrays: list[StoredArray], position: int) -> int:
    """How many arrays from `position` on form one of the other layouts, such as Keras 1's LSTM of twelve."""
    fitting = [
        len(layout.shapes)
        for layout in needs.other_layouts
        if [array.shape for array in arrays[position : position + len(layout.shapes)]] == list(layout.shapes)
    ]
    return max(fitting, default=0)


def _bind(layer: Layer, needs: Needs, arrays: list[StoredArray]) -> Binding:
    binding = bind_layer(layer, needs, trainable_first(needs.weights), arrays)
    if binding.layout is None:
        for spec, array in zip(binding.specs, arrays, strict=True):
            _check_role(layer, spec, array)
    return binding


def _check_role(layer: Layer, spec: WeightSpec, array: StoredArray) -> None:
    role = array.name.rpartition("/")[2].partition(":")[0]
    if role != spec.name and {role, spec.name} <= _NORMALIZATION_WEIGHTS:
        raise ModelFileError(
            f"The file has {array.name!r} in the place of the {spec.name} of {layer}. "
            "The weights were probably saved while other layers were frozen than the architecture says."
        )
