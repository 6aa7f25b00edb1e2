"""The signatures of a SavedModel, as it declares them."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastinfer.errors import UnsupportedError
from fastinfer.formats.tensorflow.graph import Edge, Function
from fastinfer.formats.tensorflow.program import Program
from fastinfer.formats.tensorflow.saved_folder import SavedFolder
from fastinfer.serve.messages import MESSAGES
from fastinfer.serve.signature import DEFAULT

_WIRING = ("Placeholder", "Identity", "NoOp")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_MOST_WRAPPERS = 8


def signatures_of(path: Path, only: str | None) -> tuple[dict[str, Any], list[list[str]]]:
    """Each SignatureDef, and the names to serve. Those in one list are one function, which loads once."""
    with ExitStack() as closer:
        folder = SavedFolder(path, closer)
        # The reader's messages keep the fields that it has no names for.
        definitions = {
            name: MESSAGES["SignatureDef"].FromString(message.SerializeToString())
            for name, message in folder._meta.signature_def.items()
        }
        if only or len(folder.signatures) < 2:
            return definitions, [[only or next(iter(folder.signatures), DEFAULT)]]
        groups: dict[Hashable, list[str]] = {}
        for name in sorted(folder.signatures, key=lambda name: name != DEFAULT):
            try:
                groups.setdefault(_essence(folder.signature(name)), []).append(name)
            except UnsupportedError:  # which loading it will report
                groups[name] = [name]
    return definitions, list(groups.values())


def _essence(program: Program) -> Hashable:
    """The function behind a signature's wrappers, with what goes into it and what is taken from it."""
    function, results = program.function, list(range(len(program.outputs)))
    arguments: list[object] = [*program.inputs, *map(id, program.captures)]  # the folder keeps each capture
    for _ in range(_MOST_WRAPPERS):
        calls = [node for node in function.nodes.values() if node.op not in _WIRING]
        if (
            len(calls) != 1
            or calls[0].op not in _CALLS
            or calls[0].attributes.get("f") not in program.library
        ):
            break
        given = dict(zip(function.parameters, arguments, strict=False))
        fed = [_source(function, edge).node for edge in calls[0].inputs]
        taken = [_source(function, edge) for edge in function.results]
        if not given.keys() >= set(fed) or any(edge.node != calls[0].name for edge in taken):
            break
        if not all(i < len(taken) for i in results):
            break
        arguments, results = [given[name] for name in fed], [taken[i].position for i in results]
        function = program.library[calls[0].attributes["f"]]
    inputs = [(key, spec.dtype, spec.shape) for key, spec in program.inputs.items()]
    return function.name, tuple(inputs), tuple(arguments), tuple(program.outputs), tuple(results)


def _source(function: Function, edge: Edge) -> Edge:
    for _ in range(_MOST_WRAPPERS):
        if (node := function.nodes.get(edge.node)) and node.op == "Identity" and node.inputs:
            edge = node.inputs[0]
    return edge
