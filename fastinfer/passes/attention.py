"""Finds attention in a graph, however it was spelled: built in, traced, or read from a SavedModel.

    result = (softmax(logits(queries @ keys', *terms)) * factor(*terms)) @ values

Masks are followed back to the vectors that they are made of, such as a padding mask and two ranges of
positions. So nothing of the size queries x keys has to exist.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.formula import Formula, Term
from fastinfer.graph.graph import Graph, layers_of, substituted
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.simplify import permutation, scalar_value

HIDDEN = -9e8  # a logit, or a term added to one, at which a key gets no weight beside any ordinary score
_DEEPEST = 12  # operations that are followed back

Users = Mapping[Tensor, Sequence[Tensor | None]]
Axes = tuple[int | None, ...]  # for each axis of a tensor: the axis of the scores that it runs along


class Attention(p.Core):
    """A whole attention. It exists only within the passes that need to see one.

    The operands are the queries, the keys and the values, each as [..., step, feature], and then the terms:
    masks, positions and biases that broadcast to [..., query, key]. The operands of each formula are one
    number of a pair of a query and a key, and then the terms.
    """

    logits: Formula  # of the score
    hidden: Formula | None  # whether a mask hides the key from the query. It does not read the score
    factor: Formula | None  # of the logit
    zeroed: float | None  # the logit of hidden keys, if the factor sets their weights to zero

    def keeps_axis(self, axis: int, shape: Shape, operands: p.Along) -> bool:
        return axis < len(shape) - 2

    def depth(self, shape: Shape, operands: Sequence[Shape]) -> Dim:
        return operands[1][-2] * (operands[1][-1] + shape[-1]) // shape[-1]


def with_attention(graph: Graph, is_wanted: Callable[[Tensor], bool]) -> Graph | None:
    """The graph with an `Attention` for each whose scores and weights nothing else reads, if it has any."""
    if not any(isinstance(x.op, p.Softmax) and x.rank > 2 for x in graph.tensors()):
        return None
    graph = graph.rebuild(lambda x, _: x.inputs[0] if _only_renames(x) else None)
    users = graph.users()
    found = {y: x for y in graph.tensors() if (x := _attention_at(y, users)) is not None and is_wanted(x)}
    new: dict[Tensor, Tensor] = {}

    def rule(y: Tensor, original: Tensor) -> Tensor:
        new[original] = _reshaped(substituted(found[original], new), y.shape) if original in found else y
        return new[original]

    return graph.rebuild(rule) if found else None


def spelled_out(op: Attention, queries: Tensor, keys: Tensor, values: Tensor, *terms: Tensor) -> Tensor:
    """An attention in plain primitives."""
    logits = applied(op.logits, [ops.matmul(queries, ops.move_axis(keys, -1, -2)), *terms])
    weights = ops.softmax(logits)
    if op.zeroed is not None:
        weights = ops.where(logits.inputs[0], weights, 0)
    elif op.factor:
        weights = weights * applied(op.factor, [logits, *terms])
    return ops.matmul(weights, values)


def _attention_at(y: Tensor, users: Users) -> Tensor | None:
    if not isinstance(y.op, p.MatMul) or len(y.inputs) != 2 or y.is_static or not y.is_float:
        return None
    weights, values = y.inputs
    after = _path_to(weights, p.Softmax)
    before = after and _path_to(after[-1].inputs[0], p.MatMul)
    if not (after and before) or len((scores := before[-1]).inputs) != 2 or len(after) > 2:
        return None
    path = [y, *after, *before]
    if any(not set(users[x]) <= set(path) or x.rank != y.rank for x in path[1:]):
        return None
    queries, keys = scores.inputs
    if (keys.rank, values.rank) != (y.rank, y.rank) or _units(scores)[-2:] != _units(weights)[-2:]:
        return None
    builder = _Builder(before)
    logit = builder.line_of(before[0])
    hidden, (factor, zeroed) = builder.hidden(logit), builder.factor(after, logit)
    if len(after) > 1 and factor is None:
        return None
    hides, scales = (None if line is None else builder.formula(line) for line in (hidden, factor))
    operands = (queries, ops.move_axis(keys, -1, -2), values, *builder.operands[1:])
    op = Attention(builder.formula(logit), hides, scales, zeroed)
    return _grouped(Tensor(op, operands, y.shape, y.dtype, layers_of(*path)))


def _grouped(y: Tensor) -> Tensor:
    """With its heads as [group, head within it], if those of a group have the same keys and values."""
    queries, (keys, values), terms = y.inputs[0], map(_before_repeat, y.inputs[1:3]), y.inputs[3:]
    if keys is None or values is None or keys.shape[1] != values.shape[1] or queries.shape[1] == 1:
        return y

    def split(shape: Shape) -> Shape:
        groups = 1 if shape[1] == 1 else keys.shape[1]
        return (shape[0], groups, shape[1] // groups, *shape[2:])

    queries, *others = (_reshaped(x, split(x.shape)) for x in (queries, *terms))
    return replace(y, inputs=(queries, keys, values, *others), shape=split(y.shape))


def _only_renames(x: Tensor) -> bool:
    """Whether `x` is a reshape from one name of a size to another, such as the lengths of two inputs."""
    if not isinstance(x.op, p.Reshape) or x.rank != x.inputs[0].rank:
        return False
    changes = [pair for pair in zip(x.shape, x.inputs[0].shape, strict=True) if pair[0] != pair[1]]
    return len(changes) == 1 and not any(isinstance(size, int) for size in changes[0])


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    """Unlike `ops.reshape`, it makes no condition of what is known to hold."""
    return x if x.shape == shape else Tensor(p.Reshape(), (x,), shape, x.dtype)


def _before_repeat(x: Tensor) -> Tensor | None:
    """[batch, group, 1, step, feature], if `x` is [batch, step, group, feature] repeated and transposed."""
    order = list(range(x.rank))
    while (inner := permutation(x)) is not None:
        order, x = [inner[axis] for axis in order], x.inputs[0]
    if order != [0, 2, 1, 3] or not isinstance(x.op, p.Reshape):
        return None
    copies = x.inputs[0]
    if not isinstance(copies.op, p.View) or copies.rank != 5 or copies.op.axes[3] is not None:
        return None
    if (*copies.shape[:2], copies.shape[4]) != (*x.shape[:2], x.shape[3]):
        return None
    return ops.transpose(replace(copies, shape=(*copies.shape[:3], 1, x.shape[3])), (0, 2, 3, 1, 4))


def _units(x: Tensor) -> list[bool]:
    return [size == 1 for size in x.shape]


def applied(formula: Formula, operands: Sequence[Tensor]) -> Tensor:
    def compute(term: Term, arguments: list[Tensor]) -> Tensor:
        if term.function == "constant":
            return ops.constant(term.value, term.dtype)
        if term.function == "cast":
            return ops.cast(arguments[0], term.dtype)
        return ops.elementwise(term.function, *arguments)

    return formula.evaluate(operands, compute)


def _path_to(x: Tensor, kind: type, depth: int = _DEEPEST) -> list[Tensor]:
    """The elementwise steps from `x` back to the nearest tensor of this kind, with both ends. Or none."""
    paths = [[x]]
    for _ in range(depth):
        if found := next((path for path in paths if isinstance(path[-1].op, kind)), None):
            return found
        steps = (path for path in paths if isinstance(path[-1].op, p.Elementwise))
        paths = [*{y: [*path, y] for path in steps for y in path[-1].inputs if not y.is_static}.values()]
    return []


class _Builder:
    """Writes tensors that broadcast to the scores as lines of one long formula."""

    def __init__(self, path: Sequence[Tensor]) -> None:
        """`path` leads back from the logits to the scores."""
        self._path, scores = path, path[-1]
        self.operands, self._rank, self._terms = [scores], scores.rank, [Term("operand", scores.dtype)]
        self._lines = {(scores, self._aligned(scores)): 0}

    def line_of(self, x: Tensor) -> int:
        return self._line(x, self._aligned(x), _DEEPEST * 2)

    def hidden(self, logit: int) -> int | None:
        """The test of whether a pair is hidden, if the last step to the logit applies a mask."""
        last = self._terms[logit]
        if last.function == "where" and not self._reads_score(last.arguments[0]):
            condition, if_true, if_false = last.arguments
            if self._is_hiding(if_true):
                return condition
            if self._is_hiding(if_false):
                return self._add(Term("xor", "bool", (condition, self._constant(True, "bool"))))
        added = [line for line in last.arguments if not self._reads_score(line)]
        if last.function == "add" and added:
            return self._add(Term("less_equal", "bool", (added[0], self._constant(HIDDEN, last.dtype))))
        if last.function == "subtract" and added == [last.arguments[1]]:
            return self._add(Term("less_equal", "bool", (self._constant(-HIDDEN, last.dtype), added[0])))
        return None

    def factor(self, after: Sequence[Tensor], logit: int) -> tuple[int | None, float | None]:
        """What multiplies the softmax, and `Attention.zeroed`."""
        weights, softmax, last = after[0], after[-1], self._terms[logit]
        others = [self.line_of(x) for x in weights.inputs if x is not softmax] if len(after) > 1 else []
        if weights.op == p.Elementwise("multiply") and others and not self._reads_score(others[0]):
            return others[0], None
        if (
            weights.op != p.Elementwise("where")
            or last.function != "where"
            or weights.inputs[1] is not softmax
        ):
            return None, None
        fill, is_alike = last.arguments[2], others == [last.arguments[0], self._constant(0, last.dtype)]
        if not (is_alike and self._is_hiding(fill) and self._terms[fill].value > -math.inf):
            return None, None
        is_kept = self._add(Term("not_equal", "bool", (0, fill)))  # quicker than to work out the mask again
        return self._add(Term("cast", last.dtype, (is_kept,))), self._terms[fill].value

    def formula(self, result: int) -> Formula:
        number = {line: i for i, line in enumerate(sorted(self._needed(result)))}
        terms = (self._terms[line] for line in number)
        return Formula(tuple(replace(x, arguments=tuple(number[i] for i in x.arguments)) for x in terms))

    def _needed(self, result: int) -> set[int]:
        needed = {result}
        for line in range(result, 0, -1):
            needed.update(self._terms[line].arguments if line in needed else ())
        return needed

    def _reads_score(self, line: int) -> bool:
        return 0 in self._needed(line)

    def _is_hiding(self, line: int) -> bool:
        return self._terms[line].function == "constant" and self._terms[line].value <= HIDDEN

    def _aligned(self, x: Tensor, axes: Sequence[int | None] | None = None) -> Axes:
        last = (range(self._rank) if axes is None else axes)[::-1]
        return tuple(None if size == 1 else axis for size, axis in zip(x.shape[::-1], last, strict=False))[
            ::-1
        ]

    def _add(self, term: Term) -> int:
        if term not in self._terms or (term.function == "constant" and math.copysign(1, term.value) < 0):
            self._terms.append(term)  # -0.0 equals 0.0, so what is negative is never shared
            return len(self._terms) - 1
        return self._terms.index(term)

    def _constant(self, value: float, dtype: str) -> int:
        return self._add(Term("constant", dtype, value=value))

    def _line(self, x: Tensor, axes: Axes, depth: int) -> int:
        if (x, axes) not in self._lines:
            self._lines[x, axes] = self._new_line(x, axes, depth)
        return self._lines[x, axes]

    def _new_line(self, x: Tensor, axes: Axes, depth: int) -> int:
        if (value := scalar_value(x)) is not None:
            return self._constant(value, x.dtype)
        is_square = {self._rank - 2, self._rank - 1} <= set(axes) or x in self._path
        if is_square and depth and isinstance(x.op, p.Elementwise):
            lines = tuple(self._line(y, self._aligned(y, axes), depth - 1) for y in x.inputs)
            return self._add(Term(x.op.function, x.dtype, lines))
        if depth and (inner := _source_axes(x, axes)) is not None:
            return self._line(x.inputs[0], inner, depth - 1)
        if isinstance(x.op, p.CumSum) and not x.is_float and (step := _filling(x.inputs[0])) is not None:
            return self._line(ops.cast((ops.arange(x.shape[-1]) + 1) * step, x.dtype), axes[-1:], 0)
        along = [axes.index(axis) if axis in axes else None for axis in range(self._rank)]
        self.operands.append(view(x, [0] * x.rank, [(i, 1, 1 if i is None else x.shape[i]) for i in along]))
        return self._add(Term("operand", x.dtype, value=len(self.operands) - 1))


def _source_axes(x: Tensor, axes: Axes) -> Axes | None:
    """The axes of the operand, if `x` only transposes or broadcasts it, or adds or drops axes of size 1."""
    if not isinstance(x.op, p.Reshape | p.View):
        return None
    source = x.inputs[0]
    if isinstance(x.op, p.Reshape):
        if [n for n in x.shape if n != 1] != [n for n in source.shape if n != 1]:
            return None
        remaining = iter(axis for axis, size in zip(axes, x.shape, strict=True) if size != 1)
        return tuple(None if size == 1 else next(remaining) for size in source.shape)
    moves = zip(x.op.axes, x.op.steps, x.shape, axes, strict=True)
    moving = [move for move in moves if move[0] is not None and move[2] != 1]
    whole = [(axis, 1, size) for axis, size in enumerate(source.shape) if size != 1]
    if set(x.op.start) - {0} or len(moving) != len(whole) or {move[:3] for move in moving} != set(whole):
        return None
    by_source = {move[0]: move[3] for move in moving}
    return tuple(map(by_source.get, range(source.rank)))


def _filling(x: Tensor) -> float | None:
    """The number that fills `x`, if one does."""
    while isinstance(x.op, p.View | p.Reshape):
        x = x.inputs[0]
    return scalar_value(x)
