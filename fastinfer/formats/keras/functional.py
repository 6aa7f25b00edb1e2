"""The wiring of a functional model, from the nodes of its config.

A node is one call of a layer. It refers to a tensor as `[layer name, node index, tensor index]`.

    Keras 1 and 2   [["a", 0, 0, {kwargs}], ["b", 0, 0, {kwargs}]]
    Keras 3         {"args": [[tensor, tensor]], "kwargs": {}}, with the triple in each tensor's keras_history
"""

import reprlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastinfer.formats import limits
from fastinfer.formats.architecture import Call, Layer, Network, Source
from fastinfer.formats.json_values import decode, expect, malformed
from fastinfer.formats.keras import exact_calls
from fastinfer.util.nest import flatten

# Keras 2 wraps the lone input of any other layer in a list. For these, a list of one means just that.
_KEEP_INPUT_STRUCTURE = ("TFOpLambda", "SlicingOpLambda", "InstanceProperty", "InstanceMethod", "ClassMethod")
# What Keras 3's layers call their first argument, for the calls that pass it by keyword.
_FIRST_ARGUMENTS = ("inputs", "x", "query", "sequences", "sequence", "data", "images")

_TENSOR_KEYWORDS = {"attention_mask", "count_weights", "initial_state", "key", "mask", "states", "value"}


def wire_functional(
    network: Network, layers: list[Layer], entries: list[dict[str, Any]], config: dict[str, Any]
) -> None:
    wiring = _Wiring(layers, entries, config.get("output_layers"))
    network.layers = layers
    network.calls = _in_execution_order(wiring.read_nodes())
    network.inputs = wiring.ends(config.get("input_layers"), f"the inputs of model {network.name!r}")
    outputs = config.get("output_items", config.get("output_layers"))  # see `live.py` for the former
    network.outputs = wiring.ends(outputs, f"the outputs of model {network.name!r}")

    inputs = [source.call.layer for source in flatten(network.inputs)]
    if len(set(inputs)) != len(inputs) or set(inputs) != set(filter(_is_input, layers)):
        raise malformed(f"the inputs of model {network.name!r} are not its InputLayers, each once")


def _is_input(layer: Layer) -> bool:
    return layer.class_name == "InputLayer" and not layer.is_custom


def _is_item(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str | int)


class _Wiring:
    def __init__(self, layers: list[Layer], entries: list[dict[str, Any]], outputs: Any) -> None:
        self._nodes: dict[Layer, list[Any]] = {}
        self._calls: dict[str, list[Call]] = {}
        self._exact: dict[Call, Any] = {}
        self._read: list[Call] = []  # the calls that the node in hand refers to
        # A nested model may count its own definition as node 0, so that its first call is node 1.
        self._from_one: set[str] = set()
        self._from_one_as_output: set[str] = set()

        node_count = 0
        for layer, entry in zip(layers, entries, strict=True):
            if layer.name in self._calls:
                raise malformed(f"two layers of one model are named {layer.name!r}")
            nodes = expect(entry.get("inbound_nodes", []), list, f"the inbound_nodes of {layer}")
            node_count += len(nodes)
            limits.enforce("MAX_NODES", node_count, "The number of layer calls")
            self._nodes[layer] = [[]] if _is_input(layer) else nodes
            self._calls[layer.name] = [Call(layer) for _ in self._nodes[layer]]
            if (
                entry.get("module") == "traced"
                and isinstance(exact := entry.get(exact_calls.KEY), list)
                and len(exact) == len(nodes)
            ):
                self._exact.update(zip(self._calls[layer.name], exact, strict=False))
            match entry.get("config"), nodes:
                case {"input_layers": _}, [{"args": list()}, *_]:
                    self._from_one_as_output.add(layer.name)
                case _, [{"args": list()}, *_]:
                    pass
                case {"layers": _} | list(), _:
                    self._from_one.add(layer.name)
        if self._from_one:
            # In Keras 2 it depends on how the model was built, which only the references give away.
            self._from_one -= set(_referred_to_as_node_zero([list(self._nodes.values()), outputs]))

    def read_nodes(self) -> dict[Call, list[Call]]:
        """Fills in the arguments of every call, and gives the calls that each one reads."""
        reads: dict[Call, list[Call]] = {}
        for layer, nodes in self._nodes.items():
            for call, node in zip(self._calls[layer.name], nodes, strict=True):
                self._read = reads[call] = []
                if isinstance(node, dict) and isinstance(node.get("args"), list) and "kwargs" in node:
                    self._read_keras3_node(call, node)
                elif not _is_input(layer):
                    self._read_keras2_node(call, node)
                if (exact := self._exact.get(call)) is not None:
                    exact_calls.make_exact(call, exact, self._calls, self._read)
        return reads

    def ends(self, references: Any, what: str) -> Any:
        """The model's inputs or outputs. A list of one is the same to Keras as its item."""

        def read(value: Any) -> Any:
            match value:
                case [str(name), int(node), int(index)]:
                    return self._source(name, node - (name in self._from_one_as_output), index)
                case [_, *_]:
                    return [read(item) for item in value]
                case {"__items__": [_, *_] as items} if all(map(_is_item, items)):
                    return OrderedDict((key, read(item)) for key, item in items)
                case dict() if value:
                    return {key: read(item) for key, item in value.items()}
            raise malformed(f"{what} should refer to tensors, not be {reprlib.repr(value)}")

        self._read = []
        ends = read(decode(references))
        return ends[0] if isinstance(ends, list) and len(ends) == 1 and isinstance(ends[0], Source) else ends

    def _source(self, name: str, node: int, index: int) -> Source:
        calls = self._calls.get(name)
        if calls is None:
            raise malformed(f"it refers to a layer {name!r} that is not there")
        position = 0 if calls and _is_input(calls[0].layer) else node - (name in self._from_one)
        if not 0 <= position < len(calls) or index < 0:
            raise malformed(f"it refers to result {index} of call {node} of {name!r}, which is not there")
        self._read.append(calls[position])
        return Source(calls[position], index)

    def _read_keras3_node(self, call: Call, node: dict[str, Any]) -> None:
        def tensor(value: Any) -> Source | None:
            if not isinstance(value, dict) or value.get("class_name") != "__keras_tensor__":
                return None
            match decode(value.get("config")):
                case {"keras_history": [str(name), int(position), int(index)]}:
                    return self._source(name, position, index)
            raise malformed(f"an argument of {call.layer} does not say where it comes from")

        call.args = tuple(decode(node["args"], tensor))
        call.kwargs = expect(decode(node["kwargs"], tensor), dict, f"the keyword arguments of {call.layer}")
        if not call.args and not call.layer.is_operation:
            first = [key for key in _FIRST_ARGUMENTS if key in call.kwargs][:1]
            call.args = tuple(call.kwargs.pop(key) for key in first)

    def _read_keras2_node(self, call: Call, node: Any) -> None:
        is_operation = call.layer.class_name in _KEEP_INPUT_STRUCTURE

        def tensor(value: Any) -> Source | None:
            match value:
                case [str(name), int(position), int(index)] if name in self._calls:
                    return self._source(name, position, index)
            return None

        def argument(value: Any) -> Any:
            match value:
                case ["_CONSTANT_VALUE", -1, constant, *rest]:
                    result = decode(constant) if is_operation else _as_array(decode(constant))
                case [str(name), int(position), int(index), *rest]:
                    result = self._source(name, position, index)
                case [_, *_]:
                    return [argument(item) for item in value]
                case {"class_name": "__tuple__", "items": list(items)} | {"config": list(items)}:
                    return [argument(item) for item in items]
                case dict() if value:
                    return {key: argument(item) for key, item in value.items()}
                case _:
                    raise malformed(f"{call.layer} is called on {reprlib.repr(value)}, which is no tensor")
            if rest and rest[0] and not call.kwargs:  # every input repeats the same keyword arguments
                call.kwargs = expect(decode(rest[0], tensor), dict, f"the keyword arguments of {call.layer}")
            return result

        first = argument(node)
        if not is_operation:
            first = first[0] if isinstance(first, list) and len(first) == 1 else first
            call.kwargs |= {key: _as_array(call.kwargs[key]) for key in _TENSOR_KEYWORDS & call.kwargs.keys()}
        call.args = (first,)


def _as_array(value: Any) -> Any:
    """Keras 2 saves a constant tensor as nested lists, without its dtype. Anything else is kept."""
    if not isinstance(value, list | tuple):
        return value
    kinds = set(map(type, flatten(value)))
    if not kinds or not kinds <= {bool, int, float}:
        return [_as_array(item) for item in value]
    try:
        return np.array(value, "float64" if float in kinds else "int32" if int in kinds else "bool")
    except (ValueError, OverflowError):  # such as the states of stacked cells, which differ in size
        return [_as_array(item) for item in value]


def _referred_to_as_node_zero(value: Any) -> Iterator[str]:
    match value:
        case [str(name), 0, int(), *_]:
            yield name
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _referred_to_as_node_zero(item)


def _in_execution_order(reads: dict[Call, list[Call]]) -> list[Call]:
    """Keeps the config's order, except that a call is preceded by all that it reads."""
    done: dict[Call, None] = {}
    started: set[Call] = set()
    pending = list(reversed(reads))
    while pending:
        call = pending[-1]
        missing = [read for read in reads[call] if read not in done] if call not in done else []
        if not missing:
            done[pending.pop()] = None
        elif call in started:
            raise malformed(f"{call.layer} depends on its own result")
        else:
            started.add(call)
            pending.extend(reversed(missing))
    return list(done)
