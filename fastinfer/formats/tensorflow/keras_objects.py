"""What Keras 2 adds to a SavedModel: the config, and which object is which layer."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats import limits
from fastinfer.formats.architecture import Layer
from fastinfer.formats.json_values import decode, parse_json
from fastinfer.formats.tensorflow.checkpoint import Trackable
from fastinfer.formats.tensorflow.layer_objects import stored_layers
from fastinfer.formats.tensorflow.messages import damaged, parse
from fastinfer.formats.tensorflow.program import Table, Variable
from fastinfer.formats.tensorflow.saved_folder import SavedFolder
from fastinfer.util.nest import flatten

LOOKUP_CLASSES = ("TextVectorization", "StringLookup", "IntegerLookup")


@dataclass(frozen=True)
class KerasModel:
    root: Trackable
    config: dict[str, Any] | None  # as from `to_json()`, or None if it does not say how the layers are wired
    version: str | None
    metadata: dict[Trackable, dict[str, Any]]  # of the model and each layer: "name", "config"...


def read_keras_model(saved: SavedFolder) -> KerasModel | None:
    """None unless Keras 2 saved the folder. `tf.saved_model.save` of a Keras model may leave no metadata."""
    if not saved.objects or not saved.user_object(saved.objects[0])[0].startswith("_tf_keras"):
        return None
    root = saved.objects[0]
    has_file = os.path.lexists(saved.folder / "keras_metadata.pb")
    metadata = _from_file(saved) if has_file else _from_graph(saved)
    model = metadata.get(root, {})
    version = model.get("keras_version")
    config = _model_config(model)
    if config is not None and _shares_across_models(config):
        config = None
    if config is not None:
        _close_normalized_axes(config, metadata.values())
        _restore_names(config, root, metadata)
    return KerasModel(root, config, version if isinstance(version, str) else None, metadata)


def _from_file(saved: SavedFolder) -> dict[Trackable, dict[str, Any]]:
    file = saved.open("keras_metadata.pb")
    nodes = parse("KerasMetadata", file.read_text(), file.label).nodes
    metadata = {}
    for node in nodes:
        if node.identifier == "_tf_keras_metric":
            continue
        # The path holds even where the ids are stale.
        owner = saved.objects[0].find(*node.node_path.split(".")[1:])
        if owner is not None:
            metadata[owner] = _parse(node.metadata, file.label)
        elif node.node_path.startswith("root.layer") and node.node_path.count(".") == 1:
            raise ModelFileError(
                f"{file.label} was not saved together with {saved.label}, which has no {node.node_path!r}. "
                "Copy the model's whole folder again."
            )
    # A file that is cut off between two entries still parses.
    layers = [child for name, child in saved.objects[0].children.items() if name.startswith("layer_with")]
    if not all(owner in metadata for owner in (saved.objects[0], *layers)):
        raise damaged(file.label, f"it does not describe every layer of {saved.label}")
    return metadata


def _from_graph(saved: SavedFolder) -> dict[Trackable, dict[str, Any]]:
    found = {owner: saved.user_object(owner) for owner in saved.objects}
    return {
        owner: _parse(text, saved.label)
        for owner, (identifier, text) in found.items()
        if text and identifier.startswith("_tf_keras") and identifier != "_tf_keras_metric"
    }


def _parse(text: str, label: str) -> dict[str, Any]:
    document = parse_json(text, f"the metadata in {label}")
    if not isinstance(document, dict):
        raise damaged(label, "a layer's metadata is not a JSON object")
    return document


def _model_config(model: dict[str, Any]) -> dict[str, Any] | None:
    match model:
        case {"class_name": "Sequential", "config": {"layers": [_, *_], **rest} as config}:
            shape = rest.get("build_input_shape") or model.get("build_input_shape")
            return {"class_name": "Sequential", "config": config | {"build_input_shape": shape}}
        case {"class_name": "Functional" | "Model", "config": {"layers": _, "input_layers": _} as config}:
            return {"class_name": "Functional", "config": config}
    return None


def _shares_across_models(config: dict[str, Any]) -> bool:
    """Keras saves a layer that two functional models share with the wiring of only one of them, in both."""
    owners: dict[int, str] = {}
    pending: list[Any] = [config]
    while pending:
        value = pending.pop()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        match value:
            case {"input_layers": _, "layers": list(entries), "name": str(name)}:
                ids = [entry.get("shared_object_id") for entry in entries if isinstance(entry, dict)]
                if any(owners.setdefault(x, name) != name for x in ids if isinstance(x, int)):
                    return True
    return False


def _restore_names(entry: Any, owner: Trackable, metadata: Mapping[Trackable, dict[str, Any]]) -> None:
    """In a Sequential, the entry of a layer without `get_config` lacks its name."""
    match entry:
        case {"config": {"layers": list(entries)}}:
            for inner, found in zip(reversed(entries), reversed(stored_layers(owner).values()), strict=False):
                _restore_names(inner, found, metadata)
        case {"config": dict(config)} if "name" in metadata.get(owner, {}):
            config.setdefault("name", metadata[owner]["name"])


def _close_normalized_axes(config: dict[str, Any], layers: Iterable[dict[str, Any]]) -> None:
    """A Sequential that starts with an adapted Normalization leaves open the sizes that only this knows."""
    match config["class_name"], config["config"]["layers"]:
        case "Sequential", [
            {"class_name": "InputLayer", "config": dict(first)},
            {"class_name": "Normalization", "config": {"name": name, "axis": axes}},
            *_,
        ]:
            built = next((x.get("build_input_shape") for x in layers if x.get("name") == name), None)
            shape, built, axes = decode([first.get("batch_input_shape"), built, axes])
            if (
                isinstance(shape, list | tuple)
                and isinstance(built, list | tuple)
                and len(shape) == len(built)
            ):
                kept = {axis % len(shape) for axis in flatten(axes) if isinstance(axis, int) and shape}
                first["batch_input_shape"] = [
                    built[i] if x is None and i in kept else x for i, x in enumerate(shape)
                ]


def weights_in_order(saved: SavedFolder, owner: Trackable) -> list[Variable] | None:
    """The variables of a model or layer, in the order of `get_weights()`. None if it was not traced."""
    return _listed_variables(saved, owner, "variables")


def recurrent_states(saved: SavedFolder, owner: Trackable) -> list[Variable]:
    """The states with which a stateful layer was saved. `load_model` goes on from those."""
    return _listed_variables(saved, owner, "states") or []


def _listed_variables(saved: SavedFolder, owner: Trackable, name: str) -> list[Variable] | None:
    listed = owner.find("keras_api", name) or owner.find(name)
    if listed is None:
        return None
    items = listed.children.values()
    # A stack of cells has a list of states for each.
    parts = [x for item in items for x in ([item] if item.variable_key else item.children.values())]
    captures = [saved.capture(part) for part in parts if part.variable_key]
    return [capture for capture in captures if isinstance(capture, Variable)]


def vocabularies(saved: SavedFolder, objects: Mapping[Layer, Trackable]) -> dict[Layer, bytes]:
    """Each lookup layer's tokens, a line each as in a .keras file, if they can be written so."""
    found = {}
    for layer, owner in objects.items():
        if layer.class_name in LOOKUP_CLASSES and not layer.is_custom:
            lookup = owner.find("_lookup_layer") or owner.find("_index_lookup_layer") or owner
            handle = lookup.find("lookup_table") or lookup.find("_table")
            try:
                table = saved.capture(handle) if handle else None
            except UnsupportedError:  # the layer was saved before it had a vocabulary
                continue
            if isinstance(table, Table) and (lines := _lines(layer, table)) is not None:
                found[layer] = b"\n".join(lines)
    return found


def _lines(layer: Layer, table: Table) -> list[bytes] | None:
    config = layer.config
    tokens, ids = (table.values, table.keys) if config.get("invert") else (table.keys, table.values)
    is_text = layer.class_name == "TextVectorization"
    has_mask = config.get("output_mode", "int") == "int" and (is_text or config.get("mask_token") is not None)
    buckets = config.get("num_oov_indices", 1)
    if ids.dtype.kind != "i" or ids.ndim != 1 or tokens.ndim != 1 or type(buckets) is not int:
        return None
    # Whether the table holds the special tokens varied between releases.
    first = has_mask + buckets
    order = [position for position in np.argsort(ids) if ids[position] >= first]
    if not order or ids[order].tolist() != list(range(first, first + len(order))):
        return None
    limits.enforce("MAX_TABLE_ELEMENTS", buckets, f"The number of buckets of {layer}")
    special = [config.get("mask_token", "")] * has_mask + [config.get("oov_token", "[UNK]")] * buckets
    lines = [
        x if isinstance(x, bytes) else ascii(x).strip("'").encode() for x in special + tokens[order].tolist()
    ]
    return None if any(b"\n" in line or b"\r" in line for line in lines) else lines
