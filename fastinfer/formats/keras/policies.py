"""Dtype policies, in each of their spellings."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastinfer.errors import UnsupportedError
from fastinfer.formats.architecture import Layer
from fastinfer.formats.json_values import malformed
from fastinfer.formats.writer import Writer

# The layers that Keras's own classes make inside themselves, and hand their policy to.
_SUBLAYERS = {
    "MultiHeadAttention": ("query", "key", "value", "gate", "attention_output"),
    "GroupedQueryAttention": ("query", "key", "value", "gate", "attention_output"),
    "GroupQueryAttention": ("query", "key", "value", "gate", "attention_output"),
    "LSTM": ("lstm_cell",),
    "GRU": ("gru_cell",),
    "SimpleRNN": ("simple_rnn_cell",),
}
# Patterns come from the file, and one with many or nested repetitions could match for years.
_MOST_REPETITIONS, _LONGEST_TEXT = 3, 200


class Policy(NamedTuple):
    name: str | None
    quantization_mode: str | None = None


def read_policy(policy: Any) -> Policy:
    """Of a map from layers to policies, the default."""
    match policy:
        case None:
            return Policy(None)
        case str(name):
            mode, quantized, source = name.partition("_from_")  # as in "int8_from_float32"
            return Policy(source, mode.partition("/")[0]) if quantized else Policy(name)
        case {"config": {"mode": str(mode), "source_name": source}}:
            return Policy(read_policy(source).name, mode)
        case {"config": {"name": inner} | {"default_policy": inner}}:
            return read_policy(inner)
    raise malformed("a layer's dtype is neither a name nor a policy")


def layer_policy(policy: Any, layer: Layer, paths: Sequence[str], writer: Writer) -> Policy:
    """A `DTypePolicyMap` goes by the layer's path, and all the `paths` that it may have must agree."""
    match policy:
        case {"config": {"policy_map": dict(entries)}} if entries:
            pass
        case _:
            return read_policy(policy)
    default = read_policy(policy)
    found = {_entry_for(path, entries, writer) or default for path in paths}
    if quantized := {each for each in found if each.quantization_mode}:  # the stored weights confirm that
        found = quantized
    inside = [f"{path}/{part}" for path in paths for part in _SUBLAYERS.get(layer.class_name, ())]
    found |= {_entry_for(path, entries, writer) or default for path in inside}
    if len({(each.name or "float32", each.quantization_mode) for each in found}) > 1:
        raise UnsupportedError(
            f"{layer}: its DTypePolicyMap gives it, or its parts, no one policy. "
            "Give each layer a dtype of its own in place of the map, and save the model again."
        )
    return found.pop()


def scopes_within(class_name: str, paths: Sequence[str]) -> list[str]:
    """What may come before the name in the path of a layer that lies in one with these `paths`."""
    if class_name in ("Functional", "Model"):  # its layers were built before it
        return [""]
    scopes = [f"{path}/" for path in paths]
    return scopes if class_name == "Sequential" else ["", *scopes]


def _entry_for(path: str, entries: dict[str, Any], writer: Writer) -> Policy | None:
    keys = [path] if path in entries else [key for key in entries if _matches(key, path, writer)]
    if len(keys) > 1:
        raise malformed(f"the keys {keys} of a DTypePolicyMap all match the layer {path!r}")
    return read_policy(entries[keys[0]]) if keys else None


def _matches(pattern: str, path: str, writer: Writer) -> bool:
    is_long = max(len(pattern), len(path)) > _LONGEST_TEXT
    if is_long or len(re.findall(r"[*+?{(]", pattern)) > _MOST_REPETITIONS or re.search(r"\)[*+{]", pattern):
        raise UnsupportedError(f"the key {pattern[:_LONGEST_TEXT]!r} of a DTypePolicyMap is too intricate")
    try:
        return bool((re.fullmatch if writer.policy_maps_match_whole_paths else re.search)(pattern, path))
    except re.error as error:
        raise malformed(f"the key {pattern!r} of a DTypePolicyMap is no pattern ({error})") from None
