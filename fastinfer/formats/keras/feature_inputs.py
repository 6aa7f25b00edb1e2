"""The inputs of a Sequential that starts with DenseFeatures, which only its feature columns describe."""

from collections.abc import Iterator
from typing import Any

from fastinfer.errors import UnsupportedError
from fastinfer.formats.architecture import Layer
from fastinfer.formats.json_values import decode, expect
from fastinfer.formats.keras import settings


def feature_inputs(dense_features: Layer, entry: dict[str, Any]) -> dict[str, Layer]:
    """An input layer for each feature that a column reads."""
    dtypes: dict[str, str | None] = {}
    shapes: dict[str, Any] = {}
    for key, dtype, shape in _features(dense_features.config.get("feature_columns")):
        if dtypes.get(key) in (None, "float32"):  # a numeric column takes integers too
            dtypes[key] = dtype or dtypes.get(key)
        if shape:
            shapes[key] = [None, *shape]
    match decode(entry.get("build_config")):
        case {"input_shape": dict(built)}:
            shapes |= built
    if unknown := [key for key, dtype in dtypes.items() if dtype is None]:
        raise UnsupportedError(
            f"{dense_features}: the file does not say whether the crossed features {unknown} are strings or "
            "integers. Call the model on a dict of keras.Input, and save that."
        )

    def input_layer(key: str) -> Layer:
        shape = settings.batch_shape(shapes.get(key, [None, 1]), f"the shape of the feature {key!r}")
        return Layer(key, "InputLayer", {"batch_shape": shape, "dtype": dtypes[key]})

    return {key: input_layer(key) for key in sorted(dtypes)}


def _features(columns: Any) -> Iterator[tuple[str, str | None, Any]]:
    """The key of each feature, with its dtype and the shape of a row where the column gives them."""
    for column in columns if isinstance(columns, list | tuple) else [columns]:
        if isinstance(column, str):
            yield column, None, None
            continue
        config = expect(expect(column, dict, "a feature column").get("config"), dict, "a column's config")
        for key in (config[name] for name in ("key", "weight_feature_key") if name in config):
            dtype = expect(config.get("dtype", "int64"), str, "a column's dtype")
            shape = config.get("shape")
            yield expect(key, str, "a column's key"), dtype, settings.batch_shape(shape, "a column's shape")
        for part in ("source_column", "categorical_column", "keys"):
            yield from _features(config.get(part, []))
