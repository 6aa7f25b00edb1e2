"""Calls the functions of TensorFlow and Keras by name, each with the defaults of its own module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fastinfer.formats.writer import KERAS_3
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.code.applying import (
    Untranslatable,
    apply,
    require_known,
    require_one_kind,
    tensorflow_rules,
)
from fastinfer.layers.code.compositions import COMPOSITIONS, image_data_format
from fastinfer.layers.code.functions import REQUIRED, Callee, callees_of, defined_as
from fastinfer.lowering.call import LayerCall
from fastinfer.util.nest import flatten

_OF_ANY_DTYPE = ("cast", "reshape", "expand_dims", "squeeze", "concatenate", "stack", "any", "all")
_OF_MIXED_KINDS = ("where", "where_by_rows", "switch", "gather", "one_hot", "fill", "constant")


def find_function(module: str, name: str) -> Callable[[LayerCall, Tensor], Tensor] | None:
    """The function of one tensor that has this `__module__` and `__name__`, if it is certainly known."""
    dotted = defined_as(module, name)
    if dotted is None or _bound(callees_of(dotted)[0][0], [None], {}) is None:
        return None

    def function(call: LayerCall, x: Tensor) -> Tensor:
        try:
            result = call_function(call, dotted, [x], {})
        except Untranslatable as reason:
            raise call.unsupported(f"{dotted} cannot be applied: {reason}") from reason
        if not isinstance(result, Tensor):
            raise call.unsupported(f"{dotted} does not give one tensor")
        return result

    return function


def call_function(call: LayerCall, dotted: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    require_known([arguments, keywords])
    groups = callees_of(dotted, call.writer)
    for group in groups:
        readings = [(callee, given) for callee in group if (given := _bound(callee, arguments, keywords))]
        if len(readings) > 1 and not _agree(*readings):
            raise Untranslatable(
                f"{dotted} is not the same in TensorFlow 1 and 2, and the file may be from either"
            )
        if readings:
            return _apply(call, dotted, *readings[0])
    raise Untranslatable(f"{dotted} is implemented for the arguments {list(groups[0][0].parameters)}")


_Arguments = tuple[list[Any], dict[str, Any]]  # the operands and the settings


def _bound(callee: Callee, arguments: Sequence[Any], keywords: dict[str, Any]) -> _Arguments | None:
    """None if the arguments do not fit the function."""
    parameters = {key: default for key, default in callee.parameters.items() if not key.startswith("*")}
    surplus = arguments[len(parameters) :]
    if callee.module.startswith("tensorflow"):
        keywords = {key: value for key, value in keywords.items() if key != "name"}
    positional = dict(zip(parameters, arguments, strict=False))
    given = parameters | positional | keywords
    if (
        len(given) > len(parameters)
        or (surplus and len(parameters) == len(callee.parameters))
        or positional.keys() & keywords.keys()
        or not isinstance(given.get("name"), str | None)
        or any(x is REQUIRED for x in given.values())
    ):
        return None
    operands = [given.pop(key) for key, default in parameters.items() if default is REQUIRED]
    given.pop("name", None)
    return [*operands, *surplus], given


def _agree(first: tuple[Callee, _Arguments], second: tuple[Callee, _Arguments]) -> bool:
    """Whether a call means the same in TensorFlow 1 and 2."""
    (old, (operands, settings)), (new, (new_operands, new_settings)) = first, second
    if new.operation == "where":
        ranks = {x.rank for x in flatten([operands, settings]) if isinstance(x, Tensor)}
        return len(ranks - {0}) <= 1

    def chosen(callee: Callee, values: dict[str, Any]) -> set[str]:
        return {key for key, value in values.items() if value is not callee.parameters[key]}

    common = settings.keys() & new_settings.keys()
    names = chosen(old, settings), chosen(new, new_settings)
    is_alike = names[0] & common == names[1] & common and names[1] <= common
    return old.operation == new.operation and is_alike and len(operands) <= len(new_operands)


def _apply(call: LayerCall, dotted: str, callee: Callee, arguments: _Arguments) -> Any:
    (operands, settings), name = arguments, callee.operation
    tensors = [x for x in flatten(operands) if isinstance(x, Tensor)]
    needs_floats = callee.module == "agreed" and name not in (*_OF_ANY_DTYPE, *COMPOSITIONS)
    if needs_floats and not all(x.is_float for x in tensors):
        raise Untranslatable(f"{dotted} of integers is one thing in keras.ops, another in the backend")
    if name.startswith("where"):
        require_one_kind([] if callee.module == "ops" else settings)
    elif (
        name not in _OF_MIXED_KINDS and "image." not in dotted and (callee.module != "ops" or name == "clip")
    ):
        require_one_kind(operands)
    if name.endswith("reverse") and any(type(x) is bool for x in flatten(operands)):
        raise Untranslatable("reverse is not implemented for flags, as TensorFlow took before 1.0")
    if name in COMPOSITIONS:
        return COMPOSITIONS[name](call, *operands, **settings)
    if callee.module == "ops":
        if "data_format" in settings:
            settings["data_format"] = settings["data_format"] or image_data_format(call)
        rules = call.writer if call.writer.has_keras_ops else KERAS_3
    elif callee.module == "activations" and not dotted.startswith("tf_keras."):
        rules = call.writer
    else:
        rules = tensorflow_rules(call)
    return apply(call, rules, name, *operands, **settings)
