"""Translates the syntax tree of a function, one node at a time, into operations of the graph."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from fastinfer.formats.bytecode import Function
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.code import plain_values
from fastinfer.layers.code.applying import (
    OPERATORS,
    Untranslatable,
    apply,
    known_shape,
    require_known,
    require_one_kind,
    tensorflow_rules,
)
from fastinfer.layers.code.compositions import dtype_of
from fastinfer.layers.code.functions import VALUES, callees_of, imported_as, locate
from fastinfer.layers.code.library import call_function
from fastinfer.layers.common.fourier import Complex
from fastinfer.lowering.call import LayerCall
from fastinfer.util.nest import flatten

_ARITHMETIC = (*plain_values.ON_NUMBERS, ast.MatMult)
_BUILT_INS_ON_TENSORS = ("builtins.sum", "builtins.pow")


class _Top(NamedTuple):
    values: Tensor
    indices: Tensor


class Names:
    """Tells what the names in a function stand for: its own values, what it imports, or globals."""

    def __init__(self, function: Function, generation: int) -> None:
        self._function, self._generation = function, generation
        self._imports = function.imports
        assigned = (
            x for each in function.body if isinstance(each, ast.Assign) for x in ast.walk(each.targets[0])
        )
        self._own = {
            *function.parameters,
            *function.bound,
            *(x.id for x in assigned if isinstance(x, ast.Name)),
        }

    def full_name(self, node: ast.AST) -> str | None:
        """None for anything but a dotted name that starts with a module's or a global one."""
        attributes = []
        while isinstance(node, ast.Attribute):
            attributes.append(node.attr)
            node = node.value
        if not isinstance(node, ast.Name) or node.id in self._own:
            return None
        first = self._imports.get(node.id)
        dotted = ".".join([first or node.id, *reversed(attributes)])
        return dotted if first else imported_as(dotted, self._generation)

    def unknown(self) -> Iterator[str]:
        """What it imports or uses, and no table lists."""
        # Importing another module may do anything, even if its name is never used.
        yield from (x for x in self._imports.values() if locate(x)[0] in ("", "builtins", "agreed"))
        pending: list[ast.AST] = [*self._function.body]
        while pending:
            if (dotted := self.full_name(node := pending.pop())) is None:
                pending += ast.iter_child_nodes(node)
            elif not _is_listed(dotted):
                yield dotted.removeprefix("builtins.")


def _is_listed(dotted: str) -> bool:
    module, name = locate(dotted)
    is_plain = dotted in plain_values.FUNCTIONS or dotted in _BUILT_INS_ON_TENSORS
    return is_plain or name in VALUES.get(module, ()) or bool(callees_of(dotted))


class Translation:
    """Values are tensors, plain numbers, and lists of them. No object of Python's is ever reached."""

    def __init__(self, call: LayerCall, function: Function, values: dict[str, Any]) -> None:
        self._call, self._function, self._values = call, function, values
        self._names = Names(function, call.writer.generation)
        self._inputs = flatten(values[function.parameters[0]])

    def run(self) -> Any:
        *statements, last = self._function.body
        for statement in statements:
            if isinstance(statement, ast.Assign):
                self._assign(statement.targets[0], self._value(statement.value))
        assert isinstance(last, ast.Return)
        return self._value(last.value)

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._values[name] = value
            case ast.Tuple(parts) if isinstance(value, list | tuple) and len(value) == len(parts):
                for part, item in zip(parts, value, strict=True):
                    self._assign(part, item)
            case _:
                raise Untranslatable("only a list of the right length can be unpacked")

    def _value(self, node: ast.expr | None) -> Any:
        if node is None:
            return None
        if (dotted := self._names.full_name(node)) is not None:
            module, name = locate(dotted)
            if name not in VALUES.get(module, ()):
                raise Untranslatable(f"{ast.unparse(node)} is implemented only as a call")
            return VALUES[module][name]
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._values[name]
            case ast.Tuple(items) | ast.List(items):
                values = plain_values.bounded([self._value(item) for item in items])
                return tuple(values) if isinstance(node, ast.Tuple) else values
            case ast.Dict(keys, items):
                pairs = {self._value(key): self._value(x) for key, x in zip(keys, items, strict=True)}
                if all(isinstance(key, str) for key in pairs):
                    return plain_values.bounded(pairs)
            case ast.Slice(start, stop, step):
                return slice(*map(self._value, (start, stop, step)))
            case ast.Subscript(owner, key):
                return self._item(self._value(owner), self._value(key))
            case ast.UnaryOp(kind, operand):
                return self._operator(type(kind), self._value(operand))
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
                return self._operator(type(kind), self._value(left), self._value(right))
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner), name)
            case ast.Call(callee, arguments, keywords) if dotted := self._names.full_name(callee):
                settings = {str(each.arg): self._value(each.value) for each in keywords}
                return self._result(dotted, [self._value(x) for x in arguments], settings)
            case ast.Call(ast.Attribute(owner, name), [], []):
                return self._attribute(self._value(owner), f"{name}()")
        raise Untranslatable(f"{ast.unparse(node)} is not implemented")

    def _attribute(self, owner: Any, name: str) -> Any:
        match owner, name:
            case Tensor(), "shape" | "get_shape()" | "_keras_shape":
                return known_shape(owner)
            case Tensor(), "ndim":
                return owner.rank
            case Tensor(), "dtype":
                is_half = owner.dtype == "float32" and self._call.policy in ("float16", "bfloat16")
                is_input = any(owner is x for x in self._inputs)
                return self._call.policy if is_half and is_input else dtype_of(self._call, owner)
            case _Top(), "values" | "indices":
                return getattr(owner, name)
            case tuple(), "as_list()":
                return list(owner)
            case tuple(), "ndims" | "rank":
                return len(owner)
            case (int(), "value") | (str(), "base_dtype" | "name"):  # of TensorFlow's Dimension and DType
                return owner
        require_known(owner)
        raise Untranslatable(f"the attribute {name} is not implemented")

    def _item(self, owner: Any, key: Any) -> Any:
        parts = flatten([(x.start, x.stop, x.step) if isinstance(x, slice) else x for x in flatten(key)])
        require_known(parts)
        is_basic = not isinstance(key, list) and not any(type(x) is bool for x in parts)
        if isinstance(owner, Tensor | Complex) and is_basic:
            return apply(self._call, tensorflow_rules(self._call), "getitem", owner, key)
        if isinstance(owner, dict) and isinstance(key, str):
            return owner[key]
        is_plain = all(x is ... or isinstance(x, int | None) for x in parts)
        if isinstance(owner, list | tuple | np.ndarray) and is_basic and is_plain:
            return plain_values.bounded(owner[key])
        raise Untranslatable("only lists and tensors can be indexed, by integers and slices")

    def _operator(self, kind: type, *operands: Any) -> Any:
        call, tensors = self._call, [x for x in operands if isinstance(x, Tensor)]
        if not (any(isinstance(x, Tensor | Complex) for x in operands) and kind in OPERATORS):
            return plain_values.operate(kind, *operands)
        require_known(operands)
        # TensorFlow's `(x > 0) * x` is boolean, and so is its `x * (x > 0)`.
        suspects = tensors if call.is_from_tensorflow else tensors[:1]
        if kind in _ARITHMETIC and any(x.dtype == "bool" for x in suspects):
            raise Untranslatable("what arithmetic on booleans gives depends on the backend: cast them first")
        if kind is ast.Div and call.writer.has_any_backend and not all(x.is_float for x in tensors):
            raise Untranslatable("the dtype of a quotient of integers depends on the backend")
        if kind in (ast.Eq, ast.NotEq) and (
            call.writer.standalone or not call.writer.surely_runs_on_tensorflow_2
        ):
            raise Untranslatable("before TensorFlow 2, == and != do not compare the elements of tensors")
        require_one_kind(operands)
        return apply(call, tensorflow_rules(call), OPERATORS[kind], *operands)

    def _result(self, dotted: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        match dotted, arguments:
            case "builtins.abs", [Tensor() | Complex() as x]:
                return apply(self._call, tensorflow_rules(self._call), "abs", x)
            case "builtins.pow", [base, exponent]:
                return self._operator(ast.Pow, base, exponent)
            case "builtins.sum", [list(items) | tuple(items), *start] if not keywords:
                return reduce(partial(self._operator, ast.Add), [*start, *items] or [0])
            case _ if dotted in plain_values.FUNCTIONS:
                return plain_values.bounded(plain_values.FUNCTIONS[dotted](*arguments, **keywords))
            case _ if callees_of(dotted):
                result = call_function(self._call, dotted, arguments, keywords)
                return _Top(*result) if dotted.endswith(".top_k") else result
        raise Untranslatable(f"{dotted.removeprefix('builtins.')} is not implemented for these arguments")
