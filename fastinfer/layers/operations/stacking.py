"""Operations that join tensors, or cut one into several."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.spatial import cut
from fastinfer.layers.operations.layout import with_size
from fastinfer.layers.operations.operands import promoted, tensor
from fastinfer.layers.operations.sizes import as_integers, as_sizes
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.budget import require_parts
from fastinfer.lowering.call import LayerCall, axis_list


@operation("concatenate concat concat_v2")
def concatenate(call: LayerCall, parts: Any, axis: Any = 0) -> Tensor:
    return ops.concat(promoted(call, *axis_list(parts)), as_integers(call, axis))


@operation("stack pack parallel_stack")
def stack(call: LayerCall, parts: Any, axis: int = 0) -> Tensor:
    if isinstance(parts, Tensor):
        raise call.unsupported("it is given one tensor, and not a list of them")
    return ops.stack(promoted(call, *axis_list(parts)), axis)


@operation("hstack")
def hstack(call: LayerCall, parts: list[Any]) -> Tensor:
    return concatenate(call, parts, min(tensor(parts[0]).rank - 1, 1))


@operation("vstack")
def vstack(call: LayerCall, parts: list[Any]) -> Tensor:
    if tensor(parts[0]).rank < 2:
        raise call.unsupported("Keras's backends disagree on how to stack vectors")
    return concatenate(call, parts, 0)


@operation("dstack")
def dstack(call: LayerCall, parts: list[Any]) -> Tensor:
    parts = [ops.reshape(x, (1, -1)) if x.rank < 2 else x for x in promoted(call, *parts)]
    return ops.concat([ops.expand_dims(x, 2) if x.rank == 2 else x for x in parts], 2)


@operation("column_stack")
def column_stack(call: LayerCall, parts: list[Any]) -> Tensor:
    return ops.concat([ops.expand_dims(x, 1) if x.rank == 1 else x for x in promoted(call, *parts)], 1)


@operation("append")
def append(call: LayerCall, x: Tensor, tail: Tensor, axis: int | None = None) -> Tensor:
    parts = [x, tail] if axis is not None else [ops.reshape(each, [-1]) for each in (x, tail)]
    return concatenate(call, parts, axis or 0)


@operation("unstack unpack")
def unstack(call: LayerCall, x: Tensor, num: int | None = None, axis: int = 0) -> list[Tensor]:
    return [ops.squeeze(part, axis) for part in split(call, x, as_integers(call, num or x.shape[axis]), axis)]


@operation("split split_v", indices_or_sections="sections", num_or_size_splits="sections", num_split="num")
def split(call: LayerCall, x: Tensor, sections: Any, axis: Any = 0, num: int | None = None) -> list[Tensor]:
    sections, axis = as_sizes(call, sections), as_integers(call, axis)
    length = x.shape[axis]
    if isinstance(sections, list) and call.writer.has_keras_ops:  # where to cut, not the parts' sizes
        return [ops.slice_axis(x, axis, start, stop) for start, stop in pairwise([None, *sections, None])]
    require_parts(len(sections) if isinstance(sections, list) else sections)
    sizes = sections if isinstance(sections, list) else [length // sections] * sections
    sizes = [length - sum(sizes) - 1 if size == -1 else size for size in sizes]
    x = ops.require(x, sum(sizes), "==", length, "the parts do not add up to the axis")
    parts = [ops.slice_axis(x, axis, start, stop) for start, stop in pairwise([0, *accumulate(sizes)])]
    return [with_size(part, axis, size) for part, size in zip(parts, sizes, strict=True)]


def _register_split(name: str, axis: int) -> None:
    @operation(name)
    def implementation(call: LayerCall, x: Tensor, indices_or_sections: Any) -> list[Tensor]:
        return split(call, x, indices_or_sections, min(axis, x.rank - 1))


for _axis, _name in enumerate(("vsplit", "hsplit", "dsplit")):
    _register_split(_name, _axis)


@operation("array_split")
def array_split(call: LayerCall, x: Tensor, indices_or_sections: int, axis: int = 0) -> list[Tensor]:
    """The first parts are one longer, if the axis does not divide evenly."""
    require_parts(indices_or_sections)
    size, longer = divmod(as_integers(call, x.shape[axis]), indices_or_sections)
    axis = ops.normal_axis(axis, x.rank)
    return [cut(x, axis, i * size + min(i, longer), size + (i < longer)) for i in range(indices_or_sections)]
