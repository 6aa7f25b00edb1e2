"""Layers that combine a list of tensors, and the masks of those."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.normalization import KERAS_EPSILON, unit_length
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.dtypes import common_dtype, quotient_dtype
from fastinfer.lowering.registry import layer, refuse

refuse("Merge", because='its modes "cos" and function have no equal in later versions of Keras')


@layer("Add")
def add(call: LayerCall, inputs: Sequence[Any]) -> Masked:
    return Masked(reduce(operator.add, _aligned(call, inputs)), _merged_mask(call))


@layer("Subtract")
def subtract(call: LayerCall, inputs: Sequence[Any]) -> Masked:
    left, right = _aligned(call, inputs)
    return Masked(left - right, _merged_mask(call))


@layer("Average")
def average(call: LayerCall, inputs: Sequence[Any]) -> Masked:
    total = add(call, inputs)
    if total.value.is_float:
        return Masked(total.value / len(inputs), total.mask)
    call.half = None  # TensorFlow's division chooses the dtype, and not the layer's policy
    return Masked(ops.cast(total.value, quotient_dtype(total.value.dtype)) / len(inputs), total.mask)


@layer("Multiply", note="in Keras 2 on TensorFlow, not of booleans")
def multiply(call: LayerCall, inputs: Sequence[Any]) -> Masked:
    uses_operator = call.is_from_tensorflow and call.writer.multiply_uses_operator
    if uses_operator and any(x.dtype == "bool" for x in _as_list(inputs)):
        raise call.unsupported("TensorFlow cuts a product with booleans to booleans: cast them first")
    factors = [
        x if valid is None else ops.where(valid, x, 1) for x, valid in _with_skipped_entries(call, inputs)
    ]
    product, mask = reduce(operator.mul, factors), _merged_mask(call)
    if call.writer.merges_need_one_valid_input and mask is not None:
        product = ops.where(ops.expand_dims(mask, -1), product, 0)
    return Masked(product, mask)


@layer("Maximum")
def maximum(call: LayerCall, inputs: Sequence[Any]) -> Masked:
    return _extreme(call, inputs, ops.maximum)


@layer("Minimum")
def minimum(call: LayerCall, inputs: Sequence[Any]) -> Masked:
    return _extreme(call, inputs, ops.minimum)


@layer("Concatenate")
def concatenate(call: LayerCall, inputs: Sequence[Any]) -> Masked:
    parts = _promoted(call, inputs)
    axis = ops.normal_axis(call.setting("axis", -1), parts[0].rank)
    joined, masks = ops.concat(parts, axis), _input_masks(call)
    if all(mask is None for mask in masks):
        return Masked(joined)

    def by_step(x: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return ops.full(x.shape[:-1], True, "bool")
        if mask.rank < x.rank:
            return mask
        return ops.reduce("max" if call.writer.merges_need_one_valid_input else "min", mask, [-1])

    steps = [by_step(x, mask) for x, mask in zip(parts, masks, strict=True)]
    if axis < joined.rank - 1:
        return Masked(joined, ops.concat(steps, axis))
    return Masked(
        joined, reduce(operator.or_ if call.writer.merges_need_one_valid_input else operator.and_, steps)
    )


@layer("TFDConcat", note="FeatureSpace's own")
def feature_concatenate(call: LayerCall, inputs: Sequence[Any]) -> Tensor:
    return ops.concat(_promoted(call, inputs), call.setting("axis"))


@layer("Dot", note="before Keras 2.2.5, on inputs of at most three axes")
def dot(call: LayerCall, inputs: Sequence[Any]) -> Tensor:
    left, right = _promoted(call, inputs)
    if not call.writer.dot_takes_any_rank and max(left.rank, right.rank) > 3:
        raise call.unsupported("early versions of Keras disagree on inputs of more than three axes")
    axes = call.setting("axes")
    i, j = (axes, axes) if isinstance(axes, int) else axes
    i, j = ops.normal_axis(i, left.rank), ops.normal_axis(j, right.rank)
    if call.setting("normalize", False):
        least_square = KERAS_EPSILON**2 if call.writer.dot_normalizes_with_epsilon else 1e-12
        left = unit_length(call.floats(left), [i], least_square)
        right = unit_length(call.floats(right), [j], least_square)
    if left.rank == right.rank == 2:
        return ops.reduce("sum", left * right, [1], keepdims=True)
    # "z" is the batch axis and "Z" the one that is summed over.
    of_left, of_right = "z" + ascii_lowercase[1 : left.rank], "z" + ascii_uppercase[1 : right.rank]
    of_left, of_right = of_left.replace(of_left[i], "Z"), of_right.replace(of_right[j], "Z")
    return ops.einsum(f"{of_left},{of_right}->{(of_left + of_right[1:]).replace('Z', '')}", left, right)


def _as_list(items: Any) -> list[Any]:
    """Keras 2's files do not tell a list of one from its item."""
    return list(items) if isinstance(items, list | tuple) else [items]


def _input_masks(call: LayerCall) -> list[Tensor | None]:
    return [None if call.writer.merges_overlook_masks else mask for mask in _as_list(call.mask)]


def _merged_mask(call: LayerCall) -> Tensor | None:
    masks = _input_masks(call)
    present = [mask for mask in masks if mask is not None]
    if call.writer.merges_need_one_valid_input:
        return reduce(operator.or_, present) if len(present) == len(masks) else None
    return reduce(operator.and_, present) if present else None


def _promoted(call: LayerCall, inputs: Sequence[Any]) -> list[Tensor]:
    """The inputs in one dtype. Numbers may be among them."""
    if call.layer.name in _first_in_sequential(call) and isinstance(inputs, Tensor):
        raise call.unsupported("it starts a Sequential model, whose file does not say how many inputs it has")
    inputs = _as_list(inputs)
    if call.writer.saves_constants_without_dtype and (
        variable := [x for x in inputs if not getattr(x, "is_static", True)]
    ):
        inputs = [
            x if x in variable else ops.cast(x, variable[0].dtype) for x in inputs
        ]  # saved without a dtype
    dtype = common_dtype(call.writer, (x.dtype if isinstance(x, Tensor) else call.dtype for x in inputs))
    return [ops.cast(x, dtype) for x in inputs]


def _first_in_sequential(call: LayerCall) -> list[str]:
    network = call.walker.saved.network
    return [layer.name for layer in network.layers[1:2] if network.is_sequential]


def _aligned(call: LayerCall, inputs: Sequence[Any]) -> list[Tensor]:
    """The inputs in one dtype and rank. Unlike NumPy, Keras adds the missing axes after the first."""
    parts = _promoted(call, inputs)
    rank = max(x.rank for x in parts)
    return [ops.reshape(x, (*x.shape[:1], *[1] * (rank - x.rank), *x.shape[1:])) for x in parts]


def _with_skipped_entries(call: LayerCall, inputs: Sequence[Any]) -> list[tuple[Tensor, Tensor | None]]:
    """Each input, with where it takes part if that is not everywhere."""
    parts = _aligned(call, inputs)
    masks = _input_masks(call) if call.writer.merges_need_one_valid_input else [None] * len(parts)
    return [
        (x, ops.expand_dims(mask, -1) if mask is not None and mask.rank == x.rank - 1 else None)
        for x, mask in zip(parts, masks, strict=True)
    ]


def _extreme(call: LayerCall, inputs: Sequence[Any], choose: Callable[[Tensor, Tensor], Tensor]) -> Masked:
    (best, found), *others = _with_skipped_entries(call, inputs)
    for x, valid in others:
        x = x if valid is None else ops.where(valid, x, best)
        best = choose(best if found is None else ops.where(found, best, x), x)
        found = None if found is None or valid is None else found | valid
    return Masked(best, _merged_mask(call))
