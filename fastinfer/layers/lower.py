"""A saved model as a graph, with its inputs and outputs described as Keras shows them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fastinfer.errors import InputError, ModelFileError, UnsupportedError
from fastinfer.formats import Layer, Needs, SavedModel, WeightSpec, flatten, map_structure
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import ShapeError, Tensor, watching
from fastinfer.layers.budget import Budget
from fastinfer.layers.call import Masked
from fastinfer.layers.feeds import Port
from fastinfer.layers.support import refuse_unsupported
from fastinfer.layers.walker import Walker


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    inputs: Any  # `Port`s in Keras's structure. Flat, they match `graph.inputs` unless there is `prepare`
    outputs: Any  # likewise; a port's dtype may be narrower than its tensor's
    weights: list[WeightSpec]  # by the index of `Weight`
    needs: dict[Layer, Needs]
    results: dict[Layer, list[Port]]  # of the first call of each layer
    # For a model that reads text: from the flat list of its inputs to `graph.inputs`. Numbers pass unchecked.
    prepare: Callable[[Sequence[Any]], list[NDArray[Any]]] | None
    pads_to_longest: bool  # `prepare` has to see the batches that Keras would make


def lower(
    saved: SavedModel,
    outputs: Sequence[str] | None = None,
    input_shape: tuple[int | None, ...] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
) -> Lowered:
    """`outputs` names layers to return instead. `input_shape` is for a Sequential file that records none."""
    network = saved.network
    refuse_unsupported(saved, custom_objects or {})
    walker = Walker(saved, custom_objects or {})
    ports = map_structure(lambda source: _input_port(source.call.layer, input_shape), network.inputs)
    try:
        with watching(Budget().admit):
            fed = [walker.feeds.connect(port, position) for position, port in enumerate(flatten(ports))]
            returned = walker.walk(network, fed, training=False)
    except ShapeError as error:  # those within a layer have been given its name
        raise ModelFileError(f"the model's inputs make no sense: {error}") from error
    names = [source.call.layer.name for source in flatten(network.outputs)]
    if outputs is not None:
        names, returned = _chosen(walker, outputs)
    results = flatten(returned)
    described = iter([_port(name, result) for name, result in zip(names, results, strict=True)])
    return Lowered(
        Graph(tuple(walker.feeds.tensors), tuple(x.value for x in results), tuple(walker.updates.values())),
        ports,
        map_structure(lambda _: next(described), returned),
        walker.specs,
        dict(walker.needs),
        {
            layer: [_port(layer.name, x) for x in flatten(calls[0]) if isinstance(x.value, Tensor)]
            for layer, calls in walker.results.items()
        },
        walker.feeds.prepare(),
        walker.feeds.pads_to_longest,
    )


def _chosen(walker: Walker, outputs: Sequence[str]) -> tuple[list[str], list[Masked]]:
    """The results of the named layers, each with its name. A layer of the top model hides nested ones."""
    names, results = list[str](), list[Masked]()
    for name in outputs:
        layers = [layer for layer in walker.saved.network.layers if layer.name == name]
        layers = layers or [layer for layer in walker.results if layer.name == name]
        calls = [call for layer in layers for call in walker.results.get(layer, ())]
        if len(calls) != 1:
            problem = f"{len(calls)} calls of layers have" if calls else "no layer has"
            raise InputError(f"outputs: {problem} the name {name!r}")
        results += flatten(calls[0])
        names += [name] * (len(results) - len(names))
    return names, results


def _input_port(layer: Layer, fallback: tuple[int | None, ...] | None) -> Port:
    shape = layer.config["batch_shape"] or fallback
    if shape is None:
        raise ModelFileError(f"the file gives no shape for the input {layer.name!r}")
    return Port(layer.name, tuple(shape), layer.config["dtype"] or "float32")


def _port(name: str, result: Masked) -> Port:
    x = result.value
    if not isinstance(x, Tensor):
        raise UnsupportedError(f"the output {name!r} is not a tensor of numbers")
    shape = tuple(dim if isinstance(dim, int) else None for dim in x.shape)
    return Port(name, shape, result.half or x.dtype)
