"""Attention with several heads, between projections of its inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Shape
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation.layers import softmax
from fastinfer.layers.attention.single_head import MASKED_SCORE, all_of, lag
from fastinfer.layers.regularization import with_dropout
from fastinfer.lowering.call import LayerCall, Masked, axis_list
from fastinfer.lowering.registry import layer
from fastinfer.util.nest import flatten

_IGNORED_KEYS = (
    "flash_attention",
    "key_shape",
    "query_shape",
    "seed",
    "softmax_robust_masking",
    "value_shape",
)


@dataclass(frozen=True)
class _Heads:
    count: int
    key_value_count: int  # a divisor of `count`: neighbouring heads share their keys and values
    key_size: int
    value_size: int


@layer("MultiHeadAttention", "GroupedQueryAttention", "GroupQueryAttention", ignores=_IGNORED_KEYS)
def multi_head_attention(
    call: LayerCall,
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    query_mask: Tensor | None = None,
    value_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    heads, axes = _heads(call), _attention_axes(call, query.rank)
    implicit = _implicit_masks(call)
    takes_masks_off = call.layer.class_name == "MultiHeadAttention" and call.writer.attention_strips_masks
    if takes_masks_off:  # it overwrites this argument with the mask that it takes off the query
        query_mask = None
    masks = [
        implicit.get(name) if given is None else given
        for name, given in (("query", query_mask), ("value", value_mask), ("key", key_mask))
    ]
    allowed = all_of([*_pair_masks(call, query, value, masks, use_causal_mask), attention_mask])
    key = value if key is None else key
    if takes_masks_off:
        _strip_masks(call, [query, value, key], list(implicit.values()))

    # In the order of the weights. The scale comes before the reshaping, where it folds into them.
    queries = _project(call, "query", query, query.shape[-1:], (heads.count, heads.key_size)) * (
        1 / math.sqrt(heads.key_size)
    )
    keys = _project(call, "key", key, key.shape[-1:], (heads.key_value_count, heads.key_size))
    has_gate = call.setting("use_gate", False)
    gate = (
        _project(call, "gate", query, query.shape[-1:], (heads.count, heads.value_size)) if has_gate else None
    )
    values = _project(call, "value", value, value.shape[-1:], (heads.key_value_count, heads.value_size))

    queries = _by_head(queries, heads.count, heads.count, axes)
    keys, values = (_by_head(x, heads.key_value_count, heads.count, axes) for x in (keys, values))
    scores = ops.matmul(queries, ops.move_axis(keys, -1, -2))
    outer, query_steps = scores.shape[:-2], [query.shape[axis] for axis in axes]
    spread = ops.reshape(scores, (*outer, *query_steps, *(key.shape[axis] for axis in axes)))
    weights = _weights(call, spread, allowed, len(axes), return_attention_scores)
    mixed = ops.matmul(ops.reshape(with_dropout(call, weights), scores.shape), values)

    order = _head_order(query.rank, axes)
    mixed = ops.reshape(mixed, (*mixed.shape[:-2], *query_steps, heads.value_size))
    mixed = ops.transpose(mixed, [order.index(axis) for axis in range(mixed.rank)])
    steps = mixed.shape[:-2]
    mixed = ops.reshape(mixed, (*steps, heads.count * heads.value_size))
    if gate is not None:
        mixed = mixed * ops.sigmoid(gate)
    size = tuple(axis_list(call.setting("output_shape", None))) or query.shape[-1:]
    y = _project(call, "output", mixed, (heads.count, heads.value_size), size)
    output = Masked(ops.reshape(y, (*steps, *size)), implicit.get("query"))
    return [output, weights] if return_attention_scores else output


def _heads(call: LayerCall) -> _Heads:
    if call.layer.class_name == "MultiHeadAttention":
        count, size = call.setting("num_heads"), call.setting("key_dim")
        return _Heads(count, count, size, call.setting("value_dim", None) or size)
    size = call.setting("head_dim")
    return _Heads(call.setting("num_query_heads"), call.setting("num_key_value_heads"), size, size)


def _attention_axes(call: LayerCall, rank: int) -> list[int]:
    between = range(1, rank - 1)
    axes = axis_list(call.setting("attention_axes", None)) or list(between)
    if not axes or not set(axes) <= set(between):
        raise call.unsupported(f"attention_axes={axes} must lie between the batch axis and the last one")
    return axes


def _project(call: LayerCall, name: str, x: Tensor, reads: Shape, writes: Shape) -> Tensor:
    """One of the four or five dense sub-layers. The last axes of `x` and of the result are both flat."""
    folder = f"{name}_dense"
    kernel = call.weight("kernel", (*reads, *writes), folder=folder)
    y = ops.matmul(call.floats(x), ops.reshape(kernel, (dims.size(reads), dims.size(writes))))
    if call.setting("use_bias", True):
        y = y + ops.reshape(call.weight("bias", writes, folder=folder), [-1])
    return y


def _head_order(rank: int, axes: list[int]) -> list[int]:
    """The order that puts the attention axes of [batch, ..., heads, size] last but one."""
    return [*(axis for axis in range(rank) if axis not in axes), *axes, rank]


def _by_head(x: Tensor, count: int, repeated_count: int, axes: list[int]) -> Tensor:
    """[batch, steps, count * size] -> [batch, repeated_count, steps, size]

    The attention axes merge into `steps`, and any others follow the batch axis.
    """
    steps, size = x.shape[:-1], x.shape[-1] // count
    if count != repeated_count:
        x = ops.reshape(x, (*steps, count, 1, size))
        x = ops.broadcast_to(x, (*steps, count, repeated_count // count, size))
    x = ops.transpose(ops.reshape(x, (*steps, repeated_count, size)), _head_order(len(steps) + 1, axes))
    return ops.reshape(x, (*x.shape[: -len(axes) - 1], dims.size(steps[axis] for axis in axes), size))


def _implicit_masks(call: LayerCall) -> dict[str, Tensor | None]:
    if not call.writer.attention_takes_implicit_masks:
        return {}
    names = ("query", "value", "key")
    masks = dict(zip(names, call.masks, strict=False)) | call.keyword_masks
    return {name: masks.get(name) for name in names}


def _strip_masks(call: LayerCall, tensors: list[Tensor], masks: list[Tensor | None]) -> None:
    """Keras takes the masks off its arguments in place, so the layers that read them later find none.

    A residual connection around the attention is one of those.
    """
    if any(mask is not None for mask in masks):
        for result in flatten(list(call.walker.results.values())):
            if result.value in tensors and result.mask in masks:
                result.mask = None


def _pair_masks(
    call: LayerCall, query: Tensor, value: Tensor, masks: list[Tensor | None], is_causal: bool
) -> list[Tensor | None]:
    """Each rule for which query may see which key, to be broadcast to [batch, queries, keys]."""
    new_axes = (-1, -2, -2) if call.writer.attention_aligns_masks_from_the_end else (2, 1, 1)
    lags, window = lag(query.shape[1], value.shape[1]), call.setting("sliding_window", None)
    return [
        *(
            ops.expand_dims(mask, axis)
            for mask, axis in zip(masks, new_axes, strict=True)
            if mask is not None
        ),
        lags >= 0 if is_causal else None,
        None if window is None else abs(lags) < window,
    ]


def _weights(
    call: LayerCall, scores: Tensor, allowed: Tensor | None, count: int, are_returned: bool
) -> Tensor:
    """The softmax of `scores` over their last `count` axes."""
    axes = list(range(-count, 0))
    if allowed is None:
        return ops.softmax(scores, axes)
    while allowed.rank < scores.rank:
        allowed = ops.expand_dims(allowed, -2 * count - 1)
    # Where it can, newer Keras takes a shortcut on which a query with no key left attends evenly.
    if (
        call.writer.attention_has_fused_shortcut
        and scores.rank == 4
        and not (are_returned or call.setting("dropout", 0))
    ):
        return ops.softmax(ops.where(allowed, scores, MASKED_SCORE))
    # Otherwise it calls a Softmax layer, with all that that does to masks from version to version.
    config = {
        "axis": axes,
        "dtype": call.dtype,
        "robust_masking": call.setting("softmax_robust_masking", False),
    }
    weights = softmax(LayerCall(call.walker, replace(call.layer, config=config)), scores, allowed)
    if count > 1 and not call.writer.softmax_zeroes_masked_results and call.dtype == "float32":
        # Over several axes it subtracts a logarithm, which is lost in rounding next to the masked scores.
        weights = ops.where(ops.reduce("max", allowed, axes, keepdims=True), weights, 1)
    return weights
