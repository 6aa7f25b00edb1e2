"""The order in which Keras runs the calls of a network. It decides who still finds a mask that is removed."""

from __future__ import annotations

from fastinfer.formats import Call, Layer, Network, flatten
from fastinfer.layers.support import needed_calls


def calls_in_keras_order(network: Network) -> list[Call]:
    """Those furthest from the outputs first. Calls that lead to no output come last."""
    depths: dict[Call, int] = {}  # of equal depths, the one entered first runs first
    layer_depths: dict[Layer, int] = {}
    for call in reversed(_depth_first(network)):
        depth = max(depths.get(call, 0), layer_depths.get(call.layer, 0))
        depths[call] = layer_depths[call.layer] = depth
        for read in call.reads:
            depths[read] = max(depths.get(read, 0), depth + 1)
    unread = [call for call in needed_calls(network) if call not in depths]
    return sorted(depths, key=lambda call: -depths[call]) + unread


def _depth_first(network: Network) -> list[Call]:
    """From the outputs, each call after those that it reads."""
    done: dict[Call, None] = {}
    pending = [source.call for source in reversed(flatten(network.outputs))]
    while pending:
        if missing := [read for read in pending[-1].reads if read not in done]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)
