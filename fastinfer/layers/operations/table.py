"""The one table of operations, for all their spellings.

`keras.ops.LogSoftmax`, `tf.nn.log_softmax` and TensorFlow's kernel `LogSoftmax` are one entry, because
look-ups ignore capitals and underscores. Where a name means something else in TensorFlow, that meaning has an
entry of its own: `tf.linalg.normalize` for a function, `raw_ops.Mod` for a kernel. `spellings.py` tries those
first.

An implementation takes `(call, *operands, **settings)`, and its annotations say how it wants them. A
parameter that is a `Tensor` gets one even if the file has a list of numbers. A keyword that is None asks for
the default, unless the annotation allows None.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fastinfer.errors import FastInferError
from fastinfer.layers.common.fourier import Complex
from fastinfer.layers.operations.operands import tensor
from fastinfer.layers.operations.sizes import simplified
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import Lowering
from fastinfer.util.nest import flatten, map_structure

# Keywords that change no result: names, and hints about speed, gradients and devices.
_HINTS = frozenset({
    "assume_unique", "flash_attention", "grad_a", "grad_b", "grad_x", "grad_y", "name", "synchronized",
    "use_cudnn_on_gpu", "validate_args",
})  # fmt: skip
# Switches that are implemented only when they are off.
_OFF = frozenset({"a_is_sparse", "b_is_sparse", "bad_indices_policy", "ragged", "sparse", "Truncate"})


@dataclass(frozen=True)
class Operation:
    name: str
    implementation: Callable[..., Any]
    renames: dict[str, str]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.implementation)

    def apply(self, call: LayerCall, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        try:
            bound = self.signature.bind(call, *operands, **self._settings(call, keywords))
            return map_structure(simplified, self._run(call, bound))
        except FastInferError:
            raise
        except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
            # Nothing here shows that Keras would refuse these arguments too.
            raise call.unsupported(f"{self.name} is not implemented for these arguments ({error})") from error

    def apply_node(
        self, call: LayerCall, operands: Sequence[Any], settings: dict[str, Any], keywords: dict[str, Any]
    ) -> Any:
        """For a node of Keras 3. Its operands are those arguments of the function that are not settings."""
        taken, names = {self.renames.get(key, key) for key in settings}, list(self.signature.parameters)[1:]
        ahead = next((i for i, name in enumerate(names) if name in taken), len(names))
        later = [name for name in names[ahead:] if name not in taken]
        if ahead < len(operands) <= ahead + len(later):
            operands, keywords = operands[:ahead], dict(zip(later, operands[ahead:], strict=False)) | keywords
        return self.apply(call, operands, settings | keywords)

    def _settings(self, call: LayerCall, keywords: dict[str, Any]) -> dict[str, Any]:
        parameters = self.signature.parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        settings: dict[str, Any] = {}
        for given, value in keywords.items():
            key = self.renames.get(given, given)
            if key not in parameters or parameters[key].kind is inspect.Parameter.VAR_POSITIONAL:
                is_off = given in _OFF and value in (False, "")
                if value is None or is_off or given in _HINTS:
                    continue
                if not takes_any:
                    raise call.unsupported(f"the argument {given!r} of {self.name} is not implemented")
            if value is None:
                is_all_axes = key == "axis" and call.layer.is_operation  # as Keras 3 reads it
                if is_all_axes or (key in parameters and "None" in str(parameters[key].annotation)):
                    settings.setdefault(key, None)
            elif value is not False or settings.get(key) is None:  # of two synonyms, the one that is set
                settings[key] = value
        return settings

    def _run(self, call: LayerCall, bound: inspect.BoundArguments) -> Any:
        implementation = self.implementation
        for key, value in bound.arguments.items():
            annotation = str(self.signature.parameters[key].annotation)
            if "Complex" not in annotation and any(isinstance(x, Complex | complex) for x in flatten(value)):
                if self.name not in ON_COMPLEX:
                    raise call.unsupported(f"{self.name} is not implemented for complex numbers")
                implementation = ON_COMPLEX[self.name]
            elif annotation in ("Tensor", "Tensor | None") and value is not None:
                bound.arguments[key] = tensor(value)
        return implementation(*bound.args, **bound.kwargs)


OPERATIONS: dict[str, Operation] = {}
NAMES: list[str] = []  # of all of those, as they were registered
ON_COMPLEX: dict[str, Callable[..., Any]] = {}  # by first name: what runs instead if an operand is complex
REFUSED: dict[str, tuple[str, str]] = {}  # each one's name, and the reason


def operation(names: str, /, **renames: str) -> Callable[[Lowering], Lowering]:
    """Register under each of the space-separated `names`. `renames` maps other keywords to its parameters."""

    def register(implementation: Lowering) -> Lowering:
        entry = Operation(names.split()[0], implementation, renames)
        for name in names.split():
            assert not is_listed(name), f"{name} is registered twice"
            OPERATIONS[_key(name)] = entry
            NAMES.append(name)
        return implementation

    return register


def refuse(names: str, because: str) -> None:
    for name in names.split():
        assert not is_listed(name), f"{name} is registered twice"
        REFUSED[_key(name)] = name, because


def find(name: str) -> Operation | None:
    return OPERATIONS.get(_key(name))


def is_listed(name: str) -> bool:
    return _key(name) in OPERATIONS or _key(name) in REFUSED


def why_not(name: str) -> str | None:
    """The reason for which an operation is refused, if one is known."""
    return REFUSED[_key(name)][1] if _key(name) in REFUSED else None


def _key(name: str) -> str:
    return name.replace("_", "").lower()
