"""Opens the pickle that `Bundle.pickled` wrote, with the wheel's own copy of fastinfer's code."""

from __future__ import annotations

import pickle
from importlib import import_module
from types import FunctionType
from typing import Any

_ROOT = __name__.removesuffix(".export.in_wheel.restore")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_moved(module), name)


def restore(path: str) -> Any:
    with open(path, "rb") as file:  # noqa: PTH123  # pathlib is slow to import
        return _Unpickler(file).load()


def empty_closure(module: str, factory: str) -> Any:
    return getattr(import_module(_moved(module)), factory)()


def fill_closure(function: FunctionType, state: tuple[dict[str, Any], Any, Any]) -> None:
    """A step of its own, since functions may close over each other."""
    values, function.__defaults__, function.__kwdefaults__ = state
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        cell.cell_contents = values[name]


def _moved(module: str) -> str:
    return _ROOT + module.removeprefix("fastinfer") if module.startswith("fastinfer.") else module
