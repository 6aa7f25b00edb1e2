"""Attention with one head and no projections, and the mask arithmetic that all attention shares."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.regularization import with_dropout
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.registry import layer

# Finite, so that a query with all its keys masked attends evenly, as in Keras.
MASKED_SCORE = -1e9


@layer("Attention", "AdditiveAttention", ignores=("seed",))
def attention(
    call: LayerCall,
    inputs: Sequence[Tensor],
    mask: Sequence[Tensor | None] | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    if narrow := [x.dtype for x in inputs if x.dtype in ("bool", "uint8")]:
        raise call.unsupported(f"Keras computes its scores in {narrow[0]}: cast its inputs to floats")
    query, value, key = map(call.floats, [*inputs, inputs[1]][:3])
    query_mask, value_mask = (None if m is None else ops.cast(m, "bool") for m in (mask or call.mask)[:2])
    scores = _scorer(call, query.shape[-1])(query, key)

    is_causal = call.setting("causal", False) or use_causal_mask
    allowed = all_of(
        [
            None if value_mask is None else ops.expand_dims(value_mask, -2),
            lag(*scores.shape[-2:]) >= 0 if is_causal else None,
        ]
    )
    if allowed is None:
        weights = ops.softmax(scores)
    elif call.writer.attention_zeroes_masked_weights:
        weights = ops.where(allowed, ops.softmax(ops.where(allowed, scores, MASKED_SCORE)), 0)
    else:
        weights = ops.softmax(scores + call.floats(~allowed) * MASKED_SCORE)
    weights = with_dropout(call, weights)
    y = ops.matmul(weights, value)
    if query_mask is not None:
        y = ops.where(ops.expand_dims(query_mask, -1), y, 0)
    output = Masked(y, None if call.writer.merges_overlook_masks else query_mask)
    return [output, weights] if return_attention_scores else output


def _scorer(call: LayerCall, features: Dim) -> Callable[[Tensor, Tensor], Tensor]:
    """(query[..., q, features], key[..., k, features]) -> scores[..., q, k]"""
    is_additive = call.layer.class_name == "AdditiveAttention"
    has_scale = call.setting("use_scale", is_additive)
    scale = call.weight("scale", (features,) if is_additive else ()) if has_scale else None

    def scaled(x: Tensor) -> Tensor:
        return x if scale is None else x * scale

    def pairs(query: Tensor, key: Tensor) -> Tensor:
        return ops.expand_dims(query, -2) + ops.expand_dims(key, -3)

    if is_additive:
        return lambda query, key: ops.reduce("sum", scaled(ops.tanh(pairs(query, key))), [-1])
    if call.choice("score_mode", ("dot", "concat"), "dot") == "dot":
        return lambda query, key: scaled(ops.matmul(query, ops.move_axis(key, -1, -2)))
    weight = call.weight("concat_score_weight", ())
    return lambda query, key: ops.reduce("sum", ops.tanh(scaled(pairs(query, key))), [-1]) * weight


def lag(queries: Dim, keys: Dim) -> Tensor:
    """How many steps each key lies before each query: [1, queries, keys]."""
    query_steps, key_steps = (ops.cast(ops.arange(count), "int32") for count in (queries, keys))
    return ops.reshape(query_steps, (1, queries, 1)) - key_steps


def all_of(masks: Iterable[Tensor | None]) -> Tensor | None:
    given = [ops.cast(mask, "bool") for mask in masks if mask is not None]
    return reduce(operator.and_, given) if given else None
