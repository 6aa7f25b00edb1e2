"""Nested lists, tuples and dicts, visited in Keras's order: by sorted key, but for an `OrderedDict`."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

_NESTED = (list, tuple, dict)


def flatten(structure: Any) -> list[Any]:
    """The leaves of `structure`. Anything but a list, tuple or dict is a leaf, None included."""
    if not isinstance(structure, _NESTED):
        return [structure]
    leaves: list[Any] = []
    for item in map(structure.get, _keys(structure)) if isinstance(structure, dict) else structure:
        leaves += flatten(item) if isinstance(item, _NESTED) else (item,)
    return leaves


def map_structure(function: Callable[[Any], Any], structure: Any) -> Any:
    """A like structure of `function(leaf)`. The calls come in `flatten`'s order; dicts keep their own."""
    if not isinstance(structure, _NESTED):
        return function(structure)
    if isinstance(structure, dict):
        results = {key: map_structure(function, structure[key]) for key in _keys(structure)}
        kind = OrderedDict if isinstance(structure, OrderedDict) else dict
        return kind((key, results[key]) for key in structure)
    items = [map_structure(function, item) for item in structure]
    return items if isinstance(structure, list) else tuple(items)


def map_dicts(function: Callable[[dict[Any, Any]], Any], structure: Any) -> Any:
    """A like structure with `function(each)` in place of each dict, from the inside out."""
    if isinstance(structure, dict):
        return function({key: map_dicts(function, item) for key, item in structure.items()})
    if isinstance(structure, list | tuple):
        return type(structure)(map_dicts(function, item) for item in structure)
    return structure


def _keys(mapping: dict[Any, Any]) -> Iterable[Any]:
    return mapping if isinstance(mapping, OrderedDict) else sorted(mapping)
