"""Which places of a network hold one and the same layer.

A config may repeat a layer that two nested models share, and only the weights of the file then tell. A
snapshot has to carry that knowledge along.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fastinfer.formats.architecture import Layer, Network

Step = tuple[str, str | int]  # ("network", a name), ("config", a key), or a role with a position
Place = tuple[Step, ...]


def shared_places(network: Network) -> list[tuple[Place, Place]]:
    """Each later place of a layer, with its first."""
    first: dict[Layer, Place] = {}
    pairs: list[tuple[Place, Place]] = []

    def visit(layer: Layer, place: Place) -> None:
        if layer in first:
            pairs.append((place, first[layer]))
            return
        first[layer] = place
        for step, child in _children(layer):
            visit(child, (*place, step))

    visit(network, ())
    return pairs


def share(network: Network, pairs: Iterable[tuple[Place, Place]]) -> None:
    """Makes a network that has just been read from its config agree with `shared_places`."""
    for place, first in pairs:
        parent, copy, original = (_at(network, each) for each in (place[:-1], place, first))
        kind, key = place[-1]
        if isinstance(parent, Network):
            parent.layers = [original if x is copy else x for x in parent.layers]
            for call in parent.calls:
                call.layer = original if call.layer is copy else call.layer
        elif isinstance(key, str):
            parent.config[key] = original
        else:
            parent.inner[kind][key] = original


def _children(layer: Layer) -> Iterator[tuple[Step, Layer]]:
    """A model's layers go by name, since some may have been cut away."""
    if isinstance(layer, Network):
        yield from ((("network", x.name), x) for x in layer.layers)
    yield from (((role, i), x) for role, inner in layer.inner.items() for i, x in enumerate(inner))
    yield from ((("config", key), x) for key, x in layer.config.items() if isinstance(x, Layer))


def _at(layer: Layer, place: Place) -> Layer:
    for step in place:
        layer = next(child for each, child in _children(layer) if each == step)
    return layer
