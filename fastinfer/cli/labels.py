"""Turns a classifier's scores into its likeliest classes, by name."""

from __future__ import annotations

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastinfer.api.model import Model
from fastinfer.errors import InputError
from fastinfer.graph import primitives as p
from fastinfer.graph.oracle import Array
from fastinfer.scoring.writers import Scored


@dataclass(frozen=True)
class Ranking:
    labels: Array  # names, or else numbers
    top: int

    @staticmethod
    def of(model: Model, file: Path | None, top: int) -> Ranking:
        sizes = [size for size in model.outputs[0].shape[1:] if size != 1] or [1]
        if len(model.outputs) > 1 or len(sizes) > 1 or sizes[0] is None:
            shapes = [port.shape for port in model.outputs]
            raise InputError(f"--labels and --top need one output, with a score for each class, not {shapes}")
        if sizes[0] == 1 and not _ends_in_sigmoid(model):
            raise InputError("--labels and --top take a single score only if it comes from a sigmoid")
        count = max(sizes[0], 2)
        labels = np.array(_read(file), object) if file else np.arange(count)
        if len(labels) != count:
            raise InputError(f"{file} has {len(labels)} labels, but the model has {count} classes")
        return Ranking(labels, min(top, count))

    def applied(self, part: Scored) -> Scored:
        (y,) = part.outputs.values()
        y = y.reshape(len(y), math.prod(y.shape[1:]))
        scores = np.hstack([1 - y, y]) if y.shape[1] == 1 else y
        if np.isnan(scores).any():
            raise InputError("a score is NaN, so the classes have no order: leave out --labels and --top")
        order = np.argsort(-scores.astype("float64"), kind="stable")
        endings = [f"_{i + 1}" for i in range(self.top)] if self.top > 1 else [""]
        labels, outputs = dict(part.kept), {}
        for ending, classes in zip(endings, order.T, strict=False):
            outputs[_unused(f"score{ending}", part.kept)] = scores[np.arange(len(y)), classes]
            labels[_unused(f"label{ending}", part.kept)] = self.labels[classes]
        return Scored(labels, outputs)


def _unused(name: str, taken: dict[str, Any]) -> str:
    return _unused(f"{name}.1", taken) if name in taken else name


def _ends_in_sigmoid(model: Model) -> bool:
    y = model._built.lowered.graph.outputs[0]
    while isinstance(y.op, p.Reshape | p.View | p.Require | p.Annotation) or y.op == p.Elementwise("cast"):
        y = y.inputs[0]
    return y.op == p.Elementwise("sigmoid")


def _read(file: Path) -> list[str]:
    data = file.read_bytes()
    try:  # JSON's rule serves any text: a byte-order mark or zero bytes say which UTF it is
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text: save it so") from None
    if file.suffix.lower() == ".json" or text.lstrip().startswith(("{", '["')):
        with suppress(ValueError, KeyError, TypeError, IndexError):
            return _of_json(json.loads(text))
        raise InputError(
            f"{file} must be a JSON list of names, or an object that pairs names and numbers from 0"
        )
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    numbered = [
        re.fullmatch(r"(\d{1,9})[\s,;:]+(.+)", line) for line in lines
    ]  # as Teachable Machine has them
    names = {int(found[1]): found[2] for found in numbered if found}
    return [names[i] for i in range(len(lines))] if sorted(names) == [*range(len(lines))] else lines


def _of_json(document: Any) -> list[str]:
    match document:
        case list(names) | {"labels": list(names)}:  # the second is Teachable Machine's metadata
            return list(map(str, names))
        case dict() if all(type(number) is int for number in document.values()):  # Keras's `class_indices`
            by_number = {number: name for name, number in document.items()}
            return [by_number[i] for i in range(len(document))]
    names = [document[str(i)] for i in range(len(document))]
    return [str(name[-1] if isinstance(name, list) else name) for name in names]  # ImageNet's has an id first
