"""A Keras model that is alive in this process, read without importing Keras."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fastinfer.errors import UnsupportedError
from fastinfer.formats.keras import exact_calls
from fastinfer.formats.keras.aliases import function_entry
from fastinfer.formats.keras.config import WRAPPED
from fastinfer.formats.keras.containers import Edit, open_model
from fastinfer.formats.keras.live_layers import is_graph, is_keras_class, keras_of, without_training_parts
from fastinfer.formats.keras.settings import ACTIVATION_KEYS
from fastinfer.formats.model_file import ModelFile
from fastinfer.formats.writer import Writer

_READ_EPSILON = ("Dot", "Lambda", "Normalization", "STFTSpectrogram")
_DEFAULT_EPSILON = 1e-7


def saved_from_keras(keras_model: Any, edits: Sequence[Edit] = ()) -> ModelFile:
    """A snapshot of a Keras 3 or tf-keras model, which later training leaves unchanged.

    It goes through a temporary file, whose config is then completed with what saving loses.
    """
    _refuse_quantized_lora(keras_model)
    refuse_altered_tokens(keras_model)

    import tempfile  # takes milliseconds, which loading a file should not pay

    with tempfile.TemporaryDirectory() as folder:
        with without_training_parts(keras_model):
            path = _save(keras_model, Path(folder))
        with open_model(path, edits=[partial(complete, keras_model), *edits]) as saved:
            saved.detach()
    return saved


def complete(live: Any, entry: Any, writer: Writer, stubs: Mapping[int, Any] | None = None) -> None:
    """Writes into a layer's `entry`, and those within it, what only the `live` layer still knows.

    `stubs` has the entries of traced layers, by the id of the live layer.
    """
    if stubs and id(live) in stubs:
        entry |= stubs[id(live)]
        return
    if hasattr(live, "stands_for"):  # a Lambda layer of a file, whose bytecode Keras has not been given
        entry |= {"class_name": "Lambda", "module": "keras.layers", "registered_name": None}
        return
    if stubs is not None and is_graph(live):
        kind = "Sequential" if isinstance(live, keras_of(live).Sequential) else "Functional"
        entry |= {"class_name": kind, "module": "keras", "registered_name": None}
    elif not is_keras_class(live):
        entry["module"] = type(live).__module__
        return
    config = entry["config"]
    entry["path"] = getattr(live, "path", None)
    _complete_settings(live, entry["class_name"], config, writer)
    if hasattr(live, "layers") and isinstance(config.get("layers"), list):
        layers = {layer.name: layer for layer in live.layers}
        for inner in config["layers"]:
            if (name := inner["config"].get("name")) in layers:
                complete(layers[name], inner, writer, stubs)
                if stubs and id(layers[name]) in stubs and inner.get("inbound_nodes"):
                    inner[exact_calls.KEY] = exact_calls.exact_calls(live, layers[name])
        if entry["class_name"] == "Sequential":
            _complete_sequential(live, entry)
        elif "output_layers" in config:
            config["output_items"] = _with_true_keys(config["output_layers"], _outputs(live), writer)
        return
    for key, role in WRAPPED.get(entry["class_name"], {}).items():
        if isinstance(config.get(key), list):
            for layer, inner in zip(getattr(live, role), config[key], strict=True):
                complete(layer, inner, writer)
        elif config.get(key) is not None:
            complete(getattr(live, role), config[key], writer)


def _complete_settings(live: Any, class_name: str, config: dict[str, Any], writer: Writer) -> None:
    package, backend = keras_of(live).__name__, keras_of(live).backend
    for key in ACTIVATION_KEYS:  # a function is saved by its name alone, if Keras has one of that name
        if config.get(key) is not None and (function := getattr(live, key, None)) is not None:
            if hasattr(function, "get_config") and isinstance(config[key], dict):
                complete(function, config[key], writer)
            elif not str(getattr(function, "__module__", "")).startswith(f"{package}.src.activations"):
                config[key] = function_entry(function)
    if class_name == "Rescaling":
        config["image_data_format"] = backend.image_data_format()
    if class_name in ("Rescaling", "Normalization") and live.compute_dtype == "float64":
        for key in ("scale", "offset", "mean", "variance"):
            value: Any = getattr(live, f"input_{key}" if class_name == "Normalization" else key, None)
            if getattr(value, "dtype", None) == "float64":  # saved as Python's floats, which Keras rounds
                config[key] = {
                    "class_name": "__numpy__",
                    "config": {"value": value.tolist(), "dtype": "float64"},
                }
    if (
        class_name in _READ_EPSILON
        and backend.epsilon() != _DEFAULT_EPSILON
        and config.get("normalize", True)
    ):
        raise UnsupportedError(
            f"layer {live.name!r} ({class_name}) may read Keras's global epsilon, which has been changed. "
            f"If that makes no difference to it, call set_epsilon({_DEFAULT_EPSILON}) first."
        )


def _complete_sequential(live: Any, entry: dict[str, Any]) -> None:
    """Keras saves a layer once, however often it stands in the list."""
    entries = {inner["config"]["name"]: inner for inner in entry["config"]["layers"]}
    listed = live.layers
    if getattr(live, "_graph_initialized", False):  # in Keras 2, that list too has each only once
        listed = [node.layer for _, nodes in sorted(live._nodes_by_depth.items())[::-1] for node in nodes]
    names = [layer.name for layer in listed if layer.name in entries]
    if len(names) > len(set(names)):
        for inner in entries.values():
            inner.setdefault("shared_object_id", -id(inner))
        inputs = [inner for name, inner in entries.items() if name not in names]
        entry["config"]["layers"] = [*inputs, *map(entries.get, names)]
    entry["is_built_by_call"] = not getattr(live, "_has_explicit_input_shape", True)


def _outputs(live: Any) -> Any:
    return live._outputs_struct if hasattr(live, "_outputs_struct") else live._nested_outputs


def _with_true_keys(saved: Any, live: Any, writer: Writer) -> Any:
    """`output_layers`, with each dict as a list of its items: in Keras's order, and with integers as such."""
    if isinstance(live, Mapping) and isinstance(saved, dict):
        keys = live if isinstance(live, OrderedDict) and writer.keeps_order_of_ordered_dicts else sorted(live)
        return {"__items__": [[key, _with_true_keys(saved[str(key)], live[key], writer)] for key in keys]}
    if isinstance(live, list | tuple) and isinstance(saved, list) and not isinstance(saved[0], str):
        return [_with_true_keys(*pair, writer) for pair in zip(saved, live, strict=True)]
    return saved


def _refuse_quantized_lora(keras_model: Any) -> None:
    """Saving merges LoRA into the quantized weights and rounds them again, which changes the results."""
    paths = [getattr(weight, "path", "").rpartition("/") for weight in keras_model.weights]
    with_lora = {layer for layer, _, name in paths if name.startswith("lora_")}
    quantized = {layer for layer, _, name in paths if name.endswith("_scale")}
    if both := sorted(with_lora & quantized):
        raise UnsupportedError(
            f"These layers are quantized and have LoRA that is not merged: {', '.join(both)}. "
            "Save the model as .keras, which merges it with some rounding, and load that file."
        )


def refuse_altered_tokens(keras_model: Any) -> None:
    """Keras saves an adapted vocabulary as lines of text, and loads those as UTF-8."""
    for layer in keras_model._flatten_layers():
        is_adapted = hasattr(layer, "encoding") and getattr(layer, "input_vocabulary", ()) is None
        if not is_adapted or layer.invert or not layer.lookup_table.size():
            continue
        for token in layer.lookup_table.export()[0].numpy():
            if b"\r" in token or token.decode(layer.encoding, "replace").rstrip("\0").encode() != token:
                raise UnsupportedError(
                    f"Keras cannot save the token {token!r} of {layer.name!r} as it is. "
                    "Adapt the layer on text in UTF-8, without carriage returns."
                )


def _save(keras_model: Any, folder: Path) -> Path:
    """Only .keras keeps vocabularies, but tf-keras can write a slice such as `x[..., 0]` only to HDF5."""
    failures = []
    for path in (folder / "model.keras", folder / "model.h5"):
        try:
            keras_model.save(str(path), **({"include_optimizer": False} if path.suffix == ".h5" else {}))
        except (NotImplementedError, TypeError, ValueError) as error:
            failures.append(error)
        else:
            return path
    raise UnsupportedError(f"Keras cannot serialise this model: {failures[0]}") from failures[0]
