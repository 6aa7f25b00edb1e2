"""From straight-line instructions to the statements that they came from."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastinfer.formats.bytecode.instructions import instructions
from fastinfer.formats.bytecode.marshalled import Code, OtherVersion, Slice, Unreadable
from fastinfer.formats.bytecode.windows import Restoring

_MOST_INSTRUCTIONS, _DEEPEST = 1000, 50
_STARRED_OR_GENERATOR = 0x04 | 0x08 | 0x20 | 0x80 | 0x200
# By the argument of BINARY_OP, which goes on with their in-place forms.
_OPERATORS = (
    *(ast.Add, ast.BitAnd, ast.FloorDiv, ast.LShift, ast.MatMult, ast.Mult, ast.Mod),
    *(ast.BitOr, ast.Pow, ast.RShift, ast.Sub, ast.Div, ast.BitXor),
)
_BY_NAME = {kind.__name__: kind for kind in _OPERATORS}
_COMPARISONS = (ast.Lt, ast.LtE, ast.Eq, ast.NotEq, ast.Gt, ast.GtE)
_COMMON_CONSTANTS = {7: None, 8: "", 9: True, 10: False, 11: -1}  # the others serve asserts and loops

_Statement = ast.Assign | ast.Import | ast.ImportFrom | ast.Return


@dataclass(frozen=True)
class Function:
    parameters: tuple[str, ...]
    bound: dict[str, Any]  # the defaults, and the values that it closes over
    body: tuple[_Statement, ...]  # each name is assigned once

    @property
    def imports(self) -> dict[str, str]:
        """The full name of what each imported name stands for."""
        return {
            alias.asname or alias.name: f"{getattr(each, 'module', '')}.{alias.name}".lstrip(".")
            for each in self.body
            if isinstance(each, ast.Import | ast.ImportFrom)
            for alias in each.names
        }

    def __str__(self) -> str:
        statements = [ast.unparse(ast.fix_missing_locations(statement)) for statement in self.body]
        return f"{', '.join(self.parameters)} -> {'; '.join(statements).removeprefix('return ')}"


def decompile(
    code: Code, version: int, restore: Restoring, defaults: Sequence[Any], closure: Sequence[Any]
) -> Function:
    parameters = code.local_names[: code.argument_count]
    if len(parameters) != code.argument_count or len(defaults) > len(parameters):
        raise OtherVersion
    if code.handles_exceptions:
        raise Unreadable("its function handles exceptions")
    if any(isinstance(x, Code) for x in code.constants):
        raise Unreadable("its function holds another function, or a comprehension")
    reading = _Reading(code, version)
    try:
        for count, (name, argument) in enumerate(instructions(code.instructions, version, restore)):
            if reading.body and isinstance(reading.body[-1], ast.Return):
                raise OtherVersion
            if count == _MOST_INSTRUCTIONS:
                raise Unreadable("its function is too long")
            reading.follow(name, argument)
    except LookupError:  # an index beyond a table or the stack
        raise OtherVersion from None
    if reading.stack or not (reading.body and isinstance(reading.body[-1], ast.Return)):
        raise OtherVersion
    if code.flags & _STARRED_OR_GENERATOR or code.keyword_only_count:
        raise Unreadable("its function has starred or keyword-only parameters")
    if len(closure) != len(code.free_names):
        raise Unreadable(f"the file lacks the values of {', '.join(code.free_names)}")
    if any(_depth(statement) > _DEEPEST for statement in reading.body):
        raise Unreadable("its function is nested too deeply")
    bound = [
        *zip(parameters[::-1], defaults[::-1], strict=False),
        *zip(code.free_names, closure, strict=True),
    ]
    return Function(parameters, dict(bound), tuple(reading.body))


class _Reading:
    def __init__(self, code: Code, version: int) -> None:
        self._code = code
        self._cells = code.local_names if version >= 11 else code.free_names
        self._current = dict(enumerate(code.local_names[: code.argument_count]))  # each local's latest name
        self._taken = {*self._current.values(), *(set(code.names) - set(code.local_names)), *code.free_names}
        self._keywords: Any = ()
        self.stack: list[ast.expr] = []
        self._imported: dict[ast.expr, str] = {}  # the full names of the modules on the stack
        self.body: list[_Statement] = []

    def follow(self, name: str, argument: int) -> None:
        stack = self.stack
        match name:
            case "IMPORT_NAME":
                level, wanted = self._pop(2)
                if getattr(level, "value", None) != 0:
                    raise Unreadable("its function has a relative import")
                path = self._code.names[argument]
                self._push_module(path if isinstance(wanted, ast.Tuple) else path.partition(".")[0])
            case "IMPORT_FROM":
                self._push_module(f"{self._imported[stack[-1]]}.{self._code.names[argument]}")
            case "LOAD_ATTR" if stack[-1] in self._imported:  # `import a.b as c`, up to Python 3.6
                self._push_module(f"{self._imported[stack.pop()]}.{self._code.names[argument]}")
            case "POP_TOP":
                if stack.pop() not in self._imported:
                    raise Unreadable("its function has a statement that is no assignment or import")
            case "STORE_FAST" if stack[-1] in self._imported:
                self._current[argument] = self._new_name(self._code.local_names[argument])
                module, _, last = self._imported[stack.pop()].rpartition(".")
                names = [
                    ast.alias(last, None if last == self._current[argument] else self._current[argument])
                ]
                self.body.append(ast.ImportFrom(module, names, 0) if module else ast.Import(names))
            case "RETURN_VALUE":
                self.body.append(ast.Return(stack.pop()))
            case "STORE_FAST":
                self._current[argument] = self._new_name(self._code.local_names[argument])
                self.body.append(ast.Assign([ast.Name(self._current[argument])], stack.pop()))
            case "UNPACK_SEQUENCE" if argument <= _DEEPEST:
                parts: list[ast.expr] = [ast.Name(self._new_name("part")) for _ in range(argument)]
                self.body.append(ast.Assign([ast.Tuple(parts)], stack.pop()))
                stack += parts[::-1]
            case "SWAP":
                stack[-1], stack[-argument] = stack[-argument], stack[-1]
            case "KW_NAMES":
                self._keywords = self._code.constants[argument]
            case _:
                stack.append(self._expression(name, argument))

    def _push_module(self, path: str) -> None:
        self.stack.append(ast.Constant(None))  # it only holds the place
        self._imported[self.stack[-1]] = path

    def _expression(self, name: str, argument: int) -> ast.expr:
        match name:
            case "LOAD_CONST":
                return _literal(self._code.constants[argument])
            case "LOAD_SMALL_INT":
                return ast.Constant(argument)
            case "LOAD_COMMON_CONSTANT":
                if argument not in _COMMON_CONSTANTS:
                    raise Unreadable("its function has an assert or a loop")
                return ast.Constant(_COMMON_CONSTANTS[argument])
            case "LOAD_FAST" | "LOAD_GLOBAL" | "LOAD_DEREF":
                names = {"LOAD_FAST": self._current, "LOAD_GLOBAL": self._code.names}.get(name, self._cells)
                return ast.Name(names[argument])  # type: ignore[index]
            case "LOAD_ATTR":
                return ast.Attribute(self.stack.pop(), self._code.names[argument])
            case "USub" | "Invert":
                return ast.UnaryOp(ast.USub() if name == "USub" else ast.Invert(), self.stack.pop())
            case "BUILD_TUPLE" | "BUILD_LIST":
                return (ast.Tuple if name == "BUILD_TUPLE" else ast.List)(self._pop(argument))
            case "BUILD_MAP":
                items = self._pop(2 * argument)
                return ast.Dict([*items[::2]], items[1::2])
            case "BUILD_CONST_KEY_MAP":
                if not isinstance(keys := self.stack.pop(), ast.Tuple) or len(keys.elts) != argument:
                    raise OtherVersion
                return ast.Dict([*keys.elts], self._pop(argument))
            case "BUILD_SLICE" | "BINARY_SLICE":
                bounds = self._pop(3 if (name, argument) == ("BUILD_SLICE", 3) else 2)
                key = ast.Slice(
                    *(None if isinstance(x, ast.Constant) and x.value is None else x for x in bounds)
                )
                return key if name == "BUILD_SLICE" else ast.Subscript(self.stack.pop(), key)
            case "CALL" | "CALL_KW" | "CALL_WITH_PAIRS":
                return self._call(name, argument)
        left, right = self._pop(2)
        match name, left, right:
            case "BINARY_SUBSCR", _, _:
                return ast.Subscript(left, right)
            case "COMPARE_OP", _, _:
                return ast.Compare(left, [_COMPARISONS[argument]()], [right])
            case "LIST_EXTEND", ast.List([]), ast.Tuple(items):
                return ast.List(items)
        return ast.BinOp(
            left, ((_OPERATORS * 2)[argument] if name == "BINARY_OP" else _BY_NAME[name])(), right
        )

    def _call(self, name: str, count: int) -> ast.Call:
        if name == "CALL_WITH_PAIRS":
            pairs = self._pop(2 * (count >> 8))
            keywords, values = ast.Tuple(pairs[::2]), [*self._pop(count & 0xFF), *pairs[1::2]]
        else:
            keywords = self.stack.pop() if name == "CALL_KW" else _literal(self._keywords)  # type: ignore[assignment]
            values, self._keywords = self._pop(count), ()
        names = [getattr(item, "value", None) for item in getattr(keywords, "elts", [None])]
        if len(names) > len(values) or not all(isinstance(x, str) and x.isidentifier() for x in names):
            raise OtherVersion
        split = len(values) - len(names)
        named = [ast.keyword(key, value) for key, value in zip(names, values[split:], strict=True)]
        return ast.Call(self.stack.pop(), values[:split], named)

    def _pop(self, count: int) -> list[ast.expr]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _new_name(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name


def _literal(value: Any, depth: int = 0) -> ast.expr:
    if depth > _DEEPEST or (isinstance(value, tuple | str | bytes) and len(value) > 4 * _DEEPEST):
        raise Unreadable("its function has too large a constant")
    if isinstance(value, frozenset | Code):
        raise Unreadable("its function has a set")
    if isinstance(value, Slice):
        return ast.Slice(*(None if x is None else _literal(x, depth + 1) for x in value.bounds))
    return (
        ast.Tuple([_literal(x, depth + 1) for x in value])
        if isinstance(value, tuple)
        else ast.Constant(value)
    )


def _depth(root: ast.AST) -> int:
    depth, level = 0, [root]
    while level:
        depth, level = depth + 1, [child for node in level for child in ast.iter_child_nodes(node)]
    return depth
