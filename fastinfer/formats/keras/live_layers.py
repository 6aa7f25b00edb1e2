"""Tells Keras's own live layers from those that run code of the user's, without importing Keras."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from fastinfer.formats.keras.aliases import is_alias
from fastinfer.formats.keras.namesakes import is_keras_module
from fastinfer.formats.keras.settings import ACTIVATION_KEYS, TRAINING_ONLY_SUFFIXES, is_library_module

_GRAPH_METHODS = ("call", "__call__", "compute_mask")
_MISSING: Any = object()


def keras_of(layer: Any) -> Any:
    """The package that a layer or its class belongs to: `keras` or `tf_keras`."""
    classes = (layer if isinstance(layer, type) else type(layer)).__mro__
    module = next(each.__module__ for each in classes if is_keras_module(each.__module__))
    return sys.modules[module.partition(".")[0]]


def is_keras_class(layer: Any) -> bool:
    module = type(layer).__module__
    return is_keras_module(module) or module.startswith("tensorflow_model_optimization.")


def is_graph(layer: Any) -> bool:
    """Whether it is a functional or Sequential model, or of a subclass that runs its layers as they do."""
    own = type(layer)
    base = next((x for x in own.__mro__ if is_keras_module(x.__module__)), object)
    if base.__name__ not in ("Functional", "Sequential") or "call" in vars(layer):
        return False
    if base.__name__ == "Sequential" and _is_run_in_python(layer):
        return False
    return all(getattr(own, name) is getattr(base, name) for name in _GRAPH_METHODS)


def _is_run_in_python(sequential: Any) -> bool:
    """Keras could not wire a Sequential whose own layers take no symbolic tensors. It has no input layer."""
    is_wired = getattr(sequential, "_functional", None) or getattr(sequential, "_graph_initialized", False)
    return sequential.built and not is_wired and not all(map(is_keras_class, sequential._flatten_layers()))


def leaves(layer: Any) -> Iterator[Any]:
    """The layers of a model and of the models nested in it. A subclassed model is its own one leaf."""
    if not is_graph(layer):
        yield layer
        return
    yield from {id(leaf): leaf for inner in layer.layers for leaf in leaves(inner)}.values()


def has_own_code(layer: Any, custom_objects: Mapping[str, Any]) -> bool:
    """Whether it runs code that neither its config nor a function in `custom_objects` stands for."""
    if is_replaced(layer, custom_objects) or hasattr(
        layer, "stands_for"
    ):  # see `real_classes.py` for the latter
        return False
    if type(layer).__name__ in ("Lambda", "TFSMLayer") or "call" in vars(layer):
        return True
    if not is_keras_class(layer):
        return True
    if any(_is_own_function(getattr(layer, key, None), custom_objects) for key in ACTIVATION_KEYS):
        return True
    if any(_is_own_function(getattr(layer, key, None), {}) for key in ("_standardize", "_split")):
        return True  # these work on strings, so no function in `custom_objects` can take their place
    return any(has_own_code(x, custom_objects) for x in layer._flatten_layers(False, False))


def is_replaced(layer: Any, custom_objects: Mapping[str, Any]) -> bool:
    names = [type(layer).__name__, keras_of(layer).utils.get_registered_name(type(layer))]
    if names[0] == "Lambda":
        function = getattr(layer, "_function", None) or getattr(layer, "function", None)
        names = [layer.name, getattr(function, "__name__", "")]
        if custom_objects.get(names[1]) is function and is_written_for_keras(function):
            names.pop()  # the layer itself knows more: its mask, and what it passes to the function
    return any(_is_replacement(custom_objects.get(name)) for name in names)


def is_written_for_keras(function: Any) -> bool:
    """Whether the module that defines `function` works with Keras or TensorFlow, and not `fastinfer.ops`."""
    used = getattr(getattr(function, "func", function), "__globals__", {}).values()
    modules = [x.__name__ if isinstance(x, type(sys)) else getattr(x, "__module__", "") for x in list(used)]
    return any(map(is_library_module, modules)) and "fastinfer.ops" not in modules


@contextmanager
def shadowed(layer: Any, name: str, value: Any) -> Iterator[None]:
    """Gives a layer another attribute for a while, unseen by Keras's tracking of attributes."""
    old, vars(layer)[name] = vars(layer).get(name, _MISSING), value
    try:
        yield
    finally:
        vars(layer).pop(name)
        vars(layer).update({} if old is _MISSING else {name: old})


@contextmanager
def without_training_parts(model: Any) -> Iterator[ExitStack]:
    """Hides from Keras's serialisation what only training needs, and what often has no `get_config`."""
    with ExitStack() as shadows:
        for layer in model._flatten_layers():
            if hasattr(layer, "get_compile_config"):
                shadows.enter_context(shadowed(layer, "get_compile_config", lambda: None))
            for name, value in list(vars(layer).items()):
                if name.endswith(TRAINING_ONLY_SUFFIXES) and not _has_config(value):
                    shadows.enter_context(shadowed(layer, name, None))
        yield shadows


def _has_config(value: Any) -> bool:
    try:
        return value is None or hasattr(value, "__name__") or value.get_config() is not None
    except (AttributeError, NotImplementedError):
        return isinstance(value, str | dict)


def _is_replacement(entry: Any) -> bool:
    return callable(entry) and not isinstance(entry, type) and not is_alias(entry)


def _is_own_function(function: Any, custom_objects: Mapping[str, Any]) -> bool:
    if not callable(function) or hasattr(function, "_flatten_layers"):
        return False
    is_given = _is_replacement(custom_objects.get(getattr(function, "__name__", "")))
    return not is_library_module(getattr(function, "__module__", None)) and not is_given
