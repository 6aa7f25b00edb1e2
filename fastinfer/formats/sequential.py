"""The wiring of a Sequential model: a chain of calls, from an input that the file may only hint at."""

from typing import Any

from fastinfer.formats import settings
from fastinfer.formats.architecture import Call, Layer, Network, Source
from fastinfer.formats.json_values import decode, malformed
from fastinfer.formats.structure import flatten, map_structure


def wire_sequential(
    network: Network, layers: list[Layer], first_entry: dict[str, Any], model_entry: dict[str, Any]
) -> None:
    first = layers[0]
    if first.class_name == "InputLayer" and not first.is_custom:
        network.inputs = _add_input(network, first)
        layers = layers[1:]
    elif isinstance(first, Network) and _has_known_inputs(first):
        network.inputs = map_structure(lambda source: _add_input(network, source.call.layer), first.inputs)
    else:
        network.inputs = _add_input(network, _implied_input(first, first_entry, model_entry))
    _add_chain(network, layers, network.inputs)


def wire_branches(network: Network, branches: list[Layer], layers: list[Layer]) -> None:
    """Keras 1 let a Sequential start by merging whole models, and stored their layers as its own."""
    network.inputs, merged = [], []
    for branch in branches:
        if not isinstance(branch, Network):
            raise malformed(f"model {network.name!r} starts by merging {branch}, which is not a model")
        network.layers += branch.layers
        network.calls += branch.calls
        network.inputs += flatten(branch.inputs)
        merged.append(branch.outputs)
    network.is_sequential = False
    _add_chain(network, layers, merged)


def _has_known_inputs(network: Network) -> bool:
    return all(source.call.layer.config["batch_shape"] is not None for source in flatten(network.inputs))


def _add_input(network: Network, layer: Layer) -> Source:
    call = Call(Layer(layer.name, "InputLayer", dict(layer.config)))
    network.layers.append(call.layer)
    network.calls.append(call)
    return Source(call)


def _add_chain(network: Network, layers: list[Layer], value: Any) -> None:
    for layer in layers:
        if layer.class_name == "InputLayer" and not layer.is_custom:
            continue  # past the start it hands its input on
        network.layers.append(layer)
        network.calls.append(Call(layer, (value,)))
        value = _results(network.calls[-1])
    network.layers = list(dict.fromkeys(network.layers))
    network.outputs = value


def _results(call: Call) -> Any:
    if not isinstance(call.layer, Network):
        return Source(call)
    indices = iter(range(len(flatten(call.layer.outputs))))
    return map_structure(lambda _: Source(call, next(indices)), call.layer.outputs)


def _implied_input(first: Layer, first_entry: dict[str, Any], model_entry: dict[str, Any]) -> Layer:
    shape: Any
    dtype = None
    match first_entry.get("config"):
        case {"batch_input_shape": shape, **config} if shape is not None:
            # Keras gave such an input the dtype of the layer's weights.
            dtype = settings.dtype_policy(config.get("input_dtype", config.get("dtype")))[0]
            dtype = "float32" if dtype and dtype.startswith("mixed_") else dtype
        case _:
            shape = _built_shape(model_entry) or _built_shape(first_entry)
    shape = settings.batch_shape(decode(shape), f"the input shape of {first}")
    return Layer(f"{first.name}_input", "InputLayer", {"batch_shape": shape, "dtype": dtype})


def _built_shape(entry: dict[str, Any]) -> list[Any] | None:
    """The shape that a model or layer was built on, if that was the shape of a single tensor."""
    for holder, key in (("config", "build_input_shape"), ("build_config", "input_shape")):
        if isinstance(entry.get(holder), dict):
            match decode(entry[holder].get(key)):
                case [None | int(), *_] as shape:
                    return list(shape)
    return None
