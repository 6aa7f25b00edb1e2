"""Cuts a network down to what some of its layers need."""

from collections.abc import Collection
from dataclasses import replace

from fastinfer.formats.architecture import Layer, Network, Source
from fastinfer.util.nest import flatten


def part_for(network: Network, names: Collection[str]) -> Network:
    """A copy with only the calls that the layers with `names` need, and all the inputs."""
    return _part(network, _named(network, names))


def keep_only(network: Network, names: Collection[str]) -> set[Layer]:
    """Cuts `network` itself down to that part, nested models too, and gives the layers that are gone."""
    before = set(network.walk())
    _cut(network, _named(network, names))
    return before - set(network.walk())


def layers_read(network: Network) -> set[Layer]:
    """Those whose results some call takes."""
    return {each.layer for call in network.calls for each in call.reads}


def _named(network: Network, names: Collection[str]) -> set[Layer]:
    """As for `outputs=`, a layer of the top model hides nested ones of its name."""
    on_top = {layer.name: layer for layer in network.layers}
    return {x for x in network.walk() if x.name in names and on_top.get(x.name, x) is x}


def _part(network: Network, wanted: set[Layer]) -> Network:
    ends = [call for call in network.calls if not wanted.isdisjoint(call.layer.walk())]
    needed = {*ends, *(source.call for source in flatten(network.inputs))}
    for call in reversed(network.calls):
        needed.update(call.reads if call in needed else ())
    kept = {call.layer for call in needed}
    return replace(
        network,
        layers=[layer for layer in network.layers if layer in kept],
        calls=[call for call in network.calls if call in needed],
        outputs=[Source(call, None) for call in ends],
    )


def _cut(network: Network, wanted: set[Layer]) -> None:
    part = _part(network, wanted)
    network.layers, network.calls, network.outputs = part.layers, part.calls, part.outputs
    for layer in set(network.layers) - layers_read(network) - wanted:
        if isinstance(layer, Network):
            _cut(layer, wanted)
