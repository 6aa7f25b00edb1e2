"""How Keras orders the calls and the layers of a functional model: by their distance from its outputs."""

from collections.abc import Callable
from typing import Any

from fastinfer.formats.architecture import Call, Layer
from fastinfer.util.nest import flatten


def call_depths(outputs: Any) -> dict[Call, int]:
    """The depth of each call that `outputs` need. Of equal depths, the one listed first runs first."""
    depths: dict[Call, int] = {}
    layer_depths: dict[Layer, int] = {}
    for call in reversed(_depth_first(outputs)):
        depth = max(depths.get(call, 0), layer_depths.get(call.layer, 0))
        depths[call] = layer_depths[call.layer] = depth
        for read in call.reads:
            depths[read] = max(depths.get(read, 0), depth + 1)
    return depths


def layers_in_config_order(outputs: Any) -> list[Layer]:
    """The deepest first, and of equal depths the one that a walk from `outputs` meets first."""
    depths: dict[Layer, int] = {}
    _depth_first(outputs, lambda call: depths.setdefault(call.layer, 0))
    for call, depth in call_depths(outputs).items():
        depths[call.layer] = max(depths[call.layer], depth)
    return sorted(depths, key=lambda layer: -depths[layer])


def _depth_first(outputs: Any, meet: Callable[[Call], object] = id) -> list[Call]:
    """Each call after those that it reads."""
    done: dict[Call, None] = {}
    pending = [source.call for source in reversed(flatten(outputs))]
    while pending:
        meet(pending[-1])
        if missing := [read for read in pending[-1].reads if read not in done]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)
