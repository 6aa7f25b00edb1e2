"""Imports a Python file or module that the user names. `sys.path` stays as it is."""

from __future__ import annotations

import hashlib
import importlib
import os
import sys
import traceback
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from fastinfer.errors import InputError


def import_named(name: str) -> ModuleType:
    """The module of a file, a package's folder or a dotted name."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    require_present(name)
    file = _file_of(name)
    try:
        return _import_file(file.resolve()) if file else _import_module(name)
    except (Exception, SystemExit) as error:  # the user's code may fail in any way
        reason = _reason(error, file.parent if file else Path())
        raise InputError(f"--custom-objects: cannot import {name}: {reason}") from error


def require_present(name: str) -> None:
    """Refuses a typing error without running any code."""
    if file := _file_of(name):
        if not file.is_file():
            raise InputError(f"--custom-objects: there is no file {str(file)!r}")
    elif not (_origin(package := name.partition(".")[0]) or _in_folder(package, Path())):
        raise InputError(f"--custom-objects: there is no module {package!r}")


def _file_of(name: str) -> Path | None:
    if all(part.isidentifier() for part in name.split(".")) and not name.endswith(".py"):
        return None
    return Path(name, "__init__.py") if Path(name).is_dir() else Path(name)


def _in_folder(name: str, folder: Path) -> ModuleSpec | None:
    return PathFinder.find_spec(name, [str(folder.resolve())])


def _import_file(file: Path) -> ModuleType:
    """It goes by its own name, so that a later file can import it, unless another module has that name."""
    name = file.parent.name if file.name == "__init__.py" else file.stem
    if not name.isidentifier() or _origin(name) not in (None, file):
        name = f"custom_objects_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    spec = spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert spec is not None
    return sys.modules.get(name) or _execute(spec)


def _origin(name: str) -> Path | None:
    """The file that `import name` would give, or None if it would fail."""
    if name in sys.modules:
        return Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
    spec = find_spec(name)
    return Path(spec.origin or "").resolve() if spec else None


def _import_module(name: str) -> ModuleType:
    """Looks in the working folder last, and only for this one name."""
    package = name.partition(".")[0]
    if _origin(package) is None and (spec := _in_folder(package, Path())):
        _execute(spec)
    return importlib.import_module(name)


def _execute(spec: ModuleSpec) -> ModuleType:
    module = sys.modules[spec.name] = module_from_spec(spec)
    assert spec.loader is not None
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


def _reason(error: BaseException, folder: Path) -> str:
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing and missing.isidentifier() and _in_folder(missing, folder):
        return (
            f"it imports its neighbour {missing!r}, and only what is named is imported. Name that in an "
            f"earlier --custom-objects, or add {folder.resolve()} to PYTHONPATH"
        )
    if isinstance(error, ImportError) and "relative import" in str(error):
        return "it has a relative import. Name it as a module of its package, as in mypackage.layers"
    frames = traceback.extract_tb(error.__traceback__)
    own = next((frame for frame in frames if frame.name == "<module>"), None)
    place = f" ({own.filename}, line {own.lineno})" if own else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}{place}"
