"""Entries of `custom_objects` that give one of Keras's or TensorFlow's own objects another name.

They are applied to the config itself, so that a pickle needs neither them nor TensorFlow.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from fastinfer.formats.keras.releases import dicts_in
from fastinfer.formats.keras.settings import ACTIVATION_KEYS, is_library_module
from fastinfer.formats.writer import Writer


def is_alias(value: Any) -> bool:
    """Whether `value` is a function or class of Keras's or TensorFlow's."""
    module = str(getattr(value, "__module__", ""))
    is_library = is_library_module(module) or module.startswith("tensorflow_model_optimization.")
    return is_library and (inspect.isfunction(value) or inspect.isclass(value))


def function_entry(function: Any) -> dict[str, Any]:
    """A function as Keras 3 serialises it, with its module."""
    name = getattr(function, "__name__", type(function).__name__)
    return {"class_name": "function", "module": getattr(function, "__module__", None), "config": name}


def apply_aliases(custom_objects: Mapping[str, Any], document: Any, writer: Writer) -> None:
    """Renames in `document` what Keras would take from `custom_objects`."""
    aliases = {name: value for name, value in custom_objects.items() if is_alias(value)}
    for entry in dicts_in(document) if aliases else ():
        name, config, names_module = entry.get("class_name"), entry.get("config"), "module" in entry
        if not (isinstance(name, str) and isinstance(config, dict)):
            continue
        if inspect.isclass(aliases.get(name)) and not names_module and "layers" not in config:
            entry["class_name"] = aliases[name].__name__
        for key in ACTIVATION_KEYS:
            match config.get(key):
                case str() if names_module and writer.prefers_own_activations:
                    pass  # Keras 3 looks among its own first
                case str(function) | {"config": str(function)} if inspect.isfunction(aliases.get(function)):
                    config[key] = function_entry(aliases[function])
        match name, config.get("function"):
            case "Lambda", str(function) | {"config": str(function)} if function in aliases:
                config |= {"function": function_entry(aliases[function]), "function_type": None}
