"""Lambda layers: their syntax tree is translated, one node at a time, into operations of the graph."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any

from fastinfer.formats import Layer, flatten
from fastinfer.formats.lambdas import Function, Unreadable, read_function
from fastinfer.graph import ops
from fastinfer.graph.dims import Symbolic
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.call import LayerCall
from fastinfer.layers.code.applying import OPERATORS, TENSORFLOW, apply
from fastinfer.layers.code.functions import CALLEES, GETTERS, REQUIRED, VALUES, locate
from fastinfer.layers.registry import layer

_IGNORED_KEYS = (
    *("function", "function_type", "module", "output_shape", "output_shape_type", "output_shape_module"),
    *("mask_type", "mask_module"),
)
_ON_NUMBERS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}
_LARGEST_INTEGER, _LARGEST_EXPONENT, _MOST_ITEMS, _MOST_AXES = 1 << 63, 64, 1000, 32
_OF_ANY_DTYPE = ("cast", "reshape", "expand_dims", "squeeze", "concatenate", "stack", "any", "all")
_ARITHMETIC = (*_ON_NUMBERS, ast.MatMult)
_OPEN_SIZE = object()


def _objection(node: Layer) -> str | None:
    try:
        function = read_function(node.config)
    except Unreadable as objection:
        return str(objection)
    if node.config.get("mask") is not None:
        return "it computes a mask of its own"
    unknown = [name for name in _global_names(function) if not _is_listed(*locate(name, 2))]
    return f"its function ({function}) uses {unknown[0]}, which is not in the table" if unknown else None


def _global_names(function: Function) -> Iterator[str]:
    assigned = (
        x for each in function.body if isinstance(each, ast.Assign) for x in ast.walk(each.targets[0])
    )
    own = {*function.parameters, *function.bound, *(x.id for x in assigned if isinstance(x, ast.Name))}
    pending: list[ast.AST] = [*function.body]
    while pending:
        if (name := _dotted(node := pending.pop())) is None:
            pending += ast.iter_child_nodes(node)
        elif name.partition(".")[0] not in own:
            yield name


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _is_listed(module: str, name: str) -> bool:
    is_getter = module in ("backend", "agreed") and name in GETTERS
    return is_getter or name in CALLEES.get(module, ()) or name in VALUES.get(module, ())


@layer(
    "Lambda", ignores=_IGNORED_KEYS, objection=_objection, note="[simple ones](custom-code.md#lambda-layers)"
)
def lambda_layer(call: LayerCall, inputs: Any) -> Any:
    function, arguments = read_function(call.layer.config), call.setting("arguments", None) or {}
    first, *others = function.parameters
    names = {**function.bound, **arguments, first: inputs}
    if {"mask", "training"} & set(others) or not set(arguments) <= set(others) <= set(names):
        raise call.unsupported(f"its function takes {others}, and the file gives it {list(arguments)}")
    translation = _Translation(call, names)
    try:
        results = translation.run(function)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise call.unsupported(f"its function ({function}) cannot be translated: {error}") from error
    if not all(isinstance(y, Tensor) for y in flatten(results)):
        raise call.unsupported("its function returns something that is no tensor")
    masked = [x for x, mask in zip(flatten(inputs), flatten(call.mask), strict=False) if mask is not None]
    if any(y in masked for y in flatten(results)):
        raise call.unsupported("it returns a masked input as it is, and whether the mask stays is in doubt")
    return results


class _Translation:
    """Values are tensors, plain numbers, and lists of them. No object of Python's is ever reached."""

    def __init__(self, call: LayerCall, names: dict[str, Any]) -> None:
        self._call, self._names = call, names
        self._tensorflow = call.writer if call.writer.generation < 3 else TENSORFLOW

    def run(self, function: Function) -> Any:
        *assignments, last = function.body
        for statement in assignments:
            assert isinstance(statement, ast.Assign)
            value, target = self._value(statement.value), statement.targets[0]
            if isinstance(target, ast.Tuple) and not isinstance(value, list | tuple):
                raise TypeError("only a list can be unpacked")
            pairs = (
                zip(target.elts, value, strict=True) if isinstance(target, ast.Tuple) else [(target, value)]
            )
            self._names |= {str(_dotted(name)): item for name, item in pairs}
        return self._value(last.value)

    def _value(self, node: ast.expr | None) -> Any:
        match node:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self._names:
                return self._names[name]
            case ast.Tuple(items) | ast.List(items):
                values = [self._value(item) for item in items]
                if (
                    len(flatten(values)) + sum(str(x).count("[") + str(x).count("(") for x in values)
                    > _MOST_ITEMS
                ):
                    raise ValueError("a list is too long")
                return tuple(values) if isinstance(node, ast.Tuple) else values
            case ast.Slice(start, stop, step):
                return slice(*map(self._value, (start, stop, step)))
            case ast.Subscript(owner, key):
                return self._item(self._value(owner), self._value(key))
            case ast.UnaryOp(kind, operand):
                return self._operator(type(kind), self._value(operand))
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
                return self._operator(type(kind), self._value(left), self._value(right))
            case ast.Attribute(owner, "shape") if isinstance(x := self._value(owner), Tensor):
                return _known_shape(x)
            case ast.Attribute() if (found := self._global(node))[1] in VALUES.get(found[0], ()):
                return VALUES[found[0]][found[1]]
            case ast.Call(callee, arguments, keywords):
                settings = {str(each.arg): self._value(each.value) for each in keywords}
                return self._result(callee, [self._value(x) for x in arguments], settings)
        raise ValueError(f"{ast.unparse(node)} is not in the table")

    def _global(self, node: ast.expr) -> tuple[str, str]:
        name = _dotted(node) or ""
        return (
            ("", "") if name.partition(".")[0] in self._names else locate(name, self._call.writer.generation)
        )

    def _item(self, owner: Any, key: Any) -> Any:
        _require_known([(x.start, x.stop, x.step) if isinstance(x, slice) else x for x in flatten(key)])
        if (
            isinstance(owner, Tensor)
            and not isinstance(key, list)
            and not any(type(x) is bool for x in flatten(key))
        ):
            return apply(self._call, self._tensorflow, "getitem", owner, key)
        if isinstance(owner, list | tuple) and isinstance(key, int | slice):
            return owner[key]
        raise TypeError("only lists and tensors can be indexed, by integers and slices")

    def _operator(self, kind: type, *operands: Any) -> Any:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        if kind is ast.Add and all(type(x) is tuple and len(x) < _MOST_AXES for x in operands):
            return operands[0] + operands[1]
        _require_known(operands)
        if tensors and kind in OPERATORS:
            # TensorFlow's `(x > 0) * x` is boolean, and so is its `x * (x > 0)`.
            suspects = tensors if self._call.is_from_tensorflow else tensors[:1]
            if kind in _ARITHMETIC and any(x.dtype == "bool" for x in suspects):
                raise TypeError("what arithmetic on booleans gives depends on the backend: cast them first")
            if kind is ast.Div and self._call.writer.generation >= 3 and not all(x.is_float for x in tensors):
                raise TypeError("the dtype of a quotient of integers depends on the backend")
            _require_one_kind(operands)
            return apply(self._call, self._tensorflow, OPERATORS[kind], *operands)
        are_numbers = all(isinstance(x, int | float) for x in operands)
        if not (are_numbers and kind in _ON_NUMBERS) or (
            kind is ast.Pow and abs(operands[1]) > _LARGEST_EXPONENT
        ):
            raise TypeError(f"the operator {kind.__name__} is not implemented for these operands")
        result = _ON_NUMBERS[kind](*operands)
        if isinstance(result, complex) or (isinstance(result, int) and abs(result) >= _LARGEST_INTEGER):
            raise OverflowError("a number is out of range")
        return result

    def _result(self, callee: ast.expr, arguments: list[Any], settings: dict[str, Any]) -> Any:
        module, name = self._global(callee)
        if module in ("backend", "agreed") and name in GETTERS and not (arguments or settings):
            return GETTERS[name]
        if module == "ops" and self._call.writer.generation < 3:
            raise ValueError(f"Keras 2 has no keras.ops, so {ast.unparse(callee)} is in doubt")
        if (found := CALLEES.get(module, {}).get(name)) is None:
            doubt = ": in Keras 3, it may be of the backend module or of keras.ops" * (module == "agreed")
            raise ValueError(f"{ast.unparse(callee)} is not in the table{doubt}")
        positional = dict(zip(found.parameters, arguments, strict=False))
        given = found.parameters | positional | settings
        is_surplus = len(given) > len(found.parameters) or len(arguments) > len(positional)
        if is_surplus or positional.keys() & settings.keys() or any(x is REQUIRED for x in given.values()):
            raise TypeError(
                f"{ast.unparse(callee)} is implemented for the arguments {list(found.parameters)}"
            )
        _require_known(given)
        operands = [given.pop(key) for key in list(given)[: found.operands]]
        if module == "agreed" and name in ("shape", "argmax", "argmin"):
            raise TypeError(f"the result of {ast.unparse(callee)} has another type in keras.ops")
        if (
            module == "agreed"
            and name not in _OF_ANY_DTYPE
            and not all(x.is_float for x in _tensors(operands))
        ):
            raise TypeError(f"{ast.unparse(callee)} of integers is something else in keras.ops")
        if module != "ops" or name == "clip":
            _require_one_kind(operands[name == "where" :])
        match found.operation:
            case "shape" if module == "ops":
                return tuple(n if isinstance(n, int) else ops.cast(n, "int32") for n in operands[0].shape)
            case "mean" if module != "ops" and getattr(operands[0], "dtype", None) == "bool":
                operands[0] = ops.cast(operands[0], "float32")
            case "where" if (
                self._call.writer.generation < 3 and len({getattr(x, "rank", 0) for x in operands} - {0}) > 1
            ):
                raise TypeError("TensorFlow 1 and 2 broadcast the condition of `where` differently")
            case "l2_normalize" if self._call.writer.backend == "theano":
                given["epsilon"] = GETTERS["epsilon"]
            case "int_shape":
                return _known_shape(*operands)
            case "backend_sqrt":
                return ops.sqrt(ops.maximum(*operands, 0))
            case "backend_relu":
                given["negative_slope"] = given.pop("alpha")
        rules = self._call.writer if module == "ops" else self._tensorflow
        return apply(self._call, rules, found.operation.removeprefix("backend_"), *operands, **given)


def _tensors(operands: Any) -> list[Tensor]:
    return [x for x in flatten(operands) if isinstance(x, Tensor)]


def _require_one_kind(operands: Any) -> None:
    tensors = _tensors(operands)
    if tensors and not any(x.is_float for x in tensors) and float in map(type, flatten(operands)):
        raise TypeError(
            "what a float beside a tensor of integers gives depends on the backend: cast it first"
        )


def _known_shape(x: Tensor) -> tuple[object, ...]:
    """An open size is None or a number, by how Keras is called. So this one fails if it is used."""
    return tuple(_OPEN_SIZE if isinstance(size, Symbolic) else size for size in x.shape)


def _require_known(values: Any) -> None:
    if any(x is _OPEN_SIZE for x in flatten(values)):
        raise TypeError("it uses a size that is open, such as that of the batch or the length of a stream")
