"""What a model file holds, in one form for every Keras generation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fastinfer.util.nest import flatten
from fastinfer.util.record import Record


class FunctionName(Record):
    """An activation that the config does not give as the bare name of one of Keras's own."""

    module: str | None  # None for a function of the user's
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.module else self.name


class Layer(Record, eq=False, frozen=False):
    """One layer object. A layer that is used twice is one `Layer` with two `Call`s.

    `config` holds plain Python values (tuples, slices, Ellipsis and arrays are decoded), with Keras 1's
    class names and keys translated to Keras 2's. The layers that it wraps are moved out to `inner`.
    """

    name: str
    class_name: str
    config: dict[str, Any]
    trainable: bool = True
    # By role, in Keras's order: "layer", "forward_layer", "backward_layer", "cell", "cells" or "layers".
    # A traced layer has "parts": those of Keras's layers within it that keep their own lowering.
    inner: dict[str, list[Layer]] = field(default_factory=dict)
    is_operation: bool = False  # a `keras.ops` node, whose class name may equal a layer's
    is_custom: bool = False  # the file says that the class is not Keras's own, whatever its name
    is_shared: bool = False  # the file says that the same object appears elsewhere in it too

    def children(self) -> list[Layer]:
        """The layers directly inside this one, counting a layer that serves as its activation."""
        activations = [value for value in self.config.values() if isinstance(value, Layer)]
        return [layer for layers in self.inner.values() for layer in layers] + activations

    def walk(self) -> Iterator[Layer]:
        """This layer and every layer inside it, depth first and each once."""
        seen: set[Layer] = set()
        pending = [self]
        while pending:
            layer = pending.pop()
            if layer not in seen:
                seen.add(layer)
                yield layer
                pending.extend(reversed(layer.children()))

    def __repr__(self) -> str:
        return f"layer {self.name!r} ({self.class_name})"


class Source(Record):
    """What a call produced: one of its flattened results, or with no `index` all, in their structure."""

    call: Call
    index: int | None = 0


class Call(Record, eq=False, frozen=False):
    """One use of a layer. The arguments are constants and `Source`s, nested in lists, tuples and dicts."""

    layer: Layer
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def reads(self) -> list[Call]:
        """The calls whose results are among the arguments. Ask only once the network is wired."""
        leaves = flatten((self.args, self.kwargs))
        parts = [(x.start, x.stop, x.step) if isinstance(x, slice) else x for x in leaves]
        return [x.call for x in flatten(parts) if isinstance(x, Source)]

    def __repr__(self) -> str:
        # The arguments are left out: they lead back through the whole network.
        return f"call of {self.layer}"


class Network(Layer, eq=False, frozen=False):
    """A Sequential or functional model, at the top of a file or nested in another.

    Each input is a call, with no arguments, of an "InputLayer" whose config has `dtype` (a name, or None
    where the file gives none) and `batch_shape` (a tuple of int and None, or None where the file gives
    none). A Sequential model is a chain of calls from one such input.
    """

    layers: list[Layer] = field(default_factory=list)  # in the order of the config
    calls: list[Call] = field(default_factory=list)  # each after the calls that it reads
    inputs: Any = None  # a `Source`, or lists and dicts of them
    outputs: Any = None  # likewise
    is_sequential: bool = False
    checks_input_shape: bool = True  # or else Keras runs it on any size that its layers take
    is_subclassed: bool = False  # it is one traced layer, which gets its inputs in whatever dtype they come

    def children(self) -> list[Layer]:
        return self.layers


class WeightSpec(Record, eq=False):
    """A weight that a layer must have, given its config and its input."""

    name: str  # Keras's own: "kernel", "moving_mean"
    shape: tuple[int, ...]
    trainable: bool = True  # False for statistics; a frozen layer does not change it
    # The built-in sub-layer that owns it in a .keras file: "cell" for an LSTM, "query_dense" for attention.
    folder: str = ""
    dtype: str = ""  # only for a custom layer's weight that does not hold floats
    position: int | None = None  # in the model's weights, for one that a trace has captured


class WeightKey(NamedTuple):
    """Names one weight of a model, alike in all its lowerings."""

    layer: Layer
    folder: str
    name: str
    shape: tuple[int, ...]

    @staticmethod
    def of(layer: Layer, spec: WeightSpec) -> WeightKey:
        return WeightKey(layer, spec.folder, spec.name, spec.shape)


class OtherLayout(Record):
    """Another way in which files store a layer's weights, such as CuDNN's."""

    shapes: Sequence[tuple[int, ...]]
    convert: Callable[[list[NDArray[Any]]], list[NDArray[Any]]]  # to the layout of the `WeightSpec`s


class Needs(Record, frozen=False):
    """The weights of one layer itself, not of its `inner` layers, in the order in which Keras makes them."""

    weights: list[WeightSpec] = field(default_factory=list)
    other_layouts: list[OtherLayout] = field(default_factory=list)
