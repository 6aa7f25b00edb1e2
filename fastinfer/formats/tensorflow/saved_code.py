"""Saved functions as `Trace`s, and a model that is one such function."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from fastinfer.errors import UnsupportedError
from fastinfer.formats.keras.config import read_layer
from fastinfer.formats.model_file import ModelFile
from fastinfer.formats.placed_weights import PlacedWeights
from fastinfer.formats.stored import StoredArray
from fastinfer.formats.subclassed import network_around
from fastinfer.formats.tensorflow.graph import Function, Library, Node
from fastinfer.formats.tensorflow.program import Program, Table, TensorSpec, Variable
from fastinfer.formats.traces import TENSOR, Capture, Trace, Whole
from fastinfer.formats.writer import TENSORFLOW, Writer
from fastinfer.util.nest import flatten, map_structure

# For each parameter that a function assigns, whether that changes a later result. Only the lowering knows.
Writes = Callable[[Function, Library], dict[int, bool]]


class SavedCode:
    """Makes the traces of one model, which share one list of weights."""

    def __init__(self, writes: Writes, weights: Iterable[Variable] = ()) -> None:
        """A variable that is not among the weights is a constant."""
        self._writes = writes
        self.positions = {array: i for i, array in enumerate(dict.fromkeys(x.array for x in weights))}

    @property
    def weights(self) -> list[StoredArray]:
        return list(self.positions)

    def place(self, array: StoredArray) -> int:
        return self.positions.setdefault(array, len(self.positions))

    def adopt(self, program: Program, order: Sequence[Variable]) -> None:
        """Makes the variables that `program` only reads the weights, as far as it can in that order."""
        written, ranks = self._writes(program.function, program.library), _ranks(order)
        captures = enumerate(program.captures, len(program.function.parameters) - len(program.captures))
        read = [x for i, x in captures if isinstance(x, Variable) and i not in written and x.array.is_numeric]
        for variable in sorted(read, key=lambda x: ranks.get(x.array, ranks.get(x.name, len(order)))):
            self.place(variable.array)

    def trace(self, program: Program, role: str, arguments: Any) -> Trace:
        """`arguments` hold the program's input specs, in the order of its parameters."""
        function, written = program.function, self._writes(program.function, program.library)
        specs = [x for x in flatten(arguments) if isinstance(x, TensorSpec)]
        declared = {
            name: Node(name, "Placeholder", (), {"dtype": spec.dtype, "shape": spec.shape})
            for name, spec in zip(function.parameters, specs, strict=False)
        }
        if not all(isinstance(y, TensorSpec | None) for y in flatten(program.outputs)):
            raise UnsupportedError(f"The saved function {function.name!r} returns more than tensors.")
        return Trace(
            role,
            map_structure(lambda x: TENSOR if isinstance(x, TensorSpec) else x, arguments),
            (map_structure(lambda y: y and y.dtype, program.outputs), {}),
            (),
            tuple(self._capture(x, written.get(i)) for i, x in enumerate(program.captures, len(specs))),
            function._replace(nodes=function.nodes | declared),
            program.library,
        )

    def _capture(self, captured: Any, is_state: bool | None) -> Capture:
        if isinstance(captured, Table):
            return Capture("table", (captured.keys, captured.values))
        if not isinstance(captured, Variable):
            return Capture("constant", captured)
        array = captured.array
        if is_state is not None:
            return Capture("state" if is_state else "scratch", array.read())
        if array not in self.positions:
            return Capture("variable", array.read())
        dtype = "bfloat16" if array.dtype.kind == "V" else array.dtype.name
        return Capture("weight", (self.positions[array], array.shape, dtype))


def _ranks(order: Sequence[Variable]) -> dict[StoredArray | str, int]:
    """By name too, since some releases of Keras 3 list copies of the variables that the functions read."""
    return {key: i for i, x in reversed(list(enumerate(order))) for key in (x.array, x.name)}


def stub(name: str, class_name: str, parts: Sequence[Any] = ()) -> dict[str, Any]:
    """The config of a layer that runs by its trace."""
    return {"class_name": class_name, "module": "traced", "config": {"name": name}, "parts": list(parts)}


def whole_model(
    entry: dict[str, Any],
    program: Program,
    code: SavedCode,
    whole: Whole,
    shapes: Sequence[tuple[int | None, ...]],
    writer: Writer = TENSORFLOW,
    places: Sequence[list[int]] = (),
) -> ModelFile:
    """The model that is one call of `program`, whose specs have the inputs' names.

    `entry` is a `stub`. `shapes` are those of the inputs, and `places` those of the weights of its parts.
    """
    specs: list[TensorSpec] = flatten(program.inputs)
    for name, spec in zip(whole.output_names, flatten(program.outputs), strict=True):
        if spec.dtype == "string":
            advice = " Choose the others with outputs=." * (
                whole.is_signature and len(whole.output_names) > 1
            )
            raise UnsupportedError(f"The output {name!r} is made of strings, and not of numbers.{advice}")
    layer = read_layer(entry, writer)
    declared = {spec.name: (spec.dtype, shape) for spec, shape in zip(specs, shapes, strict=True)}
    network = network_around(layer, map_structure(lambda x: x.name, program.inputs), declared)
    network.is_subclassed = False
    trace = code.trace(program, "call", ((program.inputs,), {}, False))
    store = PlacedWeights(code.weights, dict(zip(layer.inner["parts"], places, strict=True)), writer)
    saved = ModelFile(json.dumps(entry), network, writer, store, {}, ExitStack())
    saved.code.layers, saved.code.traces, saved.code.whole = set(layer.walk()), {layer: [trace]}, whole
    return saved
