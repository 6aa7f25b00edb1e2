"""The wiring of a Sequential model: a chain of calls, from an input that the file may only hint at."""

from typing import Any

from fastinfer.formats.architecture import Call, Layer, Network, Source
from fastinfer.formats.json_values import decode, malformed
from fastinfer.formats.keras import settings
from fastinfer.formats.keras.feature_inputs import feature_inputs
from fastinfer.formats.keras.policies import read_policy
from fastinfer.formats.writer import Writer
from fastinfer.util.nest import flatten, map_structure


def wire_sequential(
    network: Network,
    layers: list[Layer],
    first_entry: dict[str, Any],
    model_entry: dict[str, Any],
    writer: Writer,
) -> None:
    first, is_declared = layers[0], True
    if first.class_name == "InputLayer" and not first.is_custom:
        network.inputs = _add_input(network, first)
        layers = layers[1:]
    elif first.class_name == "DenseFeatures" and not first.is_custom:
        network.inputs = map_structure(lambda x: _add_input(network, x), feature_inputs(first, first_entry))
    elif isinstance(first, Network) and _has_known_inputs(first):
        network.inputs = map_structure(lambda source: _add_input(network, source.call.layer), first.inputs)
    elif (declared := _declared_input(first, first_entry)) is not None:
        network.inputs = _add_input(network, declared)
    else:
        shapes = _built_shapes(model_entry) or _built_shapes(first_entry)
        inputs, is_declared = _built_inputs(shapes, f"{first.name}_input"), False
        network.inputs = map_structure(lambda layer: _add_input(network, layer), inputs)
    is_declared = is_declared and not model_entry.get("is_built_by_call")  # see `live.py`
    network.checks_input_shape = is_declared and writer.sequential_checks_input_shape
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
        value = Source(network.calls[-1], None)
    network.layers = list(dict.fromkeys(network.layers))
    network.outputs = value


def _declared_input(first: Layer, entry: dict[str, Any]) -> Layer | None:
    match entry.get("config"):
        case {"batch_input_shape": shape, **config} if shape is not None:
            # Keras gave such an input the dtype of the layer's weights.
            dtype = read_policy(config.get("input_dtype", config.get("dtype"))).name
            dtype = "float32" if dtype and dtype.startswith("mixed_") else dtype
            return _input_layer(f"{first.name}_input", decode(shape), dtype)
    return None


def _built_shapes(entry: dict[str, Any]) -> Any:
    """The shape that a model or layer was built on, or a list or dict of them."""
    for holder, key in (("config", "build_input_shape"), ("build_config", "input_shape")):
        if isinstance(entry.get(holder), dict) and (shapes := decode(entry[holder].get(key))):
            return shapes
    return None


def _built_inputs(shapes: Any, name: str) -> Any:
    """An input layer for each of `shapes`, in their structure."""
    match shapes:
        case dict() if shapes:
            return {key: _built_inputs(shape, key) for key, shape in shapes.items()}
        case [list() | tuple() | dict(), *_]:
            return [_built_inputs(shape, f"{name}_{i}") for i, shape in enumerate(shapes, 1)]
    return _input_layer(name, shapes, None)


def _input_layer(name: str, shape: Any, dtype: str | None) -> Layer:
    sizes = settings.batch_shape(shape, f"the shape of input {name!r}")
    return Layer(name, "InputLayer", {"batch_shape": sizes, "dtype": dtype})
