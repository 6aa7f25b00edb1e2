"""Watches the layers inside a traced one, and leaves them as they were."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any, Self

import tensorflow as tf

from fastinfer.formats.keras.live_layers import shadowed
from fastinfer.formats.tensorflow.graph import Node
from fastinfer.formats.traces import PART, Trace

_PART_NAME = "fastinfer_part"
# Where `add_loss` and `add_metric` keep tensors. Those of a trace would break the user's next training step.
_TALLIES = ("_losses", "_loss_ids", "_metrics")


class Watch(ExitStack):
    """Meanwhile, each of `parts` makes one node, and `results` collects those of the layers named `wanted`.

    Neither holds within a loop, a branch or another `tf.function`, whose graph TensorFlow may keep.
    """

    def __init__(self, layer: Any, parts: Sequence[Any], wanted: Collection[str]) -> None:
        super().__init__()
        self.results: dict[str, list[Any]] = {}
        self._layer, self._parts, self._wanted = layer, parts, wanted
        self._graph = tf.compat.v1.get_default_graph()

    def __enter__(self) -> Self:
        for inner in self._layer._flatten_layers():
            for name in _TALLIES:
                if isinstance(tally := vars(inner).get(name), list | set):
                    self.enter_context(shadowed(inner, name, copy.copy(tally)))
            if "_thread_local" in vars(inner):  # where Keras 2 keeps them
                self.enter_context(shadowed(inner, "_thread_local", threading.local()))
            index = next((i for i, part in enumerate(self._parts) if part is inner), None)
            if index is not None or (inner.name in self._wanted and inner is not self._layer):
                self.enter_context(shadowed(inner, "call", self._call_of(inner, index)))
        return self

    def _call_of(self, layer: Any, index: int | None) -> Callable[..., Any]:
        real = layer.call

        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            if tf.compat.v1.get_default_graph() is not self._graph:
                return real(*args, **kwargs)
            is_plain = index is not None and len(args) == 1 and not any(map(tf.is_tensor, kwargs.values()))
            result = _as_one_node(functools.partial(real, **kwargs), args[0], index) if is_plain else None
            result = real(*args, **kwargs) if result is None else result
            if layer.name in self._wanted:
                self.results.setdefault(layer.name, []).append(result)
            return result

        call.autograph_info__ = None  # type: ignore[attr-defined]
        return call

    @staticmethod
    def with_parts(trace: Trace) -> Trace:
        """The trace with `PART` for each of the nodes that `_as_one_node` made."""
        nodes = {name: _part(node) or node for name, node in trace.function.nodes.items()}
        return trace._replace(function=trace.function._replace(nodes=nodes))


def _as_one_node(call: Callable[[Any], Any], x: Any, index: int | None) -> Any:
    """A stand-in for `call(x)`, if that takes and gives dense tensors. Otherwise None."""
    takes_list = isinstance(x, list | tuple)
    operands = list(x) if takes_list else [x]
    if not all(isinstance(each, tf.Tensor) for each in operands):
        return None
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, x)
    like = tf.function(call, autograph=False).get_concrete_function(specs).structured_outputs
    if not isinstance(like, tf.Tensor):
        return None
    name = f"{_PART_NAME}.{index}.{int(takes_list)}."
    y = tf.numpy_function(call, operands, like.dtype, stateful=False, name=name)
    y.set_shape(like.shape)
    return y


def _part(node: Node) -> Node | None:
    name, *numbers = node.name.rpartition("/")[2].split(".")
    if name != _PART_NAME:
        return None
    return node._replace(op=PART, attributes={"index": int(numbers[0]), "takes_list": numbers[1] == "1"})
