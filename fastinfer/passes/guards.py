"""Facts about the weights' values that rewrites rely on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from functools import cached_property

import numpy as np

from fastinfer.graph.graph import substituted
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.graph.tensor import Tensor, constant
from fastinfer.util.record import Record


class Guards(Record, eq=False):
    """The facts that passes have assumed. Compiled code serves any weights for which they hold."""

    weights: Sequence[Array]
    facts: list[Tensor] = field(default_factory=list)
    _remembered: dict[Tensor, Tensor] = field(default_factory=dict)  # as constants

    def assume(self, fact: Tensor) -> bool:
        """Whether a static boolean tensor is true throughout. If so, it is recorded as relied on."""
        holds = bool(self.value_of(fact).all())
        if holds:
            self.facts.append(fact)
        return holds

    def value_of(self, x: Tensor) -> Array:
        """The value of a static tensor. Whatever the code then takes from it must also be assumed."""
        x = substituted(x, dict(self._remembered)) if self._remembered else x
        return next(Oracle(self.weights).values([x]))

    def remember(self, x: Tensor) -> Tensor:
        """`x`, whose value is kept: for a small but costly static tensor that later facts build on."""
        self._remembered[x] = constant(self.value_of(x), x.dtype)
        return x

    @cached_property
    def weight_count(self) -> int:
        return sum(x.size for x in self.weights)

    @cached_property
    def has_zeros(self) -> bool:
        """Whether pruning may have left anything to find. A few zeros may be chance."""
        return any(np.count_nonzero(x == 0) * 16 > x.size for x in self.weights if x.ndim > 1) or any(
            x.any() and not x.all() for x in self.weights if x.ndim == 1
        )


def all_hold(facts: Sequence[Tensor], weights: Sequence[Array]) -> bool:
    return all(value.all() for value in Oracle(weights).values(facts))
