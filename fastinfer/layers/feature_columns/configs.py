"""TensorFlow's feature columns as a config holds them, and which of them are implemented."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fastinfer.formats.json_values import expect, malformed

# A numeric column's default serves only the parsing of records, and a checkpoint only the start of training.
# A `dtype` repeats that of the feature.
_SETTINGS = {
    "NumericColumn": "key shape default_value dtype",
    "BucketizedColumn": "source_column boundaries",
    "IdentityCategoricalColumn": "key number_buckets default_value",
    "VocabularyListCategoricalColumn": "key vocabulary_list default_value num_oov_buckets dtype",
    "HashedCategoricalColumn": "key hash_bucket_size dtype",
    "CrossedColumn": "keys hash_bucket_size hash_key",
    "WeightedCategoricalColumn": "categorical_column weight_feature_key dtype",
    "IndicatorColumn": "categorical_column",
    "EmbeddingColumn": "categorical_column dimension combiner max_norm trainable use_safe_embedding_lookup "
    "initializer ckpt_to_load_from tensor_name_in_ckpt",
}
_SUFFIXES = {"BucketizedColumn": "bucketized", "IndicatorColumn": "indicator", "EmbeddingColumn": "embedding"}


@dataclass(frozen=True)
class Column:
    kind: str
    settings: dict[str, Any]

    @staticmethod
    def of(entry: Any) -> Column:
        kind = expect(expect(entry, dict, "a feature column").get("class_name"), str, "a column's class_name")
        return Column(kind, expect(entry.get("config"), dict, f"the config of a {kind}"))

    def __getitem__(self, key: str) -> Any:
        if key not in self.settings:
            raise malformed(f"a {self.kind} lacks {key!r}")
        return self.settings[key]

    def part(self, key: str) -> Column:
        return Column.of(self[key])

    def parts(self) -> list[Column | str]:
        """What it is made of: other columns and, in a crossed column, the keys of raw features."""
        if self.kind != "CrossedColumn":
            return [self.part(key) for key in ("source_column", "categorical_column") if key in self.settings]
        keys = self["keys"]
        keys = keys if isinstance(keys, tuple) else expect(keys, list, "the keys of a crossed column")
        return [key if isinstance(key, str) else Column.of(key) for key in keys]

    def crossed(self) -> list[Column | str]:
        """The parts of a crossed column, with those of nested ones written out."""
        return [
            leaf
            for part in self.parts()
            for leaf in (part.crossed() if isinstance(part, Column) and part.kind == self.kind else [part])
        ]

    def walk(self) -> Iterator[Column]:
        yield self
        for part in self.parts():
            if isinstance(part, Column):
                yield from part.walk()

    @property
    def name(self) -> str:
        """TensorFlow's name for it."""
        if self.kind == "CrossedColumn":
            return "_X_".join(sorted(x if isinstance(x, str) else x.name for x in self.crossed()))
        if self.kind == "WeightedCategoricalColumn":
            return f"{self.part('categorical_column').name}_weighted_by_{self['weight_feature_key']}"
        if self.kind in _SUFFIXES:
            inner = self.part("source_column" if self.kind == "BucketizedColumn" else "categorical_column")
            return f"{inner.name}_{_SUFFIXES[self.kind]}"
        return str(self["key"])


def objection_to_columns(entries: Any) -> str | None:
    tops = [Column.of(entry) for entry in expect(entries, list, "a layer's feature_columns")]
    columns = [column for top in tops for column in top.walk()]
    for column in columns:
        if column.kind == "VocabularyFileCategoricalColumn":
            return f"the vocabulary of {column.name!r} is in another file, and those are never opened"
        if column.kind not in _SETTINGS:
            return f"its {column.kind} is not implemented"
        if column.settings.get("normalizer_fn") is not None:
            return f"the normalizer_fn of {column.name!r} is a Python function, which the file does not hold"
        known = _SETTINGS[column.kind].split()
        for key, value in column.settings.items():
            if key not in known and value is not None:
                return f"the setting {key}={value!r} of a {column.kind} is not implemented"
    first: dict[tuple[str, str], Column] = {}
    for column in columns:
        if repr(first.setdefault((column.kind, column.name), column)) != repr(column):
            return f"two different columns are named {column.name!r}, and Keras would load one for both"
    return None
