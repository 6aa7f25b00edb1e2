"""A TensorFlow graph as plain data, whether it was read from a file or traced from a user's code."""

from __future__ import annotations

from typing import Any, NamedTuple


class Edge(NamedTuple):
    """One result of a node, counted through all its results."""

    node: str
    position: int = 0


class Node(NamedTuple):
    """One operation. An attribute that is missing has the operation's default value.

    An attribute is a bool, int or float; text as `str`; a dtype by NumPy's name, or "bfloat16", "string",
    "resource" or "variant"; a shape as a tuple of int and None, or None if its rank is unknown; a tensor as
    an array, of `bytes` objects for strings; a function by its name; or a list of those.
    """

    name: str
    op: str
    inputs: tuple[Edge, ...]
    attributes: dict[str, Any]
    after: tuple[str, ...] = ()  # the nodes of its control edges
    origin: str = ""  # "file.py:12", where a user's code made it


class Function(NamedTuple):
    """Each parameter is a "Placeholder" in `nodes`, with a "dtype" and a "shape". Captures come last."""

    name: str
    nodes: dict[str, Node]  # by name, in no particular order
    parameters: tuple[str, ...]
    results: tuple[Edge, ...]
    effects: tuple[str, ...] = ()  # nodes that run although no result needs them, such as assignments


Library = dict[str, Function]  # the functions that nodes call, by name


OWN_GRADIENT = "_gradient_op_type"  # the attribute that `tf.custom_gradient` and `gradient_override_map` set


def is_kept(attribute: str) -> bool:
    """The other attributes that start with "_" are TensorFlow's notes to itself."""
    return attribute == OWN_GRADIENT or not attribute.startswith("_")
