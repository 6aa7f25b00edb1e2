"""A saved function, with all that it needs to run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fastinfer.formats.stored import StoredArray
from fastinfer.formats.tensorflow.graph import Function, Library
from fastinfer.formats.tensorflow.tensors import Shape


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: Shape


@dataclass(frozen=True)
class Signature:
    """Both dicts are sorted by key."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


@dataclass(frozen=True)
class Variable:
    name: str  # as in the program that saved it: "dense/kernel"
    array: StoredArray


@dataclass(frozen=True, eq=False)
class Table:
    """A lookup table. No key occurs twice, and strings are `bytes` objects."""

    keys: NDArray[Any]
    values: NDArray[Any]


Capture = Variable | Table | NDArray[Any]  # an array is a constant


@dataclass(frozen=True, eq=False)
class Program:
    """The `TensorSpec`s in `inputs`, in `flatten`'s order, and then `captures` are the function's parameters.

    Likewise those in `outputs` are its results. Other leaves are Python values that were fixed when it was
    traced. A signature has a dict on either side. A traced call has `(args, kwargs)` as its `inputs`.
    """

    function: Function
    library: Library  # only the functions that `function` reaches
    captures: tuple[Capture, ...]
    inputs: Any
    outputs: Any
    argument_names: tuple[str, ...] = ()  # of a traced call's positional parameters
