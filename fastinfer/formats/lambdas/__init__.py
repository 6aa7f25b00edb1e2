"""Reads the Python bytecode in a Lambda layer as data, and gives it back as a syntax tree.

Nothing here runs, imports or unmarshals anything. What the names in the tree mean is for `layers/code`.
"""

from __future__ import annotations

import ast
import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastinfer.formats.lambdas.decompile import Function, decompile
from fastinfer.formats.lambdas.instructions import VERSIONS
from fastinfer.formats.lambdas.marshalled import OtherVersion, Unreadable, read_code

__all__ = ["Function", "Unreadable", "function_name", "read_function"]

_MOST_CHARACTERS = 1 << 16


def function_name(config: Mapping[str, Any]) -> str | None:
    """If the layer holds only the name of its function."""
    match config:
        case {"function_type": "function", "function": str(name)} | {
            "function": {"class_name": "function", "config": str(name)}
        }:
            return name
    return None


def read_function(config: Mapping[str, Any]) -> Function:
    """A file does not say which Python wrote it. So each is tried, and all that can read it must agree."""
    data, defaults, closure = _parts(config)
    readings, objections = [], []
    for version in VERSIONS:
        try:
            readings.append(decompile(read_code(data, version), version, defaults, closure))
        except OtherVersion:
            continue
        except Unreadable as objection:
            objections.append(objection)
    if not readings:
        raise objections[-1] if objections else Unreadable("it is not the bytecode of Python 3.5 to 3.13")
    if len({tuple(map(ast.dump, reading.body)) for reading in readings}) > 1:
        raise Unreadable("its bytecode has different meanings in different versions of Python")
    return readings[0]


def _parts(config: Mapping[str, Any]) -> tuple[bytes, list[Any], list[Any]]:
    if name := function_name(config):
        raise Unreadable(f"the file holds only the name of its function, {name!r}")
    match config.get("function"):
        case {"class_name": "__lambda__", "config": {"code": str(text)} as rest}:
            defaults, closure = rest.get("defaults"), rest.get("closure")
        case [str(text), defaults, closure] | {
            "class_name": "__lambda__",
            "config": {"value": [str(text), defaults, closure]},
        }:
            pass
        case str(text):
            defaults = closure = None
        case _:
            raise Unreadable("its function is not saved as bytecode")
    if len(text) > _MOST_CHARACTERS or not all(
        isinstance(x, list | tuple | None) for x in (defaults, closure)
    ):
        raise Unreadable("its function is too long, or malformed")
    with suppress(ValueError):
        return (
            base64.b64decode(text.replace("\n", ""), validate=True),
            list(defaults or ()),
            list(closure or ()),
        )
    return text.encode("raw_unicode_escape"), list(defaults or ()), list(closure or ())  # before Keras 2.1
