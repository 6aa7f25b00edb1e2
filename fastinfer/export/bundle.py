"""Copies out of fastinfer's source just the definitions that an exported wheel needs.

A wheel then reads arguments and text with the very code that fastinfer uses, and gives the same errors. It
gets source and not bytecode, since it serves every version of Python.
"""

from __future__ import annotations
import __future__

import ast
import dis
import io
import pickle
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from types import CodeType, FunctionType
from typing import Any

from fastinfer.errors import UnsupportedError
from fastinfer.export.in_wheel.restore import empty_closure, fill_closure

_SITE = Path(__file__).parents[2]
_AVAILABLE = {*sys.stdlib_module_names, "numpy", "fastinfer"}


class Bundle:
    def __init__(self) -> None:
        self._kept: dict[str, dict[tuple[int, str], str]] = {}  # of each module: source by line and name
        self._factories: dict[CodeType, str] = {}

    def add(self, module: str, name: str) -> None:
        """Adds the statements of `module` that define `name`, and all that they use."""
        lines, tree = _parsed(module)
        for statement in tree.body:
            if name not in _names_bound(statement):
                continue
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._keep(module, (statement.lineno, name), _import_of(statement, name))
            else:
                first = min(x.lineno for x in [statement, *getattr(statement, "decorator_list", ())])
                self._keep(module, (first, ""), "\n".join(lines[first - 1 : statement.end_lineno]))

    def pickled(self, value: object) -> bytes:
        """A pickle for `restore`. Adds the classes and functions in it, closures among them."""
        bundle, file = self, io.BytesIO()

        class Pickler(pickle.Pickler):
            def reducer_override(self, each: Any) -> Any:
                return bundle._reduced(each) if isinstance(each, type | FunctionType) else NotImplemented

        Pickler(file, protocol=4).dump(value)  # at 5, a newer NumPy writes arrays that an older cannot read
        return file.getvalue()

    def files(self) -> dict[PurePosixPath, str]:
        """The source of each file, by its path within the copy of the package."""
        files = {}
        for module, kept in self._kept.items():
            path = PurePosixPath(_path(module).relative_to(_SITE / "fastinfer").as_posix())
            text = "\n\n".join(["from __future__ import annotations", *(kept[key] for key in sorted(kept))])
            files[path] = re.sub(r"(?m)^( *from )fastinfer\.?", rf"\g<1>{'.' * len(path.parts)}", text) + "\n"
        return {folder / "__init__.py": "" for path in files for folder in path.parents} | files

    def _keep(self, module: str, key: tuple[int, str], source: str) -> None:
        if key in self._kept.setdefault(module, {}):
            return
        self._kept[module][key], tree = source, ast.parse(source)
        modules = _imported_modules(module)
        if isinstance(statement := tree.body[0], ast.Import | ast.ImportFrom):
            _require_available(getattr(statement, "module", statement.names[0].name))
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("fastinfer"):
                for alias in node.names:
                    self.add(node.module, alias.name)
            elif isinstance(node, ast.Attribute) and (holder := getattr(node.value, "id", None)) in modules:
                self.add(modules[holder], node.attr)
        code = compile(tree, module, "exec", __future__.annotations.compiler_flag)
        # Annotations are never evaluated, but a dataclass looks this one name up.
        for name in {*_names_read(code), *re.findall("ClassVar", source)}:
            self.add(module, name)

    def _reduced(self, each: type | FunctionType) -> Any:
        _require_available(module := each.__module__)
        if not module.startswith("fastinfer"):
            return NotImplemented
        if isinstance(each, type) or "<" not in each.__qualname__:
            self.add(module, each.__qualname__.partition(".")[0])
            return NotImplemented
        code = each.__code__
        if code not in self._factories:
            self._factories[code] = name = f"_closure_{len(self._factories)}"
            self._keep(module, (sys.maxsize, name), _factory(name, module, code))
        cells = {
            name: x.cell_contents for name, x in zip(code.co_freevars, each.__closure__ or (), strict=True)
        }
        state = cells, each.__defaults__, each.__kwdefaults__
        return empty_closure, (module, self._factories[code]), state, None, None, fill_closure


def _require_available(module: str) -> None:
    if module.partition(".")[0] not in _AVAILABLE:
        raise UnsupportedError(f"reading this model's inputs takes {module}, but a wheel has only NumPy")


def _path(module: str) -> Path:
    place = _SITE.joinpath(*module.split("."))
    return place / "__init__.py" if place.is_dir() else place.with_suffix(".py")


@cache
def _parsed(module: str) -> tuple[list[str], ast.Module]:
    if not _path(module).exists():
        raise UnsupportedError(f"reading this model's inputs takes {module}, which a wheel cannot carry")
    source = _path(module).read_text(encoding="utf-8")
    return source.split("\n"), ast.parse(source)


@cache
def _imported_modules(module: str) -> dict[str, str]:
    """The modules of fastinfer that `module` imports whole, by the names that it gives them."""
    imports = (x for x in _parsed(module)[1].body if isinstance(x, ast.ImportFrom))
    full = {alias.asname or alias.name: f"{x.module}.{alias.name}" for x in imports for alias in x.names}
    return {name: path for name, path in full.items() if path.startswith("fastinfer.") and _is_module(path)}


def _is_module(name: str) -> bool:
    """Whether there is a file of just this name. On Windows and macOS, `exists` ignores the case."""
    return _path(name).exists() and name.islower()


@cache
def _names_bound(node: ast.AST) -> frozenset[str]:
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
            return frozenset({name})
        case ast.alias(name, asname):
            return frozenset({asname or name.partition(".")[0]})
        case ast.comprehension() | ast.Lambda():
            return frozenset()
    return frozenset().union(*map(_names_bound, ast.iter_child_nodes(node)))


def _names_read(code: CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_read(constant)


def _import_of(statement: ast.Import | ast.ImportFrom, name: str) -> str:
    names = [alias for alias in statement.names if name in _names_bound(alias)]
    is_plain = isinstance(statement, ast.Import)
    return ast.unparse(ast.Import(names) if is_plain else ast.ImportFrom(statement.module, names, 0))  # type: ignore[union-attr]


def _factory(name: str, module: str, code: CodeType) -> str:
    """The source of a function that makes a closure of `code`, whose cells are yet to be filled."""
    lines, tree = _parsed(module)
    node = _definition(tree, code)
    defaults = [x for x in (*node.args.defaults, *node.args.kw_defaults) if x]
    outer = {x.id for default in defaults for x in ast.walk(default) if isinstance(x, ast.Name)}
    head = f"def {name}({', '.join(f'{x}=None' for x in sorted({*code.co_freevars, *outer}))}):"
    source, indent = ast.get_source_segment("\n".join(lines), node), " " * node.col_offset
    if isinstance(node, ast.Lambda):
        return f"{head}\n    return ({source})"
    return f"{head}\n{indent}{source}\n{indent}return {node.name}"


def _definition(tree: ast.Module, code: CodeType) -> ast.FunctionDef | ast.Lambda:
    """The innermost function whose body has an instruction of `code`. A line may have several lambdas."""
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and end and column]
    found = []
    for node in ast.walk(tree):  # from the outside in
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first, last = node.body[0], node.body[-1]
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            first = last = node.body  # type: ignore[assignment]
        else:
            continue
        begin, end = (first.lineno, first.col_offset), (last.end_lineno, last.end_col_offset)
        found += [node] * any(begin <= start < end for start in starts)
    return found[-1]
