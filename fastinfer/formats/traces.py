"""What a user's own code computes, as TensorFlow graphs in plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from typing import Any, NamedTuple

import numpy as np

from fastinfer.formats.architecture import Layer
from fastinfer.formats.tensorflow.graph import Edge, Function, Library, Node
from fastinfer.util.nest import map_structure
from fastinfer.util.record import Record

# They stand for the tensors among the arguments of a call.
TENSOR, MASKED_TENSOR = "<tensor>", "<masked tensor>"
# The operation of a node that stands for a call of `layer.inner["parts"][attributes["index"]]`.
PART = "KerasLayer"
# The role of a layer's function from a SavedModel. Its `arguments` are (name, value) pairs, the mask too.
SAVED = "saved"
# Among the results of inner layers: for each tensor of the arguments, itself if the call gave it a new mask.
REMASKED = "<arguments>"

Shape = tuple[int | None, ...]


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...]


class Capture(NamedTuple):
    """Something that a function takes from outside.

    kind        value
    "weight"    (its position in the model's weights, shape, dtype)
    "constant"  an array, of `bytes` objects for strings
    "table"     (keys, values)
    "variable"  an array: a variable that is no weight, and that may not be assigned
    "state"     an array: a variable that keeps what is assigned to it from one call to the next
    "scratch"   an array: a seed or a metric's total, whose assignments are left out
    """

    kind: str
    value: Any


class Trace(NamedTuple):
    """One call. The function takes its tensors, then their masks, then the captures.

    It returns the leaves of `results`, and then the masks of those at the positions `masked`.
    """

    role: str  # "call", `SAVED`, or the name of an activation
    arguments: Any  # nested, with `TENSOR` and `MASKED_TENSOR` among Python values
    results: Any  # nested dtypes: (those of the call, {name of a layer inside it: those of its calls})
    masked: tuple[int, ...]
    captures: tuple[Capture, ...]
    function: Function
    library: Library

    def serves(self, role: str, arguments: Any, specs: Sequence[Spec]) -> bool:
        if role != self.role or map_structure(_comparable, arguments) != map_structure(
            _comparable, self.arguments
        ):
            return False
        declared = (self.function.nodes[name].attributes for name in self.function.parameters)
        return all(
            own["dtype"] == spec.dtype and _fits(spec.shape, own["shape"])
            for own, spec in zip(declared, specs, strict=False)
        )

    def to_plain(self) -> tuple[Any, ...]:
        """Only built-in types and arrays, for a pickle."""
        functions = [
            (x.name, [*map(_plain_node, x.nodes.values())], x.parameters, _pairs(x.results), x.effects)
            for x in (self.function, *self.library.values())
        ]
        return self.role, self.arguments, self.results, self.masked, _pairs(self.captures), functions

    @staticmethod
    def from_plain(plain: Sequence[Any]) -> Trace:
        role, arguments, results, masked, captures, functions = plain
        function, *called = (
            Function(
                name,
                {x[0]: Node(x[0], x[1], _edges(x[2]), *x[3:]) for x in nodes},
                given,
                _edges(made),
                *rest,
            )
            for name, nodes, given, made, *rest in functions
        )
        captured = tuple(Capture(*each) for each in captures)
        return Trace(role, arguments, results, masked, captured, function, {x.name: x for x in called})


class Whole(NamedTuple):
    """What is known of a model that is one saved function.

    Models take batches. Inputs that make none, such as scalars, pass as one row of a batch.
    """

    output_names: list[str]
    input_shapes: list[Shape | None] | None  # as a signature declares them, with None for an unknown rank

    @property
    def is_signature(self) -> bool:
        return self.input_shapes is not None

    def batched(self, shapes: Sequence[Shape], has_rows: bool = True) -> list[Shape]:
        """The ports' shapes, for inputs of `shapes`. Without `has_rows`, their first sizes differ."""
        is_batch = has_rows and all(shapes) and len({shape[0] for shape in shapes}) == 1
        return [shape if is_batch else (1, *shape) for shape in shapes]

    def takes_one_row(self, batched: Sequence[Shape]) -> bool:
        """Whether `batched` has added an axis."""
        pairs = zip(self.input_shapes or (), batched, strict=False)
        return any(port[0] == 1 if shape is None else len(port) > len(shape) for shape, port in pairs)


class OwnCode(Record, eq=False, frozen=False):
    """The traces of one model. All copies of its `ModelFile` share them."""

    layers: set[Layer] = field(default_factory=set)  # those that run by their traces alone
    functions: set[str] = field(default_factory=set)  # the keys of `custom_objects` that do
    traces: dict[Layer, list[Trace]] = field(default_factory=dict)
    whole: Whole | None = None
    # To make more traces. A pickle holds neither.
    live_model: Any = None
    live_layers: dict[Layer, Any] = field(default_factory=dict)


def _comparable(x: Any) -> Any:
    """To Python, 1 equals 1.0 and True, and arrays are compared element by element."""
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.tobytes()
    return (type(x), x) if isinstance(x, bool | float) else x


def _fits(shape: Sequence[int | None], declared: Sequence[int | None] | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(b in (None, a) for a, b in zip(shape, declared, strict=True))


def _plain_node(node: Node) -> tuple[Any, ...]:
    """A reader may have marked some strings by a class of its own."""
    attributes = map_structure(lambda x: str(x) if isinstance(x, str) else x, node.attributes)
    return node.name, node.op, _pairs(node.inputs), attributes, *node[4:]


def _pairs(items: Sequence[Edge | Capture]) -> list[tuple[Any, ...]]:
    return [(*item,) for item in items]


def _edges(pairs: Sequence[tuple[str, int]]) -> tuple[Edge, ...]:
    return tuple(Edge(*pair) for pair in pairs)
