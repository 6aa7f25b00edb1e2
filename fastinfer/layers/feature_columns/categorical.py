"""The numbers and category ids that TensorFlow's feature columns read from a dict of features."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.feature_columns.configs import Column
from fastinfer.layers.hashes.integers import DEFAULT_CROSS_KEY, crossed, integer_bucket
from fastinfer.layers.preprocessing.hashing import crossable, string_bucket
from fastinfer.layers.preprocessing.lookups import find_integers
from fastinfer.layers.preprocessing.vocabulary import as_bytes
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.feeds import Text
from fastinfer.util.nest import flatten

_MISSING = -(1 << 63)  # the id of a value that TensorFlow leaves out: "" or -1


@dataclass(frozen=True)
class Categories:
    ids: Tensor  # [batch, values]. A token that is not in a vocabulary may be present with the id -1
    count: int
    weights: Tensor | None = None

    @property
    def is_present(self) -> Tensor:
        return ops.not_equal(self.ids, _MISSING)


@dataclass
class Features:
    call: LayerCall
    given: Mapping[str, Any]
    _known: dict[tuple[str, str], Categories] = field(default_factory=dict)  # columns may share a part

    def numbers(self, column: Column) -> Tensor:
        x = self._feature(column["key"])
        if isinstance(x, Text):
            raise self.call.unsupported(f"the numeric column {column.name!r} gets strings")
        return ops.reshape(ops.cast(x, "float32"), (x.shape[0], dims.size(column["shape"])))

    def buckets(self, column: Column) -> Tensor:
        boundaries = ops.constant(column["boundaries"], "float32")
        return ops.search(boundaries, self.numbers(column.part("source_column")))

    def categories(self, column: Column) -> Categories:
        if (key := (column.kind, column.name)) not in self._known:
            self._known[key] = self._categories(column)
        return self._known[key]

    def _categories(self, column: Column) -> Categories:
        match column.kind:
            case "BucketizedColumn":  # each value of the source has buckets of its own
                buckets, count = self.buckets(column), len(column["boundaries"]) + 1
                values = dims.fixed(buckets.shape[1])
                return Categories(buckets + ops.arange(values) * count, values * count)
            case "IdentityCategoricalColumn":
                return self._identity(column)
            case "VocabularyListCategoricalColumn":
                return self._vocabulary(column)
            case "HashedCategoricalColumn":
                count = column["hash_bucket_size"]
                ids = self._ids(column, lambda x: integer_bucket(x, count), lambda x: string_bucket(x, count))
                return Categories(ids, count)
            case "CrossedColumn":
                return self._crossed(column)
            case "WeightedCategoricalColumn":
                return self._weighted(column)
        raise self.call.malformed(f"the column {column.name!r} has no categories")

    def _identity(self, column: Column) -> Categories:
        count, default = column["number_buckets"], column["default_value"]

        def of_integers(x: Tensor) -> Tensor:
            return x if default is None else ops.where((x < 0) | (x >= count), default, x)

        return Categories(self._ids(column, of_integers), count)

    def _vocabulary(self, column: Column) -> Categories:
        tokens, default = list(column["vocabulary_list"]), column["default_value"]
        buckets, is_text = column["num_oov_buckets"], isinstance(self._feature(column["key"]), Text)
        known = {as_bytes(token): i for i, token in enumerate(tokens)} if is_text else {}

        def of_integers(x: Tensor) -> Tensor:
            position, is_known = find_integers(x, tokens)
            return ops.where(
                is_known, position, integer_bucket(x, buckets) + len(tokens) if buckets else default
            )

        def of_string(token: bytes) -> int:
            if token in known:
                return known[token]
            return len(tokens) + string_bucket(token, buckets) if buckets else int(default)

        return Categories(self._ids(column, of_integers, of_string), len(tokens) + buckets)

    def _crossed(self, column: Column) -> Categories:
        """Every combination of values. TensorFlow hashes columns first, and then raw features, whole."""
        parts = column.crossed()
        columns = [self.categories(part) for part in parts if isinstance(part, Column)]
        raw = [
            self._rows(key, crossable(self.call, self._feature(key))) for key in parts if isinstance(key, str)
        ]

        def spread(x: Tensor, axis: int) -> Tensor:
            return ops.reshape(x, (x.shape[0], *(x.shape[1] if i == axis else 1 for i in range(len(parts)))))

        values = [spread(x, axis) for axis, x in enumerate([*(each.ids for each in columns), *raw])]
        ids = crossed(values, column["hash_bucket_size"], column["hash_key"] or DEFAULT_CROSS_KEY)
        if columns:
            is_present = reduce(operator.and_, (spread(x.is_present, axis) for axis, x in enumerate(columns)))
            ids = ops.where(is_present, ids, _MISSING)
        return Categories(
            ops.reshape(ids, (ids.shape[0], dims.size(ids.shape[1:]))), column["hash_bucket_size"]
        )

    def _weighted(self, column: Column) -> Categories:
        inner, key = column.part("categorical_column"), column["weight_feature_key"]
        found, weights = self.categories(inner), self._feature(key)
        has_offsets = inner.kind == "BucketizedColumn" and found.ids.shape[1] != 1  # TensorFlow forgets them
        if isinstance(weights, Text) or found.weights is not None or has_offsets:
            raise self.call.unsupported(f"weighting {inner.name!r} by {key!r} is not implemented")
        weights = self._rows(key, ops.cast(weights, "float32"))
        message = f"{inner.name!r} needs a weight in {key!r} for each value"
        weights = ops.require(weights, weights.shape[1], "==", found.ids.shape[1], message)
        # TensorFlow drops missing values and zero weights separately, and pairs off what is left.
        is_wrong = found.is_present ^ ops.not_equal(weights, 0)
        message = (
            f"a weight in {key!r} must be 0 where the value of {inner.name!r} is missing, and only there"
        )
        return replace(found, weights=ops.check(weights, is_wrong, message))

    def _ids(
        self,
        column: Column,
        of_integers: Callable[[Tensor], Tensor],
        of_string: Callable[[bytes], int] | None = None,
    ) -> Tensor:
        x = self._feature(column["key"])
        if isinstance(x, Text) and of_string:
            ids = self.call.walker.feeds.numbered(x, lambda token: of_string(token) if token else _MISSING)
        elif isinstance(x, Tensor) and "int" in x.dtype:
            ids = ops.where(ops.equal(x, -1), _MISSING, of_integers(ops.cast(x, "int64")))
        else:
            raise self.call.unsupported(f"the {column.kind} {column.name!r} gets a feature of another dtype")
        return self._rows(column.name, ids)

    def _rows(self, name: str, x: Tensor) -> Tensor:
        if x.rank > 2:
            raise self.call.unsupported(f"the categorical feature {name!r} has more than two axes")
        return x if x.rank == 2 else ops.expand_dims(x, -1)

    def _feature(self, key: str) -> Tensor | Text:
        if key not in self.given:
            raise self.call.malformed(f"it reads the feature {key!r}, but gets only {list(self.given)}")
        x: Tensor | Text = self.given[key]
        # In a sparse feature a zero that is left out is missing, and a dense array cannot show that.
        inputs = [source.call.layer for source in flatten(self.call.walker.saved.network.inputs)]
        origin = (x.name,) if isinstance(x, Text) else x.layers
        if any(each.config.get("sparse") and each.name in origin for each in inputs):
            raise self.call.unsupported(f"the feature {key!r} is a sparse input")
        return x
