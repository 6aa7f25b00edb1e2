"""The names that a model's tensors have in a SavedModel, or would get from the Keras that saved it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from fastinfer.api.model import Model
from fastinfer.lowering.feeds import Port


def input_names(model: Model) -> list[str]:
    saved, names = model._built.saved, model.input_names
    if model._derivatives or saved.code.whole or not saved.network.is_subclassed:
        return names
    if model._generation >= 3:
        return _numbered(["args_0"] * len(names))
    return _by_path(model._built.lowered.inputs, "input")


def output_names(model: Model) -> list[str]:
    saved, outputs = model._built.saved, model._built.lowered.outputs
    if model._derivatives:  # no Keras has named these
        return _numbered(model.output_names)
    if model._generation < 3 and not saved.code.whole:
        return _by_path(outputs, "output") if saved.network.is_subclassed else _numbered(model.output_names)
    if isinstance(outputs, dict) and all(isinstance(port, Port) for port in outputs.values()):
        return sorted(outputs)
    return [f"output_{i}" for i in range(len(model.outputs))]


def aliases(own: Iterable[str], given: Collection[str]) -> dict[str, str]:
    """For each unnamed input of Keras 3, the name in `given` that stands for it.

    A file calls such an input input_layer_N. An export of the model that was trained calls it keras_tensor_M,
    and the file does not hold M. But both numbers count up as the inputs are made.
    """
    layers, tensors = _counted("input_layer", own), _counted("keras_tensor", given)
    is_match = len(layers) == len(tensors) and not any(name in given for name in layers)
    return dict(zip(layers, tensors, strict=True)) if is_match else {}


def _counted(stem: str, names: Iterable[str]) -> list[str]:
    found = (name for name in names if re.fullmatch(rf"{stem}(_[0-9]+)?", name))
    return sorted(found, key=lambda name: (len(name), name))


def _by_path(ports: Any, stem: str, path: str = "") -> list[str]:
    """Keras 2's names for the tensors of a subclassed model: by their keys, and by places counted from 1."""
    if isinstance(ports, Port):
        return [path or f"{stem}_1"]
    if isinstance(ports, dict):
        parts = [(f"{path}_{key}" if path else str(key), ports[key]) for key in sorted(ports)]
    else:
        parts = [(f"{path or stem}_{i}", each) for i, each in enumerate(ports, 1)]
    return [name for longer, each in parts for name in _by_path(each, stem, longer)]


def _numbered(names: list[str]) -> list[str]:
    """Makes repeated names unique: x, x_1, x_2."""
    seen: Counter[str] = Counter()
    result: list[str] = []
    for name in names:
        candidate = name
        while candidate in result:
            seen[name] += 1
            candidate = f"{name}_{seen[name]}"
        result.append(candidate)
    return result
