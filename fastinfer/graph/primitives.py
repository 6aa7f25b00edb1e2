"""The operations that a graph is made of. `oracle.py` gives each its exact meaning.

A primitive holds only its settings. Operands, shape and dtype belong to the `Tensor` that it makes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from fastinfer.graph.dims import Dim, Shape, Symbolic
from fastinfer.graph.formula import Formula


@dataclass(frozen=True)
class Primitive:
    def sizes(self) -> Shape:
        """Its settings that may depend on run-time sizes."""
        return ()


# Leaves


@dataclass(frozen=True)
class Input(Primitive):
    index: int


@dataclass(frozen=True)
class Weight(Primitive):
    """An array of the model file. Code never depends on its values, except through a guard."""

    index: int


@dataclass(frozen=True)
class Constant(Primitive):
    array: NDArray[Any]

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)


@dataclass(frozen=True)
class Precompute(Primitive):
    """`function(*operands, *settings)` in NumPy. The operands are static, so it runs only at load time."""

    function: Callable[..., NDArray[Any]]
    settings: tuple[Hashable, ...] = ()


@dataclass(frozen=True)
class State(Primitive):
    """An array that starts as zeros and lasts from call to call. `Graph.updates` gives its next value."""

    index: int


@dataclass(frozen=True)
class Arange(Primitive):
    """start, start + 1, ... as int64. This is how a run-time size becomes a value."""

    start: Dim

    def sizes(self) -> Shape:
        return (self.start,)


# Layout: these compute nothing, and mostly copy nothing


@dataclass(frozen=True)
class Reshape(Primitive):
    pass


@dataclass(frozen=True)
class View(Primitive):
    """A strided view: a transposition, slice, reversal, broadcast or sliding window, or any mix of them.

    Element 0 is the operand's element `start`. One step along axis i moves `steps[i]` along the
    operand's axis `axes[i]`, or not at all where that is None.
    """

    start: Shape
    axes: tuple[int | None, ...]
    steps: tuple[int, ...]

    def sizes(self) -> Shape:
        return self.start


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int


@dataclass(frozen=True)
class Pad(Primitive):
    """The operand, placed at `before` in an array that is otherwise `value`."""

    before: Shape
    value: float

    def sizes(self) -> Shape:
        return self.before


# Arithmetic


@dataclass(frozen=True)
class Elementwise(Primitive):
    """A function of `formula.FUNCTIONS`, or "cast", with NumPy's broadcasting."""

    function: str


@dataclass(frozen=True)
class MatMul(Primitive):
    """a[..., m, k] @ b[k, n] or b[..., k, n], plus bias[n] if there is a third operand.

    Here and in `Conv`, an int32 result may come from a static int8 matrix and an `a` of int8, or of uint8
    below 128. The sums are then exact.
    """


@dataclass(frozen=True)
class Conv(Primitive):
    """x[batch, *space, in] correlated with w[*window, in / groups, out], plus bias[out] if given.

    There is no padding: that is a `Pad`, which costs no copy.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int


ReduceKind = Literal["sum", "prod", "max", "min", "argmax", "argmin"]


@dataclass(frozen=True)
class Reduce(Primitive):
    """Reduces the last `count` axes (one, for argmax and argmin). Pooling reduces a view of windows."""

    kind: ReduceKind
    count: int


@dataclass(frozen=True)
class Softmax(Primitive):
    """Over the last axis."""


@dataclass(frozen=True)
class Standardize(Primitive):
    """(x - mean) / sqrt(variance + epsilon) over the last axis. If not `centred`, the mean counts as 0."""

    epsilon: float
    centred: bool


@dataclass(frozen=True)
class Gather(Primitive):
    """`np.take_along_axis(table, indices, axis)`. Indices are clamped, so that no read leaves the table."""

    axis: int


@dataclass(frozen=True)
class Argsort(Primitive):
    """The indices that sort the last axis from the largest value down: NaN first, and ties in order."""


@dataclass(frozen=True)
class CumSum(Primitive):
    """Running sums along the last axis."""


@dataclass(frozen=True)
class SearchSorted(Primitive):
    """For each element of x, how many entries of the sorted vector `table` are not above it."""


@dataclass(frozen=True)
class UserKernel(Primitive):
    """`function(*rows, result)` for each row of the batch. Operands that have no rows are passed whole.

    The function does not see the last slice of axis 1. That holds ones if it raised an error, or else zeros.
    """

    function: Callable[..., None]
    has_rows: tuple[bool, ...]
    checks_bounds: bool = False
    error_model: str | None = None  # Numba's. With None, only integers cannot be divided by zero


@dataclass(frozen=True)
class Fused(Primitive):
    """What one kernel does: `core` on the first `arity` operands, then `formula` on each element.

    The formula's operands are the core's result, if there is a core, and then the remaining operands.
    """

    core: Primitive | None
    arity: int
    formula: Formula


# Checks: both give their first operand unchanged


@dataclass(frozen=True)
class Require(Primitive):
    """A condition on run-time sizes, tested before anything runs."""

    left: Dim
    relation: Literal["==", ">="]
    right: Dim
    message: str


@dataclass(frozen=True)
class Check(Primitive):
    """Fails the call if the second operand, a vector of booleans, holds a true."""

    message: str


# Recurrence. A loop's body is whatever depends on its `Current` and `Carry` tensors, so rewrites need
# no notion of a subgraph, and what does not change from step to step is outside the loop by itself.


@dataclass(frozen=True, eq=False)
class Loop:
    step: Symbolic
    count: Dim


@dataclass(frozen=True)
class Current(Primitive):
    """sequence[:, step]"""

    loop: Loop


@dataclass(frozen=True)
class Carry(Primitive):
    """A value that the previous step handed on. In the first step, the operand."""

    loop: Loop
    index: int


@dataclass(frozen=True)
class Scan(Primitive):
    """Runs the loop. The operands are all its carries, and then the next value of each."""

    loop: Loop


@dataclass(frozen=True)
class History(Primitive):
    """All values of one carry of a `Scan`, the initial one first: [batch, count + 1, ...]."""

    index: int


@dataclass(frozen=True)
class Final(Primitive):
    """The last value of one carry of a `Scan`. Unlike a `History`, it needs no memory for each step."""

    index: int
