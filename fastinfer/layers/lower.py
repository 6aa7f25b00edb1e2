"""Walks a saved network, calling each layer's lowering, and returns the graph."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from fastinfer.errors import FastInferError, InputError, ModelFileError, UnsupportedError
from fastinfer.formats import (
    Call,
    Layer,
    Needs,
    Network,
    SavedModel,
    Source,
    WeightSpec,
    flatten,
    map_structure,
)
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph, label
from fastinfer.graph.tensor import DTYPES, Tensor
from fastinfer.layers import registry
from fastinfer.layers.call import LayerCall, Masked, title

_HALVES = ("float16", "bfloat16")
_TRAINING_ONLY_SUFFIXES = ("_initializer", "_regularizer", "_constraint")


@dataclass(frozen=True)
class Port:
    """An input or output as Keras shows it."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    inputs: (
        Any  # `Port`s in Keras's structure. Flattened, they match `graph.inputs`, unless there is `prepare`
    )
    outputs: Any  # likewise; a port's dtype may be narrower than its tensor's
    weights: list[WeightSpec]  # by the index of `Weight`
    needs: dict[Layer, Needs]
    results: dict[Layer, list[Port]]  # of the first call of each layer
    prepare: Callable[[list[NDArray[Any]]], list[NDArray[Any]]] | None = None  # turns text into numbers


def lower(
    saved: SavedModel, outputs: Sequence[str] | None = None, input_shape: tuple[int | None, ...] | None = None
) -> Lowered:
    """`outputs` names layers to return instead. `input_shape` is for a Sequential file that records none."""
    network = saved.network
    refuse_unsupported(network)
    walker = Walker(saved)
    ports = map_structure(lambda source: _input_port(source.call.layer, input_shape), network.inputs)
    fed = [walker.input(port) for port in flatten(ports)]
    returned = walker.walk(network, fed, training=False)
    if outputs is None:
        names = [source.call.layer.name for source in flatten(network.outputs)]
    else:
        chosen = [(name, result) for name in outputs for result in walker.results_of(name)]
        names, returned = [name for name, _ in chosen], [result for _, result in chosen]
    results = [_as_tensor(name, result) for name, result in zip(names, flatten(returned), strict=True)]
    described = iter([_port(name, result) for name, result in zip(names, results, strict=True)])
    graph = Graph(tuple(walker.inputs), tuple(x.value for x in results), tuple(walker.updates.values()))
    return Lowered(
        graph,
        ports,
        map_structure(lambda _: next(described), returned),
        walker.specs,
        dict(walker.needs),
        {
            layer: [_port(layer.name, x) for x in flatten(calls[0]) if isinstance(x.value, Tensor)]
            for layer, calls in walker.results.items()
        },
    )


def refuse_unsupported(network: Network) -> None:
    """Name every layer that has no lowering, all at once."""
    lines = []
    for layer in dict.fromkeys(_all_layers(network)):
        if not (isinstance(layer, Network) or layer.class_name == "InputLayer" or registry.find(layer)):
            built_in = registry.REFUSED.get(layer.class_name, "no such class is implemented")
            lines.append(f"{title(layer)}: {'it is a custom class' if layer.is_custom else built_in}")
    if lines:
        raise _listing(lines)


@dataclass
class Walker:
    """Everything that the lowerings of one model build up together."""

    saved: SavedModel
    inputs: list[Tensor] = field(default_factory=list)
    specs: list[WeightSpec] = field(default_factory=list)
    needs: dict[Layer, Needs] = field(default_factory=lambda: defaultdict(Needs))
    updates: dict[Tensor, Tensor] = field(default_factory=dict)
    results: dict[Layer, list[Any]] = field(default_factory=lambda: defaultdict(list))  # of each call
    noise_streams: int = 0
    _weights: dict[tuple[Layer, str, str], Tensor] = field(default_factory=dict)

    def input(self, port: Port) -> Masked:
        index = len(self.inputs)
        shape = [
            dims.BATCH if axis == 0 else dims.symbol(f"in{index}_{axis}") if size is None else size
            for axis, size in enumerate(port.shape)
        ]
        half = port.dtype if port.dtype in _HALVES else None
        if not shape or not (half or port.dtype in DTYPES):
            raise UnsupportedError(f"input {port.name!r}: {port.dtype}{list(port.shape)} is not supported")
        self.inputs.append(
            Tensor(p.Input(index), (), tuple(shape), "float32" if half else port.dtype, (port.name,))
        )
        return Masked(self.inputs[-1], half=half)

    def weight(self, layer: Layer, spec: WeightSpec, dtype: str) -> Tensor:
        key = (layer, spec.folder, spec.name)  # a shared layer asks once for each call
        if key not in self._weights:
            self._weights[key] = Tensor(p.Weight(len(self.specs)), (), spec.shape, dtype, (layer.name,))
            self.specs.append(spec)
            self.needs[layer].weights.append(spec)
        if self._weights[key].shape != spec.shape:
            raise ModelFileError(f"{title(layer)}: it is called on inputs of different sizes")
        return self._weights[key]

    def walk(self, network: Network, fed: Sequence[Masked], training: bool) -> Any:
        sources = flatten(network.inputs)
        if len(sources) != len(fed):
            raise ModelFileError(f"{title(network)}: it takes {len(sources)} inputs, and gets {len(fed)}")
        made: dict[Call, list[Masked]] = {}
        for source, x in zip(sources, fed, strict=True):
            made[source.call] = [x]
            self.results[source.call.layer].append(x)

        def resolve(item: Any) -> Any:
            if not isinstance(item, Source):
                return item
            if item.index >= len(made.get(item.call, ())):
                raise ModelFileError(f"{title(item.call.layer)}: it has no output number {item.index}")
            return made[item.call][item.index]

        for call in network.calls:
            if call.layer.class_name != "InputLayer":
                args, kwargs = map_structure(resolve, (call.args, call.kwargs))
                made[call] = flatten(self.apply(call.layer, args, kwargs, training))
        return map_structure(resolve, network.outputs)

    def apply(self, layer: Layer, args: Sequence[Any], kwargs: dict[str, Any], training: bool) -> Any:
        kwargs = dict(kwargs)
        own = kwargs.pop("training", None)
        training = training if own is None else bool(own)
        args = map_structure(lambda x: Masked(x) if isinstance(x, Tensor) else x, tuple(args))
        if isinstance(layer, Network):
            results = self.walk(layer, _nested_inputs(layer, args, kwargs), training)
        else:
            results = self._lower(layer, args, kwargs, training)
        self.results[layer].append(results)
        return results

    def _lower(self, layer: Layer, args: Sequence[Any], kwargs: dict[str, Any], training: bool) -> Any:
        entry = registry.find(layer)
        if entry is None:
            raise UnsupportedError(f"{title(layer)}: no such class is implemented")
        masks, keyword_masks = map_structure(
            lambda x: x.mask if isinstance(x, Masked) else None, (args, kwargs)
        )
        call = LayerCall(self, layer, masks, keyword_masks, training)
        if layer.config.get("quantization_mode"):
            raise call.unsupported(f"it is quantized ({layer.config['quantization_mode']})")
        is_raw = layer.is_operation or layer.class_name in _RAW_OPERATIONS

        def unwrap(item: Any) -> Any:
            x = item.value if isinstance(item, Masked) else item
            return call.floats(x) if isinstance(x, Tensor) and x.is_float and not is_raw else x

        values, keywords = map_structure(unwrap, (args, kwargs))
        parameters = inspect.signature(entry.lowering).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            keywords = _accepted(call, keywords, parameters)
        try:
            results = entry.lowering(call, *values, **keywords)
        except FastInferError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # A config is untrusted JSON, so a setting may have any type and any value.
            raise call.malformed(f"its settings or inputs make no sense: {error}") from error
        _refuse_unread_settings(call, entry)

        given = [x.half for x in flatten((args, kwargs)) if isinstance(x, Masked)]
        half = next(filter(None, given), None) if is_raw else call.policy if call.policy in _HALVES else None

        def wrap(result: Any) -> Masked:
            if not isinstance(result, Masked):
                result = Masked(result, call.mask if entry.passes_mask else None)
            label([x for x in (result.value, result.mask) if isinstance(x, Tensor)], (layer.name,))
            return Masked(result.value, result.mask, result.half or half)

        return map_structure(wrap, results)

    def results_of(self, name: str) -> list[Masked]:
        """The results of the layer with that name. A layer of the top model goes before nested ones."""
        top = [layer for layer in self.saved.network.layers if layer.name == name]
        calls = [call for layer in top or self.results if layer.name == name for call in self.results[layer]]
        if len(calls) != 1:
            problem = f"{len(calls)} calls of a layer have" if calls else "no layer has"
            raise InputError(f"outputs: {problem} the name {name!r}")
        return flatten(calls[0])


_RAW_OPERATIONS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")


def _accepted(call: LayerCall, keywords: dict[str, Any], parameters: Any) -> dict[str, Any]:
    """The keyword arguments that the lowering takes. Others must not matter."""
    for key, value in keywords.items():
        # A layer that has no use for a mask ignores it.
        if key not in parameters and key != "mask" and any(x is not None for x in flatten(value)):
            raise call.unsupported(f"the argument {key!r} is not implemented")
    return {key: value for key, value in keywords.items() if key in parameters}


def _refuse_unread_settings(call: LayerCall, entry: registry.Entry) -> None:
    known = call.keys_read | entry.ignores | {"dtype", "name", "trainable"}
    for key, value in call.layer.config.items():
        if key not in known and value is not None and not key.endswith(_TRAINING_ONLY_SUFFIXES):
            raise call.unsupported(f"the setting {key}={value!r} is not implemented")


def _nested_inputs(network: Network, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Masked]:
    """The arguments of a nested model, in the dtypes of its inputs."""
    given = flatten(args[0] if args else kwargs.get("inputs"))
    masks = flatten(kwargs.get("mask"))
    fed = []
    for i, (source, x) in enumerate(zip(flatten(network.inputs), given, strict=False)):
        if not isinstance(x, Masked):
            raise ModelFileError(f"{title(network)}: it is called on something that is no tensor")
        dtype = source.call.layer.config["dtype"]
        value = ops.cast(x.value, dtype) if isinstance(x.value, Tensor) and dtype in DTYPES else x.value
        explicit = masks[i] if i < len(masks) else None
        fed.append(Masked(value, explicit.value if isinstance(explicit, Masked) else x.mask, x.half))
    return fed + given[len(fed) :]


def _all_layers(layer: Layer) -> Iterator[Layer]:
    yield layer
    children = [*(layer.layers if isinstance(layer, Network) else ()), *flatten(layer.inner)]
    for child in (*children, *(x for x in layer.config.values() if isinstance(x, Layer))):
        yield from _all_layers(child)


def _listing(lines: list[str]) -> UnsupportedError:
    return UnsupportedError("\n  ".join(["the model has layers that fastinfer cannot run:", *lines]))


def _input_port(layer: Layer, fallback: tuple[int | None, ...] | None) -> Port:
    shape = layer.config["batch_shape"] or fallback
    if shape is None:
        raise ModelFileError(f"the file gives no shape for the input {layer.name!r}")
    return Port(layer.name, tuple(shape), layer.config["dtype"] or "float32")


def _as_tensor(name: str, result: Masked) -> Masked:
    if not isinstance(result.value, Tensor):
        raise UnsupportedError(f"the output {name!r} is not a tensor of numbers")
    return result


def _port(name: str, result: Masked) -> Port:
    x = result.value
    shape = tuple(dim if isinstance(dim, int) else None for dim in x.shape)
    return Port(name, shape, result.half if result.half and x.dtype == "float32" else x.dtype)
