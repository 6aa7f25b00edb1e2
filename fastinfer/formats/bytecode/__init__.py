"""Reads the Python bytecode in a Lambda layer as data, and gives it back as a syntax tree.

Nothing here runs, imports or unmarshals anything. What the names in the tree mean is for `layers/code`.
"""

from __future__ import annotations

import ast
import base64
import copy
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from fastinfer.formats.bytecode.decompile import Function, decompile
from fastinfer.formats.bytecode.instructions import VERSIONS
from fastinfer.formats.bytecode.marshalled import Code, OtherVersion, Unreadable, read_code
from fastinfer.formats.bytecode.windows import BACKSLASH, Restoring, every_restoring, is_intact
from fastinfer.formats.keras.settings import function_name
from fastinfer.formats.writer import Writer

__all__ = ["Function", "Unreadable", "origin", "read_function"]

_MOST_CHARACTERS, _MOST_READINGS = 1 << 16, 64
_MAY_BE_DAMAGED = "Keras on Windows turns each byte 0x5c of a function into 0x2f, and this one has 0x2f in"


def origin(config: Mapping[str, Any]) -> tuple[str, str] | None:
    """The module and the name of the layer's function, if the file gives them."""
    if name := function_name(config):
        holder = config["function"] if isinstance(config["function"], dict) else config
        return (module, name) if isinstance(module := holder.get("module"), str) else None
    try:
        code = next(_codes(_parts(config)[0]))
    except (Unreadable, StopIteration):
        return None
    module, name, path = config.get("module"), code.name, code.file_name.replace("\\", "/")
    if not isinstance(module, str):
        return None
    # `functools.wraps` gives a user's function the module of another, but leaves it its own file.
    is_elsewhere = path.endswith(".py") and not path.endswith(f"{module.replace('.', '/')}.py")
    return None if is_elsewhere else (module, name)


def _codes(data: bytes) -> Iterator[Code]:
    for version in VERSIONS:
        for restore in islice(every_restoring(), _MOST_READINGS):
            with suppress(Unreadable):
                yield read_code(data, version, restore)


def read_function(config: Mapping[str, Any], writer: Writer | None = None) -> Function:
    """A file does not say which Python wrote it, or on which system. All readings that it allows must agree.

    With no `writer`, the doubt about Windows is left open, and the result is only good for looking at.
    """
    data, defaults, closure = _parts(config)
    if closure == ["op_dispatch_handler"]:
        raise Unreadable("Keras saved only TensorFlow's wrapper of its function, and not the function's name")
    readings, objections = [], []
    for version in VERSIONS:
        for count, restore in enumerate([Restoring()] if BACKSLASH in data else every_restoring()):
            if count == _MOST_READINGS:
                raise Unreadable(f"{_MAY_BE_DAMAGED} too many places")
            try:
                code = read_code(data, version, restore)
                readings.append((version, decompile(code, version, restore, defaults, closure)))
            except OtherVersion:
                continue
            except Unreadable as objection:
                objections.append(objection)
                continue
            if writer is None or (not restore.choices and is_intact(code.file_name, writer)):
                break
    if not readings:
        raise objections[-1] if objections else Unreadable("it is not the bytecode of Python 3.5 to 3.15")
    meanings = {_meaning(function): (version, function) for version, function in readings}
    if len(meanings) > 1 and writer:
        (version, first), (other_version, second), *_ = meanings.values()
        if version != other_version:
            raise Unreadable("its bytecode has different meanings in different versions of Python")
        raise Unreadable(f"{_MAY_BE_DAMAGED} a place that matters: it is either ({first}) or ({second})")
    # What is left differs at most in the last bits of a float, and the short one is what a person typed.
    return min((function for _, function in readings), key=lambda function: len(str(function)))


def _meaning(function: Function) -> tuple[str, ...]:
    """What a reading computes, with its floats as float32."""
    body = copy.deepcopy(function.body)
    for node in (x for statement in body for x in ast.walk(statement)):
        if (
            isinstance(node, ast.Constant)
            and isinstance(node.value, float)
            and 1e-37 < abs(node.value) < 1e38
        ):
            node.value = struct.unpack("f", struct.pack("f", node.value))[0]
    return tuple(map(ast.dump, body))


def _parts(config: Mapping[str, Any]) -> tuple[bytes, list[Any], list[Any]]:
    if name := function_name(config):
        module = (origin(config) or ["builtins"])[0]  # which is what Keras 3 once wrote for every function
        whose = "but not its module" if module == "builtins" else f"of the module {module!r}"
        raise Unreadable(f"the file holds only the name of its function, {name!r}, {whose}")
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
