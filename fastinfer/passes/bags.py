"""Finding the tensors that encode a few ids as wide vectors: one-hot, multi-hot, counted or weighted."""

from __future__ import annotations

from dataclasses import replace

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.simplify import permutation, scalar_value
from fastinfer.util.record import Record

_NARROWEST = 128  # a narrower encoding is a few vectors, and as quick to build as to avoid
PAIRWISE = 256  # up to this many ids are each compared with all others, and more are sorted
_COUNTING_DTYPES = ("int32", "uint32", "int64", "float32", "float64")


class Bag(Record):
    """An encoding: x[..., v] = shift[v] + scale[v] * sum(weights[ids == v]). Other ids count nowhere."""

    ids: Tensor  # [..., count]
    depth: int
    weights: Tensor | None = None  # shaped like `ids`; None stands for ones
    counts_once: bool = False  # an id that repeats; there are then no weights
    scale: Tensor | None = None  # static, like `shift`
    shift: Tensor | None = None

    @property
    def is_valid(self) -> Tensor:
        return (self.ids >= 0) & (self.ids < self.depth)

    @property
    def is_plain(self) -> bool:
        return self.scale is None and self.shift is None

    @property
    def is_one_hot(self) -> bool:
        return self.is_plain and self.weights is None and self.ids.shape[-1] == 1

    def reshaped(self, shape: dims.Shape) -> Bag:
        weights = None if self.weights is None else ops.reshape(self.weights, shape)
        return replace(self, ids=ops.reshape(self.ids, shape), weights=weights)

    def viewed(self, op: p.View, shape: dims.Shape) -> Bag:
        moves = list(zip(op.axes, op.steps, shape, strict=True))
        weights = None if self.weights is None else view(self.weights, op.start, moves)
        return replace(self, ids=view(self.ids, op.start, moves), weights=weights)

    def summable(self) -> Bag:
        """The same vectors, from ids that all count."""
        if not self.counts_once:
            return self
        return replace(self, ids=_without_repeats(self.ids), counts_once=False)


Segment = Bag | Tensor  # a stretch of a tensor's last axis


def find_bags(graph: Graph) -> dict[Tensor, list[Segment]]:
    """Each tensor that has a wide encoding somewhere along its last axis, as the segments of that axis."""
    found: dict[Tensor, list[Segment]] = {}
    for x in graph.tensors():
        if x.is_static or not x.rank:
            continue
        if (bag := _one_hot(x)) is not None:
            found[x] = [bag]
        elif any(y in found for y in _sources(x)) and (segments := _derived(x, found)):
            found[x] = segments
    return found


def sole_bag(segments: list[Segment] | None) -> Bag | None:
    return segments[0] if segments and len(segments) == 1 and isinstance(segments[0], Bag) else None


def _one_hot(x: Tensor) -> Bag | None:
    if x.op != p.Elementwise("equal"):
        return None
    ids, positions = x.inputs
    if positions.op == p.Elementwise("cast") and positions.dtype == "int32":
        positions = positions.inputs[0]
    if positions.op != p.Arange(0) or not positions.is_static or ids.shape[-1:] != (1,):
        return None
    depth = dims.fixed(positions.shape[0])
    return Bag(ops.cast(ids, "int64"), depth) if depth >= _NARROWEST else None


def _sources(x: Tensor) -> tuple[Tensor, ...]:
    """The operands of `x`, seen through the transposition by which a reduction reads."""
    is_transposed = isinstance(x.op, p.Reduce) and permutation(x.inputs[0]) is not None
    return x.inputs[0].inputs if is_transposed else x.inputs


def _derived(x: Tensor, found: dict[Tensor, list[Segment]]) -> list[Segment] | None:
    source = _sources(x)[0]
    segments, bag = found.get(source), sole_bag(found.get(source))
    match x.op:
        case p.Concat(axis) if axis == x.rank - 1 and isinstance(x.shape[-1], int):
            return [segment for y in x.inputs for segment in found.get(y, [y])]
        case p.Elementwise("cast") if segments and _keeps_values(x, bag):
            return [
                segment if isinstance(segment, Bag) else ops.cast(segment, x.dtype) for segment in segments
            ]
        case p.Elementwise("where") if bag and bag.is_one_hot:
            weights, otherwise = x.inputs[1:]
            if scalar_value(otherwise) == 0 and weights.shape[-1:] in ((), (1,)) and x.shape == source.shape:
                return [replace(bag, weights=ops.broadcast_to(weights, bag.ids.shape))]
        case p.Elementwise("add" | "subtract" | "multiply" | "divide") if x.is_float:
            return _affine(x, x.op.function, found)
        case p.Reshape() if segments and x.shape[-1] == source.shape[-1]:
            return [_with_leading(segment, x.shape[:-1]) for segment in segments]
        case p.Reshape() if bag and bag.is_plain and isinstance(x.shape[-1], int):
            return None if x.shape[-1] % bag.depth else [_flattened(bag, x.shape[:-1], x.shape[-1])]
        case p.View() if bag and _keeps_last_axis(x, x.op):
            return [bag.viewed(x.op, (*x.shape[:-1], bag.ids.shape[-1]))]
        case p.Reduce("sum" | "max") if bag and source is not x.inputs[0]:
            return _reduced(x, x.op.kind, bag)
    return None


def _keeps_values(cast: Tensor, bag: Bag | None) -> bool:
    source = cast.inputs[0]
    return cast.is_float or bool(bag and bag.is_one_hot) or (cast.dtype == "int64" and not source.is_float)


def _keeps_last_axis(x: Tensor, op: p.View) -> bool:
    last = x.inputs[0].rank - 1
    is_whole = (op.axes[-1], op.steps[-1], op.start[-1], x.shape[-1]) == (last, 1, 0, x.inputs[0].shape[-1])
    return is_whole and last not in op.axes[:-1]


def _with_leading(segment: Segment, leading: dims.Shape) -> Segment:
    if isinstance(segment, Bag):
        return segment.reshaped((*leading, segment.ids.shape[-1]))
    return ops.reshape(segment, (*leading, segment.shape[-1]))


def _flattened(bag: Bag, leading: dims.Shape, depth: int) -> Bag:
    """The bag of several vectors that are laid one after the other."""
    vectors, count = depth // bag.depth, bag.ids.shape[-1]
    bag = bag.reshaped((*leading, vectors, count))
    starts = ops.expand_dims(ops.arange(vectors) * bag.depth, -1)
    ids = ops.where(bag.is_valid, bag.ids + starts, -1)
    return replace(bag, ids=ids, depth=depth).reshaped((*leading, vectors * count))


def _reduced(x: Tensor, kind: str, bag: Bag) -> list[Segment] | None:
    moved = x.inputs[0]
    assert isinstance(moved.op, p.View)
    is_sum = kind == "sum" and bag.is_plain and x.dtype in _COUNTING_DTYPES
    if moved.op.axes[x.rank - 1] != moved.rank - 1 or not (is_sum or (kind == "max" and bag.is_one_hot)):
        return None
    shape = (*x.shape[:-1], bag.ids.shape[-1], *moved.shape[x.rank :])
    count = dims.size(shape[x.rank - 1 :])
    bag = bag.summable().viewed(moved.op, shape).reshaped((*x.shape[:-1], count))
    return [replace(bag, counts_once=kind == "max" and count != 1)] if count != 0 else None


def _affine(x: Tensor, function: str, found: dict[Tensor, list[Segment]]) -> list[Segment] | None:
    """Arithmetic with one static number for each position, as in tf-idf or BatchNormalization."""
    source, other = x.inputs
    if source.is_static and function in ("add", "multiply"):
        source, other = other, source
    if source not in found or not other.is_static or set(other.shape[:-1]) - {1} or source.shape != x.shape:
        return None
    numbers, start, segments = ops.broadcast_to(ops.reshape(other, (-1,)), x.shape[-1:]), 0, list[Segment]()
    for segment in found[source]:
        own = ops.slice_axis(numbers, 0, start, start := start + width(segment))
        if not isinstance(segment, Bag):
            segments.append(ops.elementwise(function, segment, own))
        elif function in ("add", "subtract"):
            shift = 0 if segment.shift is None else ops.cast(segment.shift, x.dtype)
            segments.append(replace(segment, shift=ops.elementwise(function, shift, own)))
        else:
            scale = ops.elementwise(
                function, 1 if segment.scale is None else ops.cast(segment.scale, x.dtype), own
            )
            if segment.shift is not None:
                segment = replace(
                    segment, shift=ops.elementwise(function, ops.cast(segment.shift, x.dtype), own)
                )
            segments.append(replace(segment, scale=scale))
    return segments


def width(segment: Segment) -> int:
    return segment.depth if isinstance(segment, Bag) else dims.fixed(segment.shape[-1])


def _without_repeats(ids: Tensor) -> Tensor:
    """Each id once along the last axis, in any order, with -1 in the other places."""
    count = ids.shape[-1]
    if dims.surely_at_least(PAIRWISE, count):
        is_earlier = ops.arange(count) < ops.expand_dims(ops.arange(count), -1)
        is_same = ops.equal(ops.expand_dims(ids, -1), ops.expand_dims(ids, -2))
        return ops.where(ops.reduce("max", is_same & is_earlier, [-1]), -1, ids)
    ids = ops.take_along(ids, ops.argsort_descending(ids), -1)
    previous = ops.slice_axis(ops.pad(ids, [*[(0, 0)] * (ids.rank - 1), (1, 0)], -1), -1, 0, count)
    return ops.where(ops.equal(ids, previous), -1, ids)
