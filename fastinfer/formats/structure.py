"""Nested lists, tuples and dicts, visited in Keras's order: a dict's values go by sorted key."""

from collections.abc import Callable
from typing import Any

_NESTED = (list, tuple, dict)


def flatten(structure: Any) -> list[Any]:
    """The leaves of `structure`. Anything but a list, tuple or dict is a leaf, None included."""
    if not isinstance(structure, _NESTED):
        return [structure]
    leaves: list[Any] = []
    for item in map(structure.get, sorted(structure)) if isinstance(structure, dict) else structure:
        leaves += flatten(item) if isinstance(item, _NESTED) else (item,)
    return leaves


def map_structure(function: Callable[[Any], Any], structure: Any) -> Any:
    """A like structure of `function(leaf)`. The calls come in `flatten`'s order; dicts keep their own."""
    if not isinstance(structure, _NESTED):
        return function(structure)
    if isinstance(structure, dict):
        results = {key: map_structure(function, structure[key]) for key in sorted(structure)}
        return {key: results[key] for key in structure}
    items = [map_structure(function, item) for item in structure]
    return items if isinstance(structure, list) else tuple(items)
