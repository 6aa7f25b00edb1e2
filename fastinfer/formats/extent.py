"""How large a model is once every nested model is written out at each of its uses.

Sharing lets a tiny file describe an astronomical graph: forty models that each call the next one twice.
"""

from typing import NamedTuple

from fastinfer.formats import limits
from fastinfer.formats.architecture import Layer, Network
from fastinfer.util.nest import flatten


class Extent(NamedTuple):
    nodes: int
    levels: int


def measure(layer: Layer, known: dict[Layer, Extent], level: int = 1) -> Extent:
    """Refuses a layer that is too large or too deep. `known` remembers the layers already measured."""
    limits.enforce("MAX_NESTING", level, "The nesting of layers")
    if layer not in known:
        children = [measure(child, known, level + 1) for child in layer.children()]
        nodes = sum(child.nodes for child in children)
        if isinstance(layer, Network):
            calls = sum(known[call.layer].nodes for call in layer.calls)
            nodes = max(nodes, calls, len(flatten(layer.outputs)))
        extent = Extent(1 + nodes, 1 + max((child.levels for child in children), default=0))
        limits.enforce("MAX_NODES", extent.nodes, "The number of layer calls")
        limits.enforce("MAX_NESTING", extent.levels, "The nesting of layers")
        known[layer] = extent
    return known[layer]
