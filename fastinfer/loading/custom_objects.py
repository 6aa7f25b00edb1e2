"""Gathers the `custom_objects` for a model file from the modules that the user names."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from fastinfer.errors import FastInferError, InputError
from fastinfer.formats.keras.aliases import is_alias
from fastinfer.formats.keras.containers import open_contents
from fastinfer.formats.keras.releases import dicts_in
from fastinfer.formats.keras.settings import function_name, is_library_module
from fastinfer.loading.user_modules import import_named


def gather(modules: Sequence[str], model: Path) -> dict[str, Any]:
    objects: dict[str, Any] = {}
    owners: dict[str, str] = {}
    config = _config_of(model) if modules else None
    for module in modules:
        for name, value in _objects_of(import_named(module), module, config).items():
            if objects.setdefault(name, value) is not value and _mentions(config, name):
                raise InputError(f"--custom-objects: both {owners[name]} and {module} define {name!r}")
            owners[name] = module
    return objects


def _config_of(model: Path) -> Any:
    with suppress(FastInferError), ExitStack() as closer:  # `load` has the message
        return open_contents(model, closer).config
    return None


def _mentions(config: Any, name: str) -> bool:
    text = json.dumps(config, ensure_ascii=False)
    return f'"{name}"' in text or f'>{name}"' in text


def _objects_of(module: ModuleType, label: str, config: Any) -> Mapping[str, Any]:
    if (listed := vars(module).get("CUSTOM_OBJECTS")) is not None:
        if not (isinstance(listed, Mapping) and all(isinstance(name, str) for name in listed)):
            raise InputError(f"--custom-objects: CUSTOM_OBJECTS in {label} must be a dict with names as keys")
        return listed
    found: dict[str, Any] = {}
    for name, value in list(vars(module).items()):
        if not callable(value) or is_alias(value) or not _mentions(config, name):
            continue
        if inspect.isclass(value):
            found |= {name: value} if hasattr(value, "get_config") else {}
        elif _is_own_function(value) and _is_taken(name, config):
            print(
                f"fastinfer: the function {name} of {label} is not used, since that name means something "
                "else in the model. If it should be, list it in a dict CUSTOM_OBJECTS there",
                file=sys.stderr,
            )
        elif _is_own_function(value):
            found[name] = value
    return found


def _is_own_function(value: Any) -> bool:
    function = inspect.unwrap(getattr(value, "func", value))  # of a partial, a tf.function or a Numba kernel
    return inspect.isfunction(function) and not f"{function.__module__}.".startswith("fastinfer.")


def _is_taken(name: str, config: Any) -> bool:
    """Whether the file means something of Keras's by `name`, or a Lambda layer with another function."""
    from fastinfer.layers.activation.functions import ACTIVATIONS  # the compiler is slow to import
    from fastinfer.lowering import registry

    entries = list(dicts_in(config))
    functions = [
        x.get("module") for x in entries if x.get("class_name") == "function" and x["config"] == name
    ]
    lambdas = [x.get("config") for x in entries if x.get("class_name") == "Lambda"]
    named = [function_name(x) or "" for x in lambdas if isinstance(x, dict) and x.get("name") == name]
    return (
        (name in ACTIVATIONS and not functions)
        or registry.look_up(name) is not None
        or any(map(is_library_module, functions))
        or any(function.rpartition(">")[2] != name for function in named)
    )
