"""TensorFlow 1's TensorArrays. Their "flow", which only orders the nodes there, holds the list here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fastinfer.formats.tensorflow.graph import Node
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.sizes import as_sizes, known_values
from fastinfer.layers.tensorflow import lists
from fastinfer.layers.tensorflow.kernels import kernel
from fastinfer.layers.tensorflow.lists import TensorList
from fastinfer.layers.tensorflow.scope import Scope
from fastinfer.layers.tensorflow.values import Refusal, fill_value

_NEUTRAL: dict[p.Primitive, int] = {p.Elementwise("add"): 0, p.Elementwise("multiply"): 1}


@dataclass(frozen=True, eq=False)
class _Handle:
    grows: bool


@kernel("TensorArrayV3")
def create(scope: Scope, node: Node, size: Tensor) -> list[Any]:
    shape = node.attributes.get("element_shape")
    shape = None if shape is None or None in shape else tuple(shape)
    elements = TensorList.new(as_sizes(scope.call, size), node.attributes["dtype"], shape)
    return [_Handle(node.attributes.get("dynamic_size", False)), elements]


@kernel("TensorArraySizeV3")
def size_of(scope: Scope, node: Node, handle: _Handle, flow: TensorList) -> Tensor:
    return lists.length(scope, node, flow)


@kernel("TensorArrayReadV3")
def read(scope: Scope, node: Node, handle: _Handle, index: Tensor, flow: TensorList) -> Tensor:
    return lists.get_item(scope, node, flow, index)


@kernel("TensorArrayWriteV3")
def write(scope: Scope, node: Node, handle: _Handle, index: Tensor, element: Tensor, flow: Any) -> Any:
    return lists.written(flow, index, element, handle.grows)


@kernel("TensorArrayScatterV3")
def scatter(scope: Scope, node: Node, handle: _Handle, indices: Tensor, x: Tensor, flow: Any) -> TensorList:
    _require_range(indices, x.shape[0])
    return lists.settled(scope, flow).with_run(0, x.shape[0], x, handle.grows)


@kernel("TensorArrayGatherV3")
def gather(scope: Scope, node: Node, handle: _Handle, indices: Tensor, flow: TensorList) -> Tensor:
    _require_range(indices, lists.settled(scope, flow).count)
    return flow.stack()


def _require_range(indices: Tensor, count: dims.Dim) -> None:
    x = indices
    while x.op == p.Elementwise("cast") or (x.op in _NEUTRAL and fill_value(x.inputs[1]) == _NEUTRAL[x.op]):
        x = x.inputs[0]
    is_range = x.op == p.Arange(0) or ((known := known_values(x)) and known == list(range(len(known))))
    if not is_range or indices.shape != (count,):
        raise Refusal("it is implemented only for all elements of a TensorArray, in order")
