"""The inputs of a model whose file declares none, such as a subclassed one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastinfer.api.model import Model
from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.scoring.parts import Request
from fastinfer.scoring.sources import first_rows
from fastinfer.util.nest import flatten, map_structure

FORM = "[NAME=]DTYPE[:SIZExSIZE...]"
ADVICE = f"Describe each input with --input-spec {FORM}, as in int32:20, float32:28x28x1 or string"

_DTYPES = "float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 bool string"
_PATTERN = re.compile(rf"(?:(.+)=)?({'|'.join(_DTYPES.split())})(?::([1-9]\d{{0,8}}(?:x[1-9]\d{{0,8}})*))?")
_OPEN_SIZE = 128  # stands in for a size that Keras remembers as open


@dataclass(frozen=True)
class InputSpec:
    name: str  # its key, if the model takes a dict
    dtype: str
    sizes: tuple[int, ...]  # of one row
    is_assumed: bool = False  # whether the dtype is, since Keras forgot it

    @staticmethod
    def parse(text: str) -> InputSpec:
        if not (found := _PATTERN.fullmatch(text)):
            raise InputError(f"{text!r} is not {FORM}, as in ids=int32:20, with a dtype among: {_DTYPES}")
        return InputSpec(found[1] or "", found[2], tuple(map(int, found[3].split("x"))) if found[3] else ())

    def row(self) -> Array:
        """A batch of one row. It takes no memory, since only its shape and dtype are read."""
        value = np.array("", object) if self.dtype == "string" else np.zeros((), self.dtype)
        return np.broadcast_to(value, (1, *self.sizes))


@dataclass(frozen=True)
class Rows:
    """A file that the model will be run on, with the flags that choose among its arrays."""

    path: Path
    columns: Sequence[str] = ()
    keep: Sequence[str] = ()

    @property
    def holds_arrays(self) -> bool:
        """Whether it is a .npy or .npz file, and no pipe, which could be read only once."""
        return self.path.suffix.lower() in (".npy", ".npz") and self.path.is_file()


def as_given(specs: Sequence[InputSpec]) -> Any:
    """The specs in the structure of the model's argument: one, a list, or a dict if they have names."""
    names = {spec.name for spec in specs}
    if names == {""}:
        return specs[0] if len(specs) == 1 else list(specs)
    if "" in names or len(names) < len(specs):
        raise InputError("--input-spec: give each input a name of its own, or none a name")
    return {spec.name: spec for spec in specs}


def as_found(model: Model, rows: Rows | None) -> Any:
    """The specs by what Keras remembers of the model. A .npy or .npz file of `rows` corrects that."""
    from fastinfer.api.first_call import declared_by_keras, dtype_for

    saved = model._unbuilt
    assert saved is not None
    try:
        names, declared = declared_by_keras(saved) if saved.network.is_subclassed else (None, {})
    except InputError:
        names, declared = None, {}
    specs = {
        name: InputSpec(name, dtype, tuple(n or _OPEN_SIZE for n in shape[1:]), dtype == "float32")
        for name, (dtype, shape) in declared.items()
    }
    ports = [Port(name, (), "") for name in flatten(names or "input")]
    if rows and rows.holds_arrays:
        arrays = first_rows(rows.path, Request(ports, 1, rows.columns, rows.keep))
        names = names or "input"
        for port, x in zip(ports, arrays, strict=True):
            specs[port.name] = InputSpec(port.name, dtype_for(x), x.shape[1:])
    if names is None:
        raise InputError(f"the file records no input shape. {ADVICE}")
    return map_structure(specs.__getitem__, names)
