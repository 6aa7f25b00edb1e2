"""Refuses a file that does not say which Keras wrote it, if that makes a difference."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats import ModelFile
from fastinfer.graph.equality import are_equal

if TYPE_CHECKING:
    from fastinfer.lowering.lower import Lowered


def lower_for_each_release(saved: ModelFile, lower: Callable[[ModelFile], Lowered]) -> Lowered:
    """The one meaning that the model has in all the releases that could have written it."""
    lowered = lower(saved)
    for rival in saved.writer.rivals:
        other = copy.copy(saved)
        other.writer = replace(rival, rivals=(saved.writer,))
        try:
            is_same = _mean_the_same(lowered, lower(other))
        except ModelFileError:  # so that release cannot have written it
            continue
        except UnsupportedError:
            is_same = False
        if not is_same:
            raise UnsupportedError(
                f"The file does not say which Keras wrote it, and this model gives other results in "
                f"{rival} than in {saved.writer}. Add the version that it was trained with to "
                f'the outermost object of its JSON, as in {{"keras_version": "{rival}", ...}}, '
                "or save it whole as .keras."
            )
    return lowered


def _mean_the_same(a: Lowered, b: Lowered) -> bool:
    left, right = ([*x.graph.outputs, *x.graph.updates] for x in (a, b))
    return a.outputs == b.outputs and are_equal(left, right)
