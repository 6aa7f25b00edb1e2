"""TensorLists, which are what a `tf.TensorArray` is made of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from fastinfer.formats.tensorflow.graph import Node
from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.spatial import cut
from fastinfer.layers.operations.sizes import as_sizes, whole_size
from fastinfer.layers.tensorflow.kernels import kernel
from fastinfer.layers.tensorflow.scope import Scope
from fastinfer.layers.tensorflow.steps import pick
from fastinfer.layers.tensorflow.values import Refusal
from fastinfer.lowering.dtypes import HALVES


@dataclass(frozen=True, eq=False)
class TensorList:
    """Its elements are those of `items`, and else those of `stacked`, and else zeros."""

    count: Dim
    dtype: str
    shape: Shape | None  # of an element, if it is known yet
    stacked: Tensor | None = None  # the first elements, along axis 0
    items: Mapping[int, Tensor] = field(default_factory=dict)

    @staticmethod
    def new(count: Dim, dtype: str, shape: Shape | None) -> TensorList:
        return TensorList(count, "float32" if dtype in HALVES else dtype, shape)

    def part(self, start: Dim, stop: Dim) -> list[Tensor]:
        """Tensors that make up these elements when joined along axis 0, leaving `items` aside."""
        if self.shape is None:
            raise Refusal("it reads a TensorArray whose elements have no known shape")
        held = 0 if self.stacked is None else self.stacked.shape[0]
        middle = stop if held == self.count else dims.minimum(dims.maximum(start, held), stop)
        parts = (
            [] if self.stacked is None or middle == start else [cut(self.stacked, 0, start, middle - start)]
        )
        return parts if middle == stop else [*parts, ops.full((stop - middle, *self.shape), 0, self.dtype)]

    def stack(self) -> Tensor:
        parts: list[Tensor] = []
        for last, i in pairwise([-1, *sorted(self.items)]):
            parts += [*self.part(last + 1, i), _alone(self.items[i])]
        parts += self.part(max(self.items, default=-1) + 1, self.count)
        return _joined(parts or [ops.full((0, *(self.shape or ())), 0, self.dtype)], self.count)

    @property
    def is_new(self) -> bool:
        return self.stacked is None and not self.items

    def with_item(self, i: Dim, element: Tensor, grows: bool) -> TensorList:
        if not isinstance(i, int):
            return self.with_run(i, 1, _alone(element), grows)
        ready = self._ready_for(element.shape, i + 1, grows)
        return replace(ready, items={**self.items, i: ready._inside(element, i, i + 1)})

    def with_run(self, start: Dim, count: Dim, elements: Tensor, grows: bool) -> TensorList:
        """This list with `count` elements from `start` on, which are given along axis 0."""
        old = self._ready_for(elements.shape[1:], start + count, grows)
        old = replace(old, stacked=old.stack(), items={}) if old.items else old
        run = old._inside(elements, start, start + count)
        parts = [*old.part(0, start), run, *old.part(start + count, old.count)]
        return replace(old, stacked=_joined(parts, old.count))

    def _ready_for(self, shape: Shape, stop: Dim, grows: bool) -> TensorList:
        count = dims.maximum(self.count, stop) if grows else self.count
        return replace(self, count=count, shape=shape if self.is_new else self.shape)

    def _inside(self, x: Tensor, start: Dim, stop: Dim) -> Tensor:
        message = "it writes outside a TensorArray"
        return ops.require(ops.require(x, start, ">=", 0, message), self.count, ">=", stop, message)


@dataclass(frozen=True, eq=False)
class Recording:
    """A list that the body of a scan writes, once in each step."""

    before: TensorList
    index: Tensor | None = None
    element: Tensor | None = None
    grows: bool = False


def _alone(element: Tensor) -> Tensor:
    """A stack of one element. As a view, it merges with the views that put the batch in front again."""
    return ops.move_axis(ops.expand_dims(element, 1), 1, 0) if element.rank else ops.expand_dims(element, 0)


def _joined(parts: list[Tensor], count: Dim) -> Tensor:
    """The parts along axis 0. They are joined with the batch in front, where its rows stay independent."""
    if len(parts) == 1:
        whole = parts[0]
    elif parts[0].rank > 1:
        whole = ops.move_axis(ops.concat([ops.move_axis(x, 0, 1) for x in parts], 1), 1, 0)
    else:
        whole = ops.concat(parts, 0)
    return ops.reshape(whole, (count, *whole.shape[1:]))


def settled(scope: Scope, given: TensorList | Recording, element_shape: Tensor | None = None) -> TensorList:
    if not isinstance(given, TensorList):
        raise Refusal("a loop reads a TensorArray that it also writes")
    if given.shape is None and element_shape is not None:
        return replace(given, shape=_element_shape(scope, element_shape))
    return given


def _element_shape(scope: Scope, shape: Tensor) -> Shape | None:
    sizes = as_sizes(scope.call, shape)
    return tuple(sizes) if isinstance(sizes, list) and -1 not in sizes else None


@kernel("TensorListReserve")
def reserve(scope: Scope, node: Node, element_shape: Tensor, count: Tensor) -> TensorList:
    shape = _element_shape(scope, element_shape)
    return TensorList.new(as_sizes(scope.call, count), node.attributes["element_dtype"], shape)


@kernel("TensorListFromTensor")
def unstack(scope: Scope, node: Node, x: Any, element_shape: Tensor) -> TensorList:
    return TensorList(_real(x).shape[0], x.dtype, x.shape[1:], x)


@kernel("TensorListStack")
def stack(scope: Scope, node: Node, elements: TensorList, element_shape: Tensor) -> Tensor:
    return settled(scope, elements, element_shape).stack()


@kernel("TensorListConcatV2")
def concatenate(
    scope: Scope, node: Node, elements: TensorList, element_shape: Tensor, leading_sizes: Tensor
) -> list[Tensor]:
    whole = settled(scope, elements, element_shape).stack()
    count, length, *rest = whole.shape
    lengths = ops.broadcast_to(ops.cast(length, "int64"), (count,))
    return [ops.reshape(whole, (count * length, *rest)), lengths]


@kernel("TensorListLength")
def length(scope: Scope, node: Node, elements: TensorList) -> Tensor:
    return ops.cast(settled(scope, elements).count, "int32")


@kernel("TensorListGetItem")
def get_item(
    scope: Scope, node: Node, elements: TensorList, index: Tensor, element_shape: Tensor | None = None
) -> Tensor:
    elements, i = settled(scope, elements, element_shape), whole_size(index)
    if isinstance(i, int) and i in elements.items:
        return elements.items[i]
    return pick(scope, elements.stack(), 0, index)


@kernel("TensorListSetItem")
def set_item(scope: Scope, node: Node, elements: Any, index: Tensor, element: Any) -> TensorList | Recording:
    return written(elements, index, element, node.attributes.get("resize_if_index_out_of_bounds", False))


def written(
    elements: TensorList | Recording, index: Tensor, element: Any, grows: bool
) -> TensorList | Recording:
    if isinstance(elements, Recording):
        if elements.index is not None:
            raise Refusal("a loop writes to one TensorArray twice in a step")
        return Recording(elements.before, index, _real(element), grows)
    if (i := whole_size(index)) is None:
        raise Refusal("it writes to a TensorArray at a position that depends on values")
    return elements.with_item(i, _real(element), grows)


def _real(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise Refusal("a TensorArray is implemented only for real numbers")
    return x
