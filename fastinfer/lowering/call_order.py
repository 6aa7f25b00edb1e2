"""The order in which Keras runs the calls of a network. It decides who still finds a mask that is removed."""

from __future__ import annotations

from fastinfer.formats import Call, Network
from fastinfer.formats.depths import call_depths
from fastinfer.lowering.support import needed_calls


def calls_in_keras_order(network: Network) -> list[Call]:
    """Those furthest from the outputs first. Calls that lead to no output come last."""
    depths = call_depths(network.outputs)
    unread = [call for call in needed_calls(network) if call not in depths]
    return sorted(depths, key=lambda call: -depths[call]) + unread
