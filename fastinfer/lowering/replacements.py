"""Which entry of `custom_objects` stands for which layer or activation."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from fastinfer.formats import FunctionName, Layer, Network
from fastinfer.formats.keras.aliases import is_alias
from fastinfer.formats.keras.settings import ACTIVATION_KEYS, function_name


def traced_earlier() -> None:
    """Takes the place of a function in `custom_objects` once a pickle has kept only its traces."""


def in_use(network: Network, custom_objects: Mapping[str, Any], traced: Collection[Layer]) -> dict[str, Any]:
    """Without the entries that the model never names, and the aliases, which are in its config by now."""
    names = set()
    for layer in set(network.walk()).difference(traced):
        names |= {*_names_of(layer)}
        names |= {x for key in ACTIVATION_KEYS for x in _spellings(layer.config.get(key))}
    return {name: value for name, value in custom_objects.items() if name in names and not is_alias(value)}


def replacement(layer: Layer, custom_objects: Mapping[str, Any]) -> Any:
    return next((custom_objects[name] for name in _names_of(layer) if name in custom_objects), None)


def activation_for(name: object, custom_objects: Mapping[str, Any]) -> Any:
    return next((custom_objects[each] for each in _spellings(name) if each in custom_objects), None)


def _names_of(layer: Layer) -> list[str]:
    if isinstance(layer, Network) or layer.is_operation or layer.class_name == "InputLayer":
        return []
    if layer.class_name == "Lambda":
        return [layer.name, *_spellings(function_name(layer.config))]
    return _spellings(layer.class_name)


def _spellings(name: object) -> list[str]:
    """A registered name is "package>name"."""
    name = name.name if isinstance(name, FunctionName) else name
    return [name, name.rpartition(">")[2]] if isinstance(name, str) else []


def example(layer: Layer, activation: object = None, shapes: list[tuple[int, ...]] | None = None) -> str:
    """Code to fill in. The names come from the file, so they appear only as literals."""
    name = (
        _spellings(activation)[1]
        if activation
        else _names_of(layer)[0 if layer.class_name == "Lambda" else 1]
    )
    lines = ["def replacement(x):"] if activation else ["def replacement(x, config, weights):"]
    if not activation and layer.class_name != "Lambda":
        lines.append(f"    # config has {[key for key in layer.config if key != 'dtype']}")
    if shapes:
        lines.append(f"    # weights have the shapes {shapes}")
    lines += ["    return ...  # with operators and fastinfer.ops"]
    lines += [f"fastinfer.load(path, custom_objects={{{name!r}: replacement}})"]
    return "\n".join(f"    {line}" for line in lines)
