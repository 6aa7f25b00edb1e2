"""DenseFeatures, the layer of tf.keras that turns a dict of features into one vector, column by column."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fastinfer.formats import Layer
from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.feature_columns.categorical import Features
from fastinfer.layers.feature_columns.configs import Column, objection_to_columns
from fastinfer.layers.preprocessing.categories import encode, one_hot
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer, refuse

refuse("SequenceFeatures", because="feature columns of sequences are not implemented")


def _objection(dense_features: Layer) -> str | None:
    return objection_to_columns(dense_features.config.get("feature_columns"))


@layer(
    "DenseFeatures",
    takes_text=True,
    objection=_objection,
    note="on dense inputs; not with a `normalizer_fn`, a vocabulary file or shared embeddings",
)
def dense_features(call: LayerCall, features: Mapping[str, Any]) -> Tensor:
    if not isinstance(features, Mapping):
        raise call.unsupported("the file does not record its inputs: call it on a dict of keras.Input")
    columns = [Column.of(entry) for entry in call.setting("feature_columns")]  # Keras has sorted them by name
    trained = [bool(column["trainable"]) for column in columns if column.kind == "EmbeddingColumn"]
    if not call.layer.trainable and trained != sorted(trained, reverse=True):
        raise call.unsupported(
            "it is frozen, and so are some of its columns, which leaves the order of its weights open. "
            "Make the layer trainable, and save the model again"
        )
    source = Features(call, features)
    return ops.concat([_dense(source, column, position) for position, column in enumerate(columns)], -1)


def _dense(features: Features, column: Column, position: int) -> Tensor:
    match column.kind:
        case "NumericColumn":
            return features.numbers(column)
        case "BucketizedColumn":
            hits = one_hot(features.buckets(column), len(column["boundaries"]) + 1)
            return ops.reshape(ops.cast(hits, "float32"), (hits.shape[0], dims.size(hits.shape[1:])))
        case "IndicatorColumn":
            found = features.categories(column.part("categorical_column"))
            return encode(found.ids, "count", found.count, "float32", found.weights)
        case "EmbeddingColumn":
            return _embedding(features, column, position)
    raise features.call.malformed(f"a {column.kind} must be inside an indicator or embedding column")


def _embedding(features: Features, column: Column, position: int) -> Tensor:
    call, found = features.call, features.categories(column.part("categorical_column"))
    shape, combiner = (found.count, column["dimension"]), column["combiner"]
    if combiner not in ("sum", "mean", "sqrtn"):
        raise call.unsupported(f"the combiner {combiner!r} is not implemented")
    table = call.weight(f"embedding_weights_{position}", shape, bool(column["trainable"]), dtype="float32")
    if (limit := column["max_norm"]) is not None:
        norms = ops.sqrt(ops.reduce("sum", table * table, [1], keepdims=True))
        table = table * limit / ops.maximum(norms, limit)

    counts, weights = found.ids >= 0, ops.cast(1 if found.weights is None else found.weights, "float32")
    is_wrong = found.ids >= found.count
    if not column.settings.get("use_safe_embedding_lookup", True):
        is_wrong = is_wrong | (found.is_present & ~counts)
    elif combiner != "sum":
        counts = counts & (weights > 0)
    ids = ops.check(
        found.ids, is_wrong, f"an id of {column.name!r} is not in the range 0 to {found.count - 1}"
    )
    rows = ops.gather(table, ids) * ops.expand_dims(weights, -1)
    total = ops.reduce("sum", ops.where(ops.expand_dims(counts, -1), rows, 0), [1])
    if combiner == "sum":
        return total
    shares = ops.where(counts, weights if combiner == "mean" else weights * weights, 0)
    divisor = ops.reduce("sum", shares, [1], keepdims=True)
    divisor = divisor if combiner == "mean" else ops.sqrt(divisor)
    return ops.where(ops.equal(divisor, 0), 0, total / divisor)
