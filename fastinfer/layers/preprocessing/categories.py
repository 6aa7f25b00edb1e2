"""Layers that turn numbers into categories, and categories into vectors."""

from __future__ import annotations

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import DTYPES, Tensor
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer

_OLD_MODE_NAMES = {"binary": "multi_hot", "tf-idf": "tf_idf"}


def output_mode(call: LayerCall) -> str:
    """The layer's `output_mode`, by its present name."""
    call.setting("sparse", False)  # it changes how Keras stores the result, and none of its values
    modes = ["int", "one_hot", "multi_hot", "count", "tf_idf", *_OLD_MODE_NAMES]
    mode: str = call.choice("output_mode", modes, "int")
    return _OLD_MODE_NAMES.get(mode, mode)


def declared_dtype(call: LayerCall) -> str:
    """The dtype of a layer's results, for those layers whose own may be an integer."""
    return call.policy if call.policy in DTYPES else "float32"


def result_dtype(call: LayerCall) -> str:
    """As `declared_dtype`, for the layers whose ids stay integers even if their own dtype is a float."""
    dtype = declared_dtype(call)
    return "int64" if output_mode(call) == "int" and dtype.startswith("float") else dtype


def one_hot(ids: Tensor, depth: dims.Dim) -> Tensor:
    """Booleans along a new last axis, all false for an id out of range."""
    ids = ids if ids.dtype in ("int32", "int64") else ops.cast(ids, "int64")
    return ops.equal(ops.expand_dims(ids, -1), ops.cast(ops.arange(depth), ids.dtype))


def encode(ids: Tensor, mode: str, depth: int, dtype: str, weights: Tensor | None = None) -> Tensor:
    """Ids in one of Keras's output modes. The rewrite `gather_encodings` keeps wide ones small in memory."""
    if mode == "int":
        return ops.cast(ids, dtype)
    if mode == "one_hot":
        is_column = ids.rank > 1 and ids.shape[-1] == 1
        return ops.cast(one_hot(ops.squeeze(ids, -1) if is_column else ids, depth), dtype)
    hits = one_hot(ids, depth)
    hits = (
        ops.cast(hits, dtype)
        if weights is None
        else ops.where(hits, ops.expand_dims(ops.cast(weights, dtype), -1), 0)
    )
    return ops.reduce("max" if mode == "multi_hot" else "sum", hits, [min(1, ids.rank - 1)])


def _encode_categories(
    call: LayerCall, ids: Tensor, depth: int, dtype: str, weights: Tensor | None = None
) -> Tensor:
    mode = output_mode(call)
    if mode == "one_hot" and call.writer.one_hot_keeps_unit_axis:  # these keep a last axis of size 1
        ids = ops.expand_dims(ids, -1)
    return encode(ids, mode, depth, dtype, weights)


@layer("CategoryEncoding")
def category_encoding(call: LayerCall, x: Tensor, count_weights: Tensor | None = None) -> Tensor:
    depth, mode, ids = call.setting("num_tokens"), output_mode(call), ops.cast(x, "int64")
    message = f"a category is outside 0 to {depth - 1}"
    if call.writer.category_encoding_checks_range:
        ids = ops.check(ids, (ids < 0) | (ids >= depth), message)
    elif mode != "one_hot" and ids.rank <= 2:  # Keras 3 leaves out all others that are out of range
        ids = ops.check(ids, ids < 0, message)
    return _encode_categories(call, ids, depth, declared_dtype(call), count_weights)


@layer(
    "Discretization",
    ignores=["epsilon", "num_bins"],
    note="in Keras 2, with `bin_boundaries` given rather than adapted",
)
def discretization(call: LayerCall, x: Tensor) -> Tensor:
    if call.setting("bin_boundaries", None) is None:
        raise call.unsupported("its config has no bin_boundaries; pass the adapted ones to its constructor")
    boundaries, mode = ops.constant(call.setting("bin_boundaries"), "float32"), output_mode(call)
    x = x if x.is_float else ops.cast(x, "float32")
    bins = ops.search(ops.cast(boundaries, x.dtype), x)
    dtype = result_dtype(call) if not call.writer.encodings_use_declared_dtype else declared_dtype(call)
    dtype = "int32" if mode == "int" and call.writer.discretization_gives_int32 else dtype
    return _encode_categories(call, bins, len(call.setting("bin_boundaries")) + 1, dtype)
