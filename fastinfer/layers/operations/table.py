"""The one table of operations, for all their spellings.

`keras.ops.LogSoftmax`, `tf.nn.log_softmax` and TensorFlow's kernel `LogSoftmax` are one entry, because
look-ups ignore capitals and underscores. An implementation takes `(call, *operands, **settings)`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastinfer.formats import map_structure
from fastinfer.layers.call import LayerCall
from fastinfer.layers.operations.sizes import simplified
from fastinfer.layers.registry import Lowering


@dataclass(frozen=True)
class Operation:
    name: str
    implementation: Callable[..., Any]
    renames: dict[str, str]

    def apply(self, call: LayerCall, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        parameters = inspect.signature(self.implementation).parameters
        accepted: dict[str, Any] = {}
        for given, value in keywords.items():
            key = self.renames.get(given, given)
            # None asks for the default, except that Keras 3's `axis=None` is all axes.
            if key == "name" or (value is None and not (key == "axis" and call.layer.is_operation)):
                continue
            if key in parameters:
                accepted[key] = accepted.get(key) if value is False and key in accepted else value
            elif value is not False:
                raise call.unsupported(f"the argument {given!r} of {self.name} is not implemented")
        return map_structure(simplified, self.implementation(call, *operands, **accepted))


OPERATIONS: dict[str, Operation] = {}


def operation(names: str, /, **renames: str) -> Callable[[Lowering], Lowering]:
    """Register under each of the space-separated `names`. `renames` maps other keywords to its parameters."""

    def register(implementation: Lowering) -> Lowering:
        entry = Operation(names.split()[0], implementation, renames)
        for name in names.split():
            assert find(name) is None, f"{name} is registered twice"
            OPERATIONS[_key(name)] = entry
        return implementation

    return register


def find(name: str) -> Operation | None:
    return OPERATIONS.get(_key(name))


def _key(name: str) -> str:
    return name.replace("_", "").lower()
