"""A live `ConcreteFunction` as plain data."""

from __future__ import annotations

import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from fastinfer.formats.tensorflow.graph import Edge, Function, Library, Node, is_kept

_FRAMEWORKS = frozenset({"fastinfer", "keras", "tensorflow", "tf_keras"})


def read_concrete(function: Any) -> tuple[Function, Library]:
    """The function and those that it calls. Its last parameters are `function.graph.captures`, in order."""
    reader = _Reader()
    top = reader.function(function.graph.name, function.graph)
    library: Library = {}
    while reader.called:
        name, caller = reader.called.pop()
        if name not in library:
            library[name] = reader.function(name, _graph_of(name, caller))
    return top, library


def _graph_of(name: str, caller: Any) -> Any:
    """A function is registered with the graph that calls it, or with one around that."""
    while (found := caller._get_function(name)) is None:
        caller = caller.outer_graph
    if hasattr(found, "graph"):
        return found.graph
    from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

    with caller.as_default():  # a `Defun` of TensorFlow 1, as in `tf.nn.ctc_loss`, keeps only its definition
        return function_def_to_graph(found.cached_definition)


class _Reader:
    def __init__(self) -> None:
        import tensorflow as tf

        self._tf = tf
        self._roots = framework_folders()
        self.called: list[tuple[str, Any]] = []  # each name with the graph that uses it

    def function(self, name: str, graph: Any) -> Function:
        nodes = {op.name: self._node(op, graph) for op in graph.get_operations()}
        effects = tuple(sorted(op.name for op in graph.control_outputs))
        parameters = tuple(x.op.name for x in graph.inputs)
        return Function(name, nodes, parameters, tuple(map(_edge, graph.outputs)), effects)

    def _node(self, op: Any, graph: Any) -> Node:
        attributes = {
            key: self._attribute(value, graph) for key, value in op.node_def.attr.items() if is_kept(key)
        }
        after = tuple(each.name for each in op.control_inputs)
        return Node(op.name, op.type, tuple(map(_edge, op.inputs)), attributes, after, self._origin(op))

    def _attribute(self, value: Any, graph: Any) -> Any:
        kind = value.WhichOneof("value")
        if kind == "list":
            fields = value.list.ListFields()
            return [self._item(field.name, item, graph) for field, items in fields for item in items]
        return [] if kind is None else self._item(kind, getattr(value, kind), graph)

    def _item(self, kind: str, item: Any, graph: Any) -> Any:
        match kind:
            case "s":
                return item.decode(errors="surrogateescape")
            case "type":
                return self._tf.as_dtype(item).base_dtype.name
            case "shape":
                sizes = tuple(None if dim.size < 0 else dim.size for dim in item.dim)
                return None if item.unknown_rank else sizes
            case "tensor":
                is_opaque = self._tf.as_dtype(item.dtype).name in ("resource", "variant")
                return None if is_opaque else self._tf.make_ndarray(item)
            case "func":
                self.called.append((item.name, graph))
                return item.name
        return item

    def _origin(self, op: Any) -> str:
        frame = op.traceback and op.traceback.last_user_frame()
        if frame and frame.filename and not frame.filename.startswith(self._roots):
            return f"{frame.filename}:{frame.lineno}"
        for frame in reversed(list(op.traceback or ())):
            if not frame.filename.startswith(self._roots):
                return f"{frame.filename}:{frame.lineno}"
        return ""


def framework_folders() -> tuple[str, ...]:
    """The folders whose code is not the user's."""
    return _folders(tuple(sys.modules[name].__file__ for name in _FRAMEWORKS if sys.modules.get(name)))


@cache
def _folders(files: tuple[str | None, ...]) -> tuple[str, ...]:
    return tuple(f"{Path(file).parent}{os.sep}" for file in files if file)


def _edge(tensor: Any) -> Edge:
    return Edge(tensor.op.name, tensor.value_index)
