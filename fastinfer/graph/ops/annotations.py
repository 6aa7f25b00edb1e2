"""What a lowering knows about a derivative, beyond the steps that compute the value.

Outside `annotating`, each function returns its tensor itself. So a model that is not differentiated has no
annotation to stand in the way of a pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import TypeAlias

from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import Tensor

# From a result and its operands to one partial derivative. Booleans stand for 1 and 0, and None for 0.
Partial: TypeAlias = "Callable[..., Tensor | float | None]"

_IS_ON = ContextVar("annotating", default=False)


@contextmanager
def annotating(is_on: bool = True) -> Iterator[None]:
    token = _IS_ON.set(is_on)
    try:
        yield
    finally:
        _IS_ON.reset(token)


def annotated(op: p.Annotation, y: Tensor, *operands: Tensor) -> Tensor:
    is_needed = _IS_ON.get() and y.is_float and not y.is_static
    return Tensor(op, (y, *operands), y.shape, y.dtype) if is_needed else y


def with_slope(y: Tensor, x: Tensor, slope: Partial) -> Tensor:
    """`y`, an elementwise function of `x` whose derivative is `slope(y, x)`.

    That settles a kink, or avoids an overflow. A slope that reads only `y` also spares a kernel storing `x`.
    """
    return annotated(p.Slopes((slope,)), y, x)


def slopes(*partials: Partial) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """`with_slope` as a decorator, for a function of any number of tensors."""

    def decorate(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return wraps(function)(lambda *xs: annotated(p.Slopes(partials), function(*xs), *xs))

    return decorate


def with_derivative_of(exact: Tensor, shortcut: Tensor) -> Tensor:
    """`shortcut`, which has the values of `exact` but not its derivative. Only that gets the longer way."""
    return exact if _IS_ON.get() else shortcut


def stop_gradient(x: Tensor) -> Tensor:
    return annotated(p.Slopes(()), x)


def distinct(x: Tensor) -> Tensor:
    """`x` as a tensor of its own, whose derivative counts its own readers and not the others of `x`."""
    return with_slope(x, x, lambda y, x: 1)


def without_derivative(y: Tensor, what: str) -> Tensor:
    """`y`, but a derivative that passes through it is refused, in the name of `what`."""
    return annotated(p.Opaque(what), y)
