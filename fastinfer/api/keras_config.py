"""A model's config as Keras's `get_config` and `to_json` give it, from the JSON that it was read from."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from fastinfer.errors import UnsupportedError
from fastinfer.formats import ModelFile
from fastinfer.formats.json_values import decode
from fastinfer.formats.keras.config import with_class_name

# Keras holds these as tuples, which its JSON does not always tell from lists.
_TUPLES = frozenset({
    "batch_input_shape", "batch_shape", "cropping", "dilation_rate", "dims", "kernel_size", "noise_shape",
    "output_padding", "padding", "pool_size", "size", "strides", "target_shape",
})  # fmt: skip
# What reading a live model adds to the entry of a layer, and to its config.
_NOTES, _NOTED_SETTINGS = ("is_built_by_call", "path"), ("image_data_format", "output_items")


def document_of(saved: ModelFile) -> dict[str, Any]:
    document: dict[str, Any] = with_class_name(json.loads(saved.config_text))
    for entry in _entries(document):
        for key in _NOTES:
            entry.pop(key, None)
        for key in _NOTED_SETTINGS if entry["class_name"] in ("Functional", "Rescaling") else ():
            entry["config"].pop(key, None)
    return document


def to_json(saved: ModelFile, **options: Any) -> str:
    document, writer = _without_code(document_of(saved), saved), saved.writer
    if writer.generation < 3:
        document = {"keras_version": str(writer), "backend": writer.backend or "tensorflow"} | document
    elif "module" not in document:  # HDF5 leaves it out, and Keras finds only the layers without one
        module = "keras" if document["class_name"] == "Sequential" else "keras.src.models.functional"
        document = {"module": module, "registered_name": None} | document
    return json.dumps(document, **options)


def config_of(entry: dict[str, Any], saved: ModelFile) -> Any:
    return _with_tuples(decode(_without_code(entry, saved)["config"]))


def entry_within(parent: dict[str, Any], name: str) -> dict[str, Any]:
    """That of one of a model's layers."""
    config = parent["config"]
    entries: list[dict[str, Any]] = config if isinstance(config, list) else config.get("layers", [])
    for entry in entries:
        if name in (entry.get("name"), entry["config"].get("name")):
            return entry
    raise UnsupportedError(f"the file holds no config for the layer {name!r}")


def _without_code(entry: dict[str, Any], saved: ModelFile) -> dict[str, Any]:
    if saved.code.whole or any(each.get("module") == "traced" for each in _entries(entry)):
        raise UnsupportedError("fastinfer holds this code as a trace, and has no config for it: ask Keras")
    return entry


def _entries(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and "class_name" in value and isinstance(value.get("config"), dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _entries(item)


def _with_tuples(value: Any, is_tuple: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item, key in _TUPLES) for key, item in value.items()}
    if isinstance(value, list):
        return (tuple if is_tuple else list)(_with_tuples(item, is_tuple) for item in value)
    return value
