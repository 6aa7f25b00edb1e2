"""Finds the random number generators that a user's code may draw from.

Their state shows a draw even where two traces come out alike, as they often do after a branch on one.
"""

from __future__ import annotations

import inspect
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np


def random_states(code: Sequence[Any]) -> list[bytes]:
    """The state of the global generators, and of those that these layers or functions hold or can name."""
    own = [state for each in code for x in _within_reach(each) if (state := _state_of(x))]
    return [pickle.dumps(state) for state in (np.random.get_state(), random.getstate(), *own)]


def _state_of(x: Any) -> Any:
    kind = type(x)  # `isinstance` would wake a lazy module
    if issubclass(kind, np.random.Generator):
        return x.bit_generator.state
    if issubclass(kind, np.random.RandomState):
        return x.get_state(legacy=False)
    return issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom) and x.getstate()


def _within_reach(code: Any) -> Iterator[Any]:
    for owner in (code, *type(code).__mro__):
        yield from list(getattr(owner, "__dict__", {}).values())
    function = inspect.unwrap(getattr(type(code), "call", code))
    yield from list(getattr(function, "__globals__", {}).values())
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # a cell that is still empty
            yield cell.cell_contents
