"""A model that is all code, as a network of one layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fastinfer.formats.architecture import Call, Layer, Network, Source
from fastinfer.util.nest import flatten, map_structure

Declared = Mapping[str, tuple[str, tuple[int | None, ...]]]  # each input's dtype and shape, by its name


def network_around(layer: Layer, names: Any, declared: Declared) -> Network:
    """The layer's one argument is the inputs, in the structure of `names`."""

    def source(name: str) -> Source:
        dtype, shape = declared[name]
        return Source(Call(Layer(name, "InputLayer", {"batch_shape": tuple(shape), "dtype": dtype})))

    inputs = map_structure(source, names)
    calls = [*(each.call for each in flatten(inputs)), Call(layer, (inputs,))]
    return Network(
        layer.name,
        layer.class_name,
        {},
        layers=[call.layer for call in calls],
        calls=calls,
        inputs=inputs,
        outputs=Source(calls[-1], None),
        checks_input_shape=False,
        is_subclassed=True,
    )


def inputs_of(network: Network) -> tuple[Any, Declared]:
    """What `network_around` needs to make the same network again."""
    layers = [source.call.layer for source in flatten(network.inputs)]
    names = map_structure(lambda source: source.call.layer.name, network.inputs)
    return names, {x.name: (x.config["dtype"], x.config["batch_shape"]) for x in layers}
