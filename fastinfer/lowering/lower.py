"""A saved model as a graph, with its inputs and outputs described as Keras shows them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fastinfer.errors import InputError, ModelFileError, UnsupportedError
from fastinfer.formats import Layer, ModelFile, Needs, Network, Source, WeightKey
from fastinfer.formats.subnetwork import layers_read, part_for
from fastinfer.graph.graph import Graph
from fastinfer.graph.ops.annotations import annotating
from fastinfer.graph.tensor import ShapeError, Tensor, watching
from fastinfer.lowering.budget import Budget
from fastinfer.lowering.call import Masked
from fastinfer.lowering.feeds import Port, only_row
from fastinfer.lowering.releases import lower_for_each_release
from fastinfer.lowering.support import refuse_unsupported
from fastinfer.lowering.walker import Walker
from fastinfer.util.nest import flatten, map_dicts, map_structure
from fastinfer.util.record import Record


class Derivative(NamedTuple):
    """One call of `model.jacobian` or `model.gradient`."""

    kind: str
    wrt: tuple[str, ...] | None


class Request(Record):
    """What a caller asks of a model. Inputs go by their position in its flattened inputs."""

    outputs: Sequence[str] | None = None  # the names of layers to return instead of the model's outputs
    custom_objects: Mapping[str, Any] = field(default_factory=dict)
    input_shapes: Mapping[int, tuple[int | None, ...]] = field(default_factory=dict)  # in place of the file's
    input_dtypes: Mapping[int, str] = field(default_factory=dict)  # likewise
    # For a stream: the lengths that the inputs were declared with. Its state is not the layers' to keep.
    streamed_lengths: frozenset[int | None] = frozenset()
    absent: frozenset[int] = frozenset()  # the inputs that are left out. The others then make a flat list
    derivatives: tuple[Derivative, ...] = ()  # each is of the model that those before it make
    training: bool = False
    in_float64: bool = False  # whatever floats the model has


_AS_SAVED = Request()


class Lowered(Record):
    graph: Graph
    inputs: Any  # `Port`s in Keras's structure. Flat, they match `graph.inputs` unless there is `prepare`
    outputs: Any  # likewise; a port's dtype may be narrower than its tensor's
    weights: list[WeightKey]  # by the index of `Weight`
    needs: dict[Layer, Needs]
    results: dict[Layer, list[Port]]  # of the first call of each layer
    # For a model that reads text: from the flat list of its inputs to `graph.inputs`. Numbers pass unchecked.
    prepare: Callable[[Sequence[Any]], list[NDArray[Any]]] | None
    pads_to_longest: bool  # `prepare` has to see the batches that Keras would make
    first_states: dict[int, NDArray[Any]]  # by the index of `State`, for those that do not start as zeros


def lower(saved: ModelFile, request: Request = _AS_SAVED) -> Lowered:
    refuse_unsupported(saved, request.custom_objects)
    lowered = lower_for_each_release(saved, lambda each: _lower(each, request))
    return _in_float64(lowered) if request.in_float64 else lowered


def _in_float64(lowered: Lowered) -> Lowered:
    from fastinfer.passes.widen import widened

    inputs, outputs = (
        map_structure(lambda port: replace(port, dtype="float64") if "float" in port.dtype else port, ports)
        for ports in (lowered.inputs, lowered.outputs)
    )
    return replace(lowered, graph=widened(lowered.graph), inputs=inputs, outputs=outputs)


def optional_inputs(network: Network, outputs: Sequence[str] | None) -> set[int]:
    """The positions of the inputs that are declared optional, or that `outputs` do not read."""
    layers, part = [source.call.layer for source in flatten(network.inputs)], part_for(network, outputs or ())
    needed = layers_read(part) | {source.call.layer for source in part.outputs} if outputs else set(layers)
    return {i for i, layer in enumerate(layers) if layer.config.get("optional") or layer not in needed}


def _lower(saved: ModelFile, request: Request) -> Lowered:
    network, outputs, whole = saved.network, request.outputs, saved.code.whole
    if whole and request.training:
        raise UnsupportedError("training=True needs the model's layers, and this is one saved function")
    watched = [name for each in request.derivatives for name in each.wrt or ()]
    walker = Walker(saved, request.custom_objects, request.streamed_lengths, [*(outputs or ()), *watched])
    layers = [source.call.layer for source in flatten(network.inputs)]
    given = {
        i: _input_port(layer, request.input_shapes.get(i), request.input_dtypes.get(i))
        for i, layer in enumerate(layers)
        if i not in request.absent
    }
    remaining = iter(given.values())
    ports = list(remaining) if request.absent else map_structure(lambda _: next(remaining), network.inputs)
    try:
        with watching(Budget().admit), annotating(bool(request.derivatives)):
            fed = connected = {
                i: walker.feeds.connect(port, position) for position, (i, port) in enumerate(given.items())
            }
            if whole and whole.takes_one_row([port.shape for port in given.values()]):
                fed = {i: only_row(given[i], x) for i, x in fed.items()}
            walked = part_for(network, outputs) if outputs and request.absent else network
            returned = walker.walk(walked, [*map(fed.get, range(len(layers)))], request.training)
    except ShapeError as error:  # those within a layer have been given its name
        raise ModelFileError(f"the model's inputs make no sense: {error}") from error
    if outputs is None:
        returned = map_dicts(dict, returned)  # callers get plain dicts, which go by their sorted keys
        names = _output_names(map_dicts(dict, network.outputs), len(flatten(returned)))
        names = whole.output_names if whole else names
    else:
        names, returned = _chosen(walker, outputs, "outputs")
    results = flatten(returned)
    described = iter([_port(name, result) for name, result in zip(names, results, strict=True)])
    lowered = Lowered(
        Graph(tuple(walker.feeds.tensors), tuple(x.value for x in results), tuple(walker.updates.values())),
        ports,
        map_structure(lambda _: next(described), returned),
        list(walker.weights),
        dict(walker.needs),
        {
            layer: [_port(layer.name, x) for x in flatten(calls[0]) if x and isinstance(x.value, Tensor)]
            for layer, calls in walker.results.items()
        },
        walker.feeds.prepare(),
        walker.feeds.pads_to_longest,
        walker.feeds.first_states,
    )
    if not request.derivatives:
        return lowered
    from fastinfer.lowering.derivatives import derived

    names = [name for name in watched if any(layer.name == name for layer in walker.results)]
    of_layers = {
        name: [
            (_port(name, x), x.value)
            for x in _chosen(walker, [name], "wrt")[1]
            if x and isinstance(x.value, Tensor)
        ]
        for name in names
    }
    return derived(lowered, request.derivatives, walker.feeds, list(connected.values()), of_layers)


def _output_names(outputs: Any, count: int) -> list[str]:
    sources = [outputs] * count if isinstance(outputs, Source) else flatten(outputs)
    return [source.call.layer.name for source in sources]


def _chosen(walker: Walker, outputs: Sequence[str], option: str) -> tuple[list[str], list[Masked]]:
    """The results of the named layers, each with its name. A layer of the top model hides nested ones."""
    names, results = list[str](), list[Masked]()
    for name in outputs:
        layers = [layer for layer in walker.saved.network.layers if layer.name == name]
        layers = layers or [layer for layer in walker.results if layer.name == name]
        calls = [call for layer in layers for call in walker.results.get(layer, ())]
        if len(calls) != 1:
            problem = f"{len(calls)} calls of layers have" if calls else "no layer has"
            raise InputError(f"{option}: {problem} the name {name!r}")
        results += flatten(calls[0])
        names += [name] * (len(results) - len(names))
    return names, results


def _input_port(layer: Layer, chosen: tuple[int | None, ...] | None, dtype: str | None) -> Port:
    shape = chosen or layer.config["batch_shape"]
    if shape is None:
        raise ModelFileError(f"the file gives no shape for the input {layer.name!r}")
    return Port(layer.name, tuple(shape), dtype or layer.config["dtype"] or "float32")


def _port(name: str, result: Masked | None) -> Port:
    if result is None or not isinstance(x := result.value, Tensor):
        raise UnsupportedError(f"the output {name!r} is not a tensor of numbers")
    shape = tuple(dim if isinstance(dim, int) else None for dim in x.shape)
    return Port(name, shape, result.half or x.dtype)
