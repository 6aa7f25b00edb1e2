"""A compiled model as a plain record, which is all that the runtime gets to see of it."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, Literal, Protocol, TypeAlias

from numpy.typing import NDArray

from fastinfer.util.record import Record

Array: TypeAlias = NDArray[Any]


class Expression(Protocol):
    """A size that depends on those of the inputs. Of an input, it is one bare symbol, and prints as that."""

    def at(self, symbols: Mapping[str, int]) -> int: ...


Size: TypeAlias = "int | Expression"


def evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    return size if isinstance(size, int) else size.at(symbols)


class Spec(Record):
    dtype: str
    shape: tuple[Size, ...]


class SizeCheck(Record):
    """A condition that the sizes of a call must satisfy."""

    left: Size
    relation: Literal["==", ">="]
    right: Size
    message: str

    def violation(self, symbols: Mapping[str, int]) -> str | None:
        left, right = evaluate(self.left, symbols), evaluate(self.right, symbols)
        holds = (operator.eq if self.relation == "==" else operator.ge)(left, right)
        return None if holds else f"{self.message} (needs {left} {self.relation} {right})"


class Signature(Record):
    """The arrays that a compiled model takes and gives, on any device."""

    inputs: list[Spec]
    outputs: list[Spec]
    states: list[Spec]  # of fixed shapes
    conditions: list[SizeCheck]
    rows_are_independent: bool


class Code(Protocol):
    """Machine code that stays loaded as long as this object lives. `cpu/entry.py` describes its functions."""

    def address(self, function: str) -> int: ...


class Compiled(Record):
    signature: Signature
    code: Code
    weights: Array  # bytes, laid out as the code reads them
    symbols: list[str]  # in the order in which the code takes their values
    block_rows: Size  # how many it runs at a time
    failures: list[str]  # the message for each status from 1 on
