"""Nested lists, tuples and dicts, visited in Keras's order: a dict's values go by sorted key."""

from collections.abc import Callable
from typing import Any


def flatten(structure: Any) -> list[Any]:
    """The leaves of `structure`. Anything but a list, tuple or dict is a leaf, None included."""
    if isinstance(structure, dict):
        return [leaf for key in sorted(structure) for leaf in flatten(structure[key])]
    if isinstance(structure, list | tuple):
        return [leaf for item in structure for leaf in flatten(item)]
    return [structure]


def map_structure(function: Callable[[Any], Any], structure: Any) -> Any:
    """A like structure of `function(leaf)`. The calls come in `flatten`'s order; dicts keep their own."""
    if isinstance(structure, dict):
        results = {key: map_structure(function, structure[key]) for key in sorted(structure)}
        return {key: results[key] for key in structure}
    if isinstance(structure, list | tuple):
        items = [map_structure(function, item) for item in structure]
        return items if isinstance(structure, list) else tuple(items)
    return function(structure)
