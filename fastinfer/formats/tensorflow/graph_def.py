"""A GraphDef to `Function`s. Only the nodes and functions that are asked for are converted."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from fastinfer.errors import UnsupportedError
from fastinfer.formats import limits
from fastinfer.formats.tensorflow.graph import Edge, Function, Library, Node, is_kept
from fastinfer.formats.tensorflow.messages import damaged
from fastinfer.formats.tensorflow.op_outputs import OUTPUTS, first_position
from fastinfer.formats.tensorflow.program import Capture, Program, Signature, TensorSpec
from fastinfer.formats.tensorflow.tensors import Constants, Shape, dtype_name, read_shape

VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
TABLE_OPS = (
    *("HashTable", "MutableHashTable", "MutableHashTableOfTensors", "MutableDenseHashTable"),
    *("HashTableV2", "MutableHashTableV2", "MutableHashTableOfTensorsV2", "MutableDenseHashTableV2"),
)


class FunctionName(str):
    """An attribute that names a function, and not just any text."""


def called_functions(node: Node) -> list[str]:
    values = [x for value in node.attributes.values() for x in (value if type(value) is list else [value])]
    return [value for value in values if isinstance(value, FunctionName)]


def read_signature(message: Any) -> Signature:
    """Each spec has the name of its tensor in the graph."""

    def spec(info: Any) -> TensorSpec:
        shape = read_shape(info.tensor_shape) if info.HasField("tensor_shape") else None
        return TensorSpec(info.name, dtype_name(info.dtype), shape)

    def specs(infos: Any) -> dict[str, TensorSpec]:
        return {key: spec(infos[key]) for key in sorted(infos)}

    return Signature(specs(message.inputs), specs(message.outputs))


def _placeholder(name: str, dtype: str, shape: Shape) -> Node:
    return Node(name, "Placeholder", (), {"dtype": dtype, "shape": shape})


class GraphReader:
    def __init__(self, graph: Any, label: str, constant: Callable[[Any], NDArray[Any]] | None = None) -> None:
        """`constant` gives the value of a Const node, for a format that keeps those apart."""
        limits.enforce("MAX_GRAPH_OBJECTS", len(graph.node), f"The number of nodes in {label}")
        limits.enforce("MAX_NODES", len(graph.library.function), f"The number of functions in {label}")
        self.label = label
        self.nodes = {node.name: node for node in graph.node}
        self._definitions = {function.signature.name: function for function in graph.library.function}
        self._constant, self._constants = constant, Constants(label)
        self._converted: dict[str, Node] = {}
        self._functions: Library = {}
        self._node_count = 0

    def node(self, name: str) -> Node:
        """A node of the graph itself."""
        if name not in self._converted:
            if name not in self.nodes:
                raise damaged(self.label, f"the node {name!r} is missing")
            self._converted[name] = self._node(self.nodes[name], self.edge)
        return self._converted[name]

    def edge(self, text: str) -> Edge:
        """`text` is "node" or "node:1"."""
        name, colon, position = text.partition(":")
        return Edge(name, self._number(position) if colon else 0)

    def cut(
        self, name: str, fed: Sequence[TensorSpec], fetched: Sequence[str], effects: Sequence[str] = ()
    ) -> tuple[Function, list[Node]]:
        """The part of the graph between the tensors `fed` and `fetched`, as a function.

        It captures the variables and tables that it reaches. Their original nodes come second.
        """
        nodes: dict[str, Node] = {}
        parameters, replaced = [], {}
        for spec in fed:
            edge = self.edge(spec.name)
            is_whole = edge.node not in self.nodes or self.nodes[edge.node].op.startswith("Placeholder")
            parameter = edge.node if is_whole else f"{edge.node}:{edge.position}"
            if edge in replaced:
                raise UnsupportedError(f"{name!r} in {self.label} feeds the tensor {spec.name!r} twice.")
            nodes[parameter] = _placeholder(parameter, spec.dtype, spec.shape)
            parameters.append(parameter)
            replaced[edge] = Edge(parameter)
        fed_nodes = {edge.node for edge in replaced}

        results = tuple(replaced.get(edge, edge) for edge in map(self.edge, fetched))
        captured = []
        pending = [*effects, *(edge.node for edge in results)]
        while pending:
            if (current := pending.pop()) in nodes:
                continue
            node = self.node(current)
            if node.op in VARIABLE_OPS or node.op in TABLE_OPS:
                captured.append(node)
                is_read = node.op in ("VariableV2", "Variable")  # its result is the value, not a handle
                handle = f"{current}:handle" if is_read else current
                parameters.append(handle)
                nodes[handle] = _placeholder(handle, "resource", ())
                if is_read:
                    attributes = {"dtype": node.attributes.get("dtype")}
                    nodes[current] = Node(current, "ReadVariableOp", (Edge(handle),), attributes)
                continue
            inputs = tuple(replaced.get(edge, edge) for edge in node.inputs)
            after = tuple(x for x in node.after if x not in fed_nodes and self.node(x).op != "Placeholder")
            nodes[current] = node._replace(inputs=inputs, after=after)
            pending += [*after, *(edge.node for edge in reversed(inputs))]
        return Function(name, nodes, tuple(parameters), results, tuple(effects)), captured

    def function(self, name: str) -> Function:
        """A function of the library, less the nodes that neither its results nor its effects need."""
        if name not in self._functions:
            if name not in self._definitions:
                raise damaged(self.label, f"the function {name!r} is missing")
            self._functions[name] = self._function(self._definitions[name])
        return self._functions[name]

    def library(self, function: Function) -> Library:
        """The functions that `function` reaches, unless they nest too deeply or write out too long."""
        extents: dict[str, tuple[int, int]] = {}

        def measure(caller: Function, level: int) -> tuple[int, int]:
            what = f"The nesting of functions in {self.label}"
            limits.enforce("MAX_NESTING", level, what)
            size, depth = len(caller.nodes), 1
            for name in (name for node in caller.nodes.values() for name in called_functions(node)):
                if name not in extents:
                    extents[name] = measure(self.function(name), level + 1)
                size, depth = size + extents[name][0], max(depth, 1 + extents[name][1])
            limits.enforce("MAX_NESTING", depth, what)
            limits.enforce("MAX_NODES", size, f"The number of nodes in {self.label}, with calls written out,")
            return size, depth

        measure(function, 1)
        return {name: self.function(name) for name in extents}

    def program(
        self, function: Function, captures: Iterable[Capture], inputs: Any, outputs: Any, names: Any = ()
    ) -> Program:
        return Program(function, self.library(function), tuple(captures), inputs, outputs, tuple(names))

    def _function(self, definition: Any) -> Function:
        signature = definition.signature
        limits.enforce("MAX_NODES", len(definition.node_def), f"The number of nodes in {signature.name!r}")
        messages = {node.name: node for node in definition.node_def}
        shapes = definition.attr["_input_shapes"].list.shape if "_input_shapes" in definition.attr else []
        nodes: dict[str, Node] = {}
        # Nodes and arguments are told apart by how an input is spelt, so they may share a name.
        parameters = {
            x.name: f"{x.name}:argument" if x.name in messages else x.name for x in signature.input_arg
        }
        for position, argument in enumerate(signature.input_arg):
            shape = read_shape(shapes[position]) if position < len(shapes) else None
            name = parameters[argument.name]
            nodes[name] = _placeholder(name, dtype_name(argument.type), shape)
        used_outputs: dict[str, str] = {}

        def edge(text: str) -> Edge:
            match text.split(":"):
                case [name] | [name, "0"] if name in parameters:
                    return Edge(parameters[name])
                case [name, output, index] if name in messages:
                    return Edge(
                        name, self._first_position(messages[name], output, used_outputs) + self._number(index)
                    )
            raise damaged(self.label, f"{signature.name!r} has no tensor {text!r}")

        results = tuple(edge(definition.ret.get(output.name, "")) for output in signature.output_arg)
        effects = tuple(sorted(definition.control_ret.values()))
        pending = [*effects, *(result.node for result in results)]
        while pending:
            if (name := pending.pop()) not in nodes:
                if name not in messages:
                    raise damaged(self.label, f"{signature.name!r} has no node {name!r}")
                nodes[name] = node = self._node(messages[name], edge)
                pending += [*node.after, *(source.node for source in node.inputs)]
        return Function(signature.name, nodes, tuple(parameters.values()), results, effects)

    def _first_position(self, message: Any, output: str, used_outputs: dict[str, str]) -> int:
        if message.op not in OUTPUTS:
            if used_outputs.setdefault(message.name, output) != output:
                raise UnsupportedError(f"The operation {message.op} ({message.name!r}) is not implemented.")
            return 0
        has_lists = any("*" in entry for entry in OUTPUTS[message.op])
        position = first_position(message.op, self._attributes(message.attr) if has_lists else {}, output)
        if position is None or position < 0:
            raise damaged(self.label, f"{message.op} has no output {output!r}")
        return position

    def _number(self, text: str) -> int:
        if not text.isdecimal() or len(text) > 9:
            raise damaged(self.label, f"{text[:20]!r} is not the number of a result")
        return int(text)

    def _node(self, message: Any, edge: Callable[[str], Edge]) -> Node:
        self._node_count += 1
        limits.enforce("MAX_GRAPH_OBJECTS", self._node_count, f"The number of nodes in {self.label}")
        inputs = tuple(edge(text) for text in message.input if not text.startswith("^"))
        after = tuple(text[1:] for text in message.input if text.startswith("^"))
        if self._constant is not None and message.op == "Const":
            dtype = dtype_name(message.attr["value"].tensor.dtype)
            return Node(
                message.name, "Const", inputs, {"dtype": dtype, "value": self._constant(message)}, after
            )
        return Node(message.name, message.op, inputs, self._attributes(message.attr), after)

    def _attributes(self, values: Mapping[str, Any]) -> dict[str, Any]:
        attributes = {}
        for name in values:
            if is_kept(name) and (kind := values[name].WhichOneof("kind")):
                attributes[name] = self._value(kind, getattr(values[name], kind))
        return attributes

    def _value(self, kind: str, value: Any) -> Any:
        match kind:
            case "list":
                return [
                    self._value(field.name, item) for field, items in value.ListFields() for item in items
                ]
            case "s":
                return value.decode(errors="surrogateescape")
            case "type":
                return dtype_name(value)
            case "shape":
                return read_shape(value)
            case "tensor":
                return self._constants.read(value)
            case "func":
                return FunctionName(value.name)
        return value
