"""The layers with which a sequence model begins, and where masks come from."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.formats import OtherLayout
from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.core import quantized
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.registry import layer

_IGNORED_KEYS = ("input_length", "lora_alpha", "lora_rank")  # LoRA is merged, in the file or on loading


@layer("Embedding", ignores=_IGNORED_KEYS, note="an id outside the table is an InputError")
def embedding(call: LayerCall, ids: Tensor) -> Masked:
    if not quantized.is_int8(call):
        return _look_up(call, _table(call), ids)
    call.setting("quantization_config", None)  # it says only how the table was made
    table = quantized.codes(call, "embeddings", (call.setting("input_dim"), call.setting("output_dim")))
    scale = quantized.scale(call, "embeddings", table.shape[:1])
    rows, scales = (_look_up(call, x, ids) for x in (table, ops.expand_dims(scale, 1)))
    return Masked(call.floats(rows.value) / scales.value, rows.mask)


@layer("ReversibleEmbedding", ignores=(*_IGNORED_KEYS, "mask_zero", "logit_soft_cap", "reverse_dtype"))
def reversible_embedding(call: LayerCall, x: Tensor, reverse: bool = False) -> Masked:
    table = _table(call)
    if call.setting("tie_weights", True):
        kernel = ops.transpose(table, (1, 0))
    else:
        kernel = call.weight("reverse_embeddings", table.shape[::-1])
    if not reverse:
        return _look_up(call, table, x)
    call.choice("reverse_dtype", (None, call.policy), None)
    logits, cap = ops.matmul(call.floats(x), kernel), call.setting("logit_soft_cap", None)
    return Masked(logits if cap is None else ops.tanh(logits / cap) * cap)


def _table(call: LayerCall) -> Tensor:
    rows, columns = call.setting("input_dim"), call.setting("output_dim")
    table = call.weight("embeddings", (rows, columns))
    if call.setting("lora_rank", None) and call.layer.class_name == "Embedding":
        _accept_unmerged_lora(call, rows, columns)
    return table


def _accept_unmerged_lora(call: LayerCall, rows: int, columns: int) -> None:
    """A .keras file holds table + scale * A @ B, but an HDF5 file the three apart."""
    rank = call.setting("lora_rank")
    scale = (call.setting("lora_alpha", None) or rank) / rank
    shapes = {"table": (rows, columns), "a": (rows, rank), "b": (rank, columns)}
    order = ["a", "b", "table"] if call.layer.trainable else list(shapes)  # LoRA freezes the table

    def merge(arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        named = dict(zip(order, arrays, strict=True))
        return [named["table"] + scale * (named["a"] @ named["b"])]

    call.accept(OtherLayout([shapes[name] for name in order], merge))


def _look_up(call: LayerCall, table: Tensor, ids: Tensor) -> Masked:
    size = call.setting("input_dim")
    # Earlier releases refuse a negative id, so their doubt about it cannot make a result wrong.
    lowest = -size if any(x.embedding_wraps_negative_ids for x in (call.writer, *call.writer.rivals)) else 0
    if not ids.is_float and ids.dtype != "int64":
        ids = ops.cast(ids, "int64" if ids.dtype == "uint32" else "int32")
    # Floats are truncated, so the bounds are open. NaN fails both comparisons.
    is_inside = (ids > lowest - 1) & (ids < size)
    rows = ops.check(ids, ~is_inside, f"an id is not in the range from {lowest} to {size - 1}")
    rows = ops.cast(rows, "int32") if rows.is_float else rows
    if lowest:
        rows = ops.where(rows < 0, rows + size, rows)
    return Masked(
        ops.gather(table, rows), ops.not_equal(ids, 0) if call.setting("mask_zero", False) else None
    )


def _mask_value(call: LayerCall, x: Tensor) -> NDArray[np.float64]:
    """Keras 3 rounds a float to 32 bits, whatever the dtype of the input that it compares with it."""
    value = call.setting("mask_value", 0)
    if not call.writer.rounds_mask_value or not isinstance(value, float):
        return np.asarray(value, "float64")
    with np.errstate(over="ignore"):
        single = np.float32(value)
        fits = {"float16": np.float16(single) == single, "bfloat16": single.view("uint32") % 2**16 == 0}
    can_occur = not x.is_float or fits.get(call.policy, True)
    return np.asarray(single if can_occur else np.nan, "float64")  # nothing equals NaN


@layer("Masking")
def masking(call: LayerCall, x: Tensor) -> Masked:
    padding = _mask_value(call, x)
    is_real = ops.reduce("max", ops.not_equal(call.floats(x), padding), [-1])
    # Masked steps become zero, which they mostly are already.
    zeroed = ops.where(ops.expand_dims(is_real, -1), x, 0)
    return Masked(zeroed if padding.any() else ops.with_derivative_of(zeroed, x), is_real)
