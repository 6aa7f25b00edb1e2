"""Adding borders, and cutting them off."""

from __future__ import annotations

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.spatial import Space, cut, in_ranks
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer


@layer(*in_ranks("ZeroPadding{}"))
def zero_padding(call: LayerCall, x: Tensor) -> Tensor:
    widths = _widths(call, x, "padding")
    return ops.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.rank)])


@layer(*in_ranks("Cropping{}"))
def cropping(call: LayerCall, x: Tensor) -> Tensor:
    for axis, (before, after) in _widths(call, x, "cropping").items():
        x = ops.require(x, x.shape[axis], ">=", before + after + 1, "it crops the whole input away")
        x = cut(x, axis, before, x.shape[axis] - before - after)
    return x


def _widths(call: LayerCall, x: Tensor, key: str) -> dict[int, tuple[int, int]]:
    """The border before and after, for each spatial axis. One number stands for all that it could."""
    space, setting = Space.of(call), call.setting(key)
    sides = [setting] * space.rank if space.rank == 1 or isinstance(setting, int) else setting
    pairs = [(side, side) if isinstance(side, int) else side for side in sides]
    if not all(isinstance(width, int) and width >= 0 for pair in pairs for width in pair):
        raise call.unsupported(f"{key}={setting!r} has a width that is no natural number")
    return {axis: (before, after) for axis, (before, after) in zip(space.axes(x), pairs, strict=True)}
