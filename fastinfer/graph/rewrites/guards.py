"""Facts about the weights' values that rewrites rely on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fastinfer.graph.oracle import Array, Oracle
from fastinfer.graph.tensor import Tensor


@dataclass
class Guards:
    """Compiled code serves any other weights for which the same facts hold."""

    weights: Sequence[Array]
    facts: list[Tensor] = field(default_factory=list)

    def assume(self, fact: Tensor) -> bool:
        """Whether a static boolean tensor is true throughout. If so, it is recorded as relied on."""
        holds = _true_for(self.weights, [fact])
        if holds:
            self.facts.append(fact)
        return holds

    def value_of(self, x: Tensor) -> Array:
        """Of a static tensor. Whatever the code then takes from it must also be assumed."""
        return next(Oracle(self.weights).values([x]))

    @cached_property
    def has_zeros(self) -> bool:
        """Whether pruning may have left anything to find. A few zeros may be chance."""
        return any(np.count_nonzero(x == 0) * 16 > x.size for x in self.weights if x.ndim > 1) or any(
            x.any() and not x.all() for x in self.weights if x.ndim == 1
        )

    def hold_for(self, weights: Sequence[Array]) -> bool:
        return _true_for(weights, self.facts)


def _true_for(weights: Sequence[Array], facts: Sequence[Tensor]) -> bool:
    return all(value.all() for value in Oracle(weights).values(facts))
