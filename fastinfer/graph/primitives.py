"""The operations that a graph is made of. `oracle.py` gives each its exact meaning.

A primitive holds its settings, and the facts that passes need about it. Operands, shape and dtype belong to
the `Tensor` that it makes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Literal

from numpy.typing import NDArray

from fastinfer.graph.dims import Dim, Shape, Symbolic, size
from fastinfer.graph.formula import Formula
from fastinfer.util.record import Record

# For each operand: its shape if it runs along the axis in question, and None if it is the same all along it.
Along = Sequence[Shape | None]


class Primitive(Record):
    """An operation. The default of each fact is the safe answer, so a subclass states only what it can."""

    may_be_static: ClassVar[bool] = True  # whether the oracle may compute it at load time, from weights alone
    has_derivative: ClassVar[bool] = True  # then `passes/derivatives/rules.py` must have it

    def sizes(self) -> Shape:
        """The settings that may depend on run-time sizes."""
        return ()

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        """Whether position i along `axis` of the result comes from position i of the operands alone.

        For axis 0, that lets a batch be cut into blocks. For axis 1 too, it lets a sequence be streamed.
        """
        return False

    def depth(self, shape: Shape, operands: Sequence[Shape]) -> Dim:
        """The multiply-adds for each element of the result. It only decides how work is shared out."""
        return 0


class Core(Primitive):
    """A primitive that is the main loop of a kernel. Elementwise work that follows it joins that kernel."""

    takes_epilogue: ClassVar[bool] = True  # False if it uses its result as working memory


class RowWise(Core):
    """A core that maps each vector along the last axis to one of the same length."""

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return axis < len(shape) - 1


# Leaves


class Leaf(Primitive):
    """A primitive whose result depends on no other tensor of a call."""

    has_derivative = False


class Input(Leaf):
    """An array that the caller passes."""

    index: int

    may_be_static = False

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return True


class Weight(Leaf):
    """An array of the model file. Code never depends on its values, except through a guard."""

    index: int


class Constant(Leaf, eq=False):
    """An array that the architecture decides. A scalar one is written into the code."""

    array: NDArray[Any]
    unrounded: NDArray[Any] | None = None  # the float64 that it was made from, if any


class Precompute(Leaf):
    """`function(*operands, *settings)` in NumPy. The operands are static, so it runs only at load time."""

    function: Callable[..., NDArray[Any]]
    settings: tuple[Hashable, ...] = ()


class State(Leaf):
    """An array that starts as zeros and lasts from call to call. `Graph.updates` gives its next value."""

    index: int

    may_be_static = False


class Arange(Core):
    """start, start + 1, ... as int64. This is how a run-time size becomes a value."""

    start: Dim

    has_derivative = False

    def sizes(self) -> Shape:
        return (self.start,)


# Layout: these compute nothing, and mostly copy nothing


class Reshape(Primitive):
    """The same elements in the same order, under another shape."""

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return axis == 0  # a row may become several, as long as they stay in order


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

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        if (source := operands[0]) is None:
            return self.axes[axis] is None
        is_whole = (self.start[axis], self.axes[axis], self.steps[axis]) == (0, axis, 1)
        moved_by_others = [self.axes[i] for i, length in enumerate(shape) if i != axis and length != 1]
        return is_whole and shape[axis] == source[axis] and axis not in moved_by_others


class Concat(Primitive):
    """The operands, joined along `axis`."""

    axis: int

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return axis != self.axis


class Pad(Primitive):
    """The operand, placed at `before` in an array that is otherwise `value`."""

    before: Shape
    value: float

    def sizes(self) -> Shape:
        return self.before

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return operands[0] is not None and operands[0][axis] == shape[axis]


# Arithmetic


class Elementwise(Primitive):
    """A function of `formula.FUNCTIONS`, or "cast", with NumPy's broadcasting."""

    function: str

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return _are_aligned(shape, operands)


class MatMul(Core):
    """a[..., m, k] @ b[k, n] or b[..., k, n], plus bias[n] if there is a third operand.

    Here and in `Conv`, an int32 result may come from a static int8 matrix and an `a` of int8, or of uint8
    below 128. The sums are then exact.
    """

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return axis < len(shape) - 2 or (axis == len(shape) - 2 and not any(operands[1:]))

    def depth(self, shape: Shape, operands: Sequence[Shape]) -> Dim:
        return operands[1][-2]


class Conv(Core):
    """x[batch, *space, in] correlated with w[*window, in / groups, out], plus bias[out] if given.

    There is no padding: that is a `Pad`, which costs no copy.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        x, *weights = operands
        is_one_to_one = x is not None and x[axis] == shape[axis] and (1, *self.strides, 0)[axis] == 1
        return is_one_to_one and not any(weights)

    def depth(self, shape: Shape, operands: Sequence[Shape]) -> Dim:
        return size(operands[1][:-1])


ReduceKind = Literal["sum", "prod", "max", "min", "argmax", "argmin"]


class Reduce(Core):
    """A reduction of the last `count` axes (one, for argmax or argmin). Pooling reduces a view of windows."""

    kind: ReduceKind
    count: int

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return True  # it is an axis of the result, so it is not reduced


class Softmax(RowWise):
    """exp(x) / sum(exp(x)) over the last axis."""


class Standardize(RowWise):
    """(x - mean) / sqrt(variance + epsilon) over the last axis. If not `centred`, the mean counts as 0."""

    epsilon: float
    centred: bool


class Gather(Core):
    """`np.take_along_axis(table, indices, axis)`. Indices are clamped, so that no read leaves the table."""

    axis: int

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return axis != self.axis or operands[0] is None


class Argsort(RowWise):
    """The indices that sort the last axis from the largest value down: NaN first, and ties in order."""

    takes_epilogue = False
    has_derivative = False


class CumSum(RowWise):
    """Running sums along the last axis."""


class SearchSorted(Core):
    """`np.searchsorted(table, x, side="right")`, for the operands x and table."""

    has_derivative = False

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return operands[1] is None


class UserKernel(Core):
    """`function(*rows, result)` for each row of the batch. Operands that have no rows are passed whole.

    The function does not see the last slice of axis 1. That holds ones if it raised an error, or else zeros.
    """

    function: Callable[..., None]
    has_rows: tuple[bool, ...]
    checks_bounds: bool = False
    error_model: str | None = None  # Numba's. With None, only integers cannot be divided by zero

    takes_epilogue = False
    has_derivative = False

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return axis == 0 and self.has_rows == tuple(x is not None for x in operands)


class Fused(Primitive):
    """One kernel's work: `core` on the first `arity` operands, then `formula` on each element.

    The formula's operands are the core's result, if there is a core, and then the remaining operands.
    """

    core: Core | None
    arity: int
    formula: Formula

    may_be_static = False
    has_derivative = False  # derivatives are taken before fusion

    def sizes(self) -> Shape:
        return self.core.sizes() if self.core else ()

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        own, others = operands[: self.arity], operands[self.arity :]
        return _are_aligned(shape, others) and (self.core is None or self.core.keeps_axis(axis, shape, own))

    def depth(self, shape: Shape, operands: Sequence[Shape]) -> Dim:
        return self.core.depth(shape, operands) if self.core else 0


# Checks: both give their first operand unchanged


class Require(Primitive):
    """A condition on run-time sizes, tested before anything runs."""

    left: Dim
    relation: Literal["==", ">="]
    right: Dim
    message: str

    may_be_static = False

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return True


class Check(Primitive):
    """A test that fails the call if the second operand, a vector of booleans, holds a true."""

    message: str

    may_be_static = False


# Annotations. They are made only while a model is lowered to be differentiated, and are gone after that.


class Annotation(Primitive):
    """The first operand, unchanged, but with another derivative than that of the steps that made it.

    That derivative is with respect to the other operands. With none, it is zero.
    """

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return True


class Slopes(Annotation):
    """An elementwise function y of some xs. `partials[i](y, *xs)` is its derivative by `xs[i]`."""

    partials: tuple[Callable[..., Any], ...]


class Pooled(Annotation):
    """The sums or maxima of the second operand's windows. Of equal maxima, only the first counts."""

    kind: ReduceKind
    window: tuple[int, ...]
    strides: tuple[int, ...]


class Opaque(Annotation):
    """A result whose derivative is not known. `what` names its maker."""

    what: str

    has_derivative = False


# Recurrence. A loop's body is whatever depends on its `Current` and `Carry` tensors, so rewrites need
# no notion of a subgraph, and what does not change from step to step is outside the loop by itself.


class Loop(Record, eq=False):
    """The identity of one loop, whose counter `step` runs up to `count`."""

    step: Symbolic
    count: Dim


class Current(Primitive):
    """The slice `sequence[:, step]` that one step of a loop reads."""

    loop: Loop

    may_be_static = False

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return axis == 0


class Carry(Primitive):
    """A value that the previous step handed on. In the first step, the operand."""

    loop: Loop
    index: int

    may_be_static = False

    def keeps_axis(self, axis: int, shape: Shape, operands: Along) -> bool:
        return axis == 0


class Scan(Primitive):
    """The whole loop. The operands are all its carries, and then the next value of each."""

    loop: Loop


class History(Primitive):
    """All values of one carry of a `Scan`, the initial one first: [batch, count + 1, ...]."""

    index: int


class Final(Primitive):
    """The last value of one carry of a `Scan`. Unlike a `History`, it needs no memory for each step."""

    index: int


def _are_aligned(shape: Shape, operands: Along) -> bool:
    """Whether broadcasting leaves the axes of these operands where they are."""
    return all(len(x) == len(shape) for x in operands if x is not None)
