"""A live model with code of the user's own in it.

Keras's own layers are described by their config, as in a file. Each other layer gets a stub for a config,
and is traced when it is lowered. The weights are read from the live variables, so nothing is saved, and a
class needs no `get_config`.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import UnsupportedError
from fastinfer.formats.architecture import Layer, Network
from fastinfer.formats.keras.config import WRAPPED, read_layer, read_network
from fastinfer.formats.keras.containers import Edit
from fastinfer.formats.keras.live import complete, refuse_altered_tokens
from fastinfer.formats.keras.live_layers import (
    has_own_code,
    is_graph,
    is_keras_class,
    is_replaced,
    keras_of,
    leaves,
    shadowed,
    without_training_parts,
)
from fastinfer.formats.keras.releases import identify_writer
from fastinfer.formats.model_file import ModelFile
from fastinfer.formats.placed_weights import PlacedWeights, in_memory
from fastinfer.formats.subclassed import network_around
from fastinfer.formats.writer import Writer

# Within a traced layer these keep their own lowering: their graphs are of strings and sparse tensors, and
# hide that a wide encoding need never be built.
_PARTS = (
    "CategoryEncoding", "Discretization", "HashedCrossing", "Hashing", "IntegerLookup", "StringLookup",
    "TextVectorization",
)  # fmt: skip


def saved_with_own_code(model: Any, custom_objects: Mapping[str, Any], edits: Sequence[Edit]) -> ModelFile:
    """A subclassed model has no inputs yet. `network_around` gives it some."""
    _refuse_other_predictions(model)
    refuse_altered_tokens(model)
    keras = keras_of(model)
    writer = identify_writer({}, getattr(keras, "__version__", None), None, None)
    traced = [layer for layer in leaves(model) if has_own_code(layer, custom_objects) or _has_lora(layer)]
    document = _document(model, traced, writer)
    for edit in edits:
        edit(document, writer)
    text = json.dumps(document, separators=(",", ":"))
    if is_graph(model):
        top: Layer = (network := read_network(document, writer))
    else:
        network = network_around(top := read_layer(document, writer), [], {})

    live, traced_ids = dict(_pairs(top, model)), set(map(id, traced))
    stubs = {layer for layer in live if id(live[layer]) in traced_ids}
    variables = numeric_weights(model)
    positions = {id(variable): i for i, variable in enumerate(variables)}
    places = {}
    for layer in [x for x in live if x not in stubs]:
        own = _variables(live[layer], is_replaced(live[layer], custom_objects))
        for variable in own:  # Keras 3 does not count the frequencies of tf-idf among the weights
            if positions.setdefault(id(variable), len(variables)) == len(variables):
                variables.append(variable)
        places[layer] = [positions[id(variable)] for variable in own]
    store = PlacedWeights(in_memory([as_array(variable) for variable in variables]), places, writer)
    vocabularies = {x: words for each in live for x, words in _vocabularies(each, live[each])}
    saved = ModelFile(text, network, writer, store, vocabularies, ExitStack())
    saved.code.layers, saved.code.live_model, saved.code.live_layers = stubs, model, live
    saved.detach()
    return saved


def numeric_weights(layer: Any) -> list[Any]:
    """Keras 2 lists vocabularies among the weights too."""
    return [x for x in layer.weights if hasattr(x, "numpy") and x.dtype != "string"]


def as_array(tensor: Any) -> NDArray[Any]:
    value = tensor.numpy()
    array = np.array(value, object if isinstance(value, bytes) else None)
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def _has_lora(layer: Any) -> bool:
    """Only saving merges it into the kernel that the config describes."""
    return any(getattr(inner, "lora_enabled", False) for inner in layer._flatten_layers())


def _refuse_other_predictions(model: Any) -> None:
    """fastinfer has one result for `predict` and for a call, so the two must agree in Keras."""
    keras, what = keras_of(model), f"model {model.name!r} ({type(model).__name__})"
    if not model.built:
        raise UnsupportedError(f"{what} has no weights yet: call it once, or train it")
    if getattr(model, "preprocessor", None) is not None and type(model).predict is not keras.Model.predict:
        raise UnsupportedError(
            f"{what} preprocesses its inputs in `predict`, but not in a call. Set its `preprocessor` to "
            "None, and give fastinfer preprocessed inputs"
        )
    # All that KerasHub's `predict` adds is the preprocessor.
    for method in ("predict_step",) if hasattr(model, "preprocessor") else ("predict_step", "predict"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            raise UnsupportedError(
                f"{what} has a `{method}` of its own, so `predict` and a call may differ. Wrap it in a "
                "model whose `call` does what you want"
            )


def _document(model: Any, traced: Sequence[Any], writer: Writer) -> Any:
    stubs = {id(layer): _stub(layer, writer) for layer in traced}
    if not is_graph(model):
        return stubs[id(model)]
    with without_training_parts(model) as shadows:
        for layer in traced:
            shadows.enter_context(shadowed(layer, "get_config", stubs[id(layer)]["config"].copy))
        for graph in filter(is_graph, model._flatten_layers()):
            shadows.enter_context(shadowed(graph, "get_config", _config_of_graph(graph)))
        try:
            document = json.loads(model.to_json())
        except (NotImplementedError, TypeError, ValueError) as error:
            raise UnsupportedError(f"Keras cannot describe how this model is wired: {error}") from error
    complete(model, document, writer, stubs)
    return document


def _config_of_graph(model: Any) -> Callable[[], Any]:
    """The `get_config` that shows the layers. That of a subclass gives the arguments of its constructor."""
    keras = keras_of(model)
    if is_keras_class(model) or isinstance(model, keras.Sequential):
        base = keras.Sequential if isinstance(model, keras.Sequential) else type(model)
        return lambda: base.get_config(model)
    inputs = model._inputs_struct if hasattr(model, "_inputs_struct") else model._nested_inputs
    outputs = model._outputs_struct if hasattr(model, "_outputs_struct") else model._nested_outputs
    return lambda: keras.Model(inputs, outputs, name=model.name).get_config()


def _stub(layer: Any, writer: Writer) -> dict[str, Any]:
    if hidden := [x.name for x in layer._flatten_layers() if hasattr(x, "stands_for")]:
        raise UnsupportedError(
            f"layer {layer.name!r} must be traced, but the file holds its Lambda layer {hidden[0]!r} as "
            "bytecode. If you trust the file, load it with Keras and use fastinfer.from_keras"
        )
    config = {"name": layer.name, "trainable": layer.trainable}
    if shape := getattr(layer, "_batch_input_shape", None):
        config |= {"batch_input_shape": list(shape), "dtype": layer.dtype}
    parts = [json.loads(json.dumps(keras_of(x).utils.serialize_keras_object(x))) for x in _parts(layer)]
    for live, entry in zip(_parts(layer), parts, strict=True):
        complete(live, entry, writer, {})
    return {"class_name": type(layer).__name__, "module": "traced", "config": config, "parts": parts}


def _parts(layer: Any) -> list[Any]:
    found = [x for x in layer._flatten_layers() if type(x).__name__ in _PARTS and not has_own_code(x, {})]
    hidden = {id(x._lookup_layer) for x in found if hasattr(x, "_lookup_layer")}
    return [x for x in found if id(x) not in hidden and not getattr(x, "invert", False)]


def _pairs(layer: Layer, live: Any) -> Iterator[tuple[Layer, Any]]:
    """Each layer that is no model and has no wrapper around it, with its live form."""
    if isinstance(layer, Network):
        by_name = {x.name: x for x in live.layers}
        for inner in layer.layers:
            if inner.name in by_name and not inner.is_operation:
                yield from _pairs(inner, by_name[inner.name])
    else:
        yield layer, live
        yield from zip(
            layer.inner.get("parts", ()), _parts(live) if "parts" in layer.inner else (), strict=True
        )


def _variables(live: Any, in_file_order: bool) -> list[Any]:
    lookup = getattr(live, "_lookup_layer", live)
    if getattr(lookup, "output_mode", None) == "tf_idf" and hasattr(lookup, "idf_weights"):
        return [lookup.idf_weights]
    if not in_file_order:
        return numeric_weights(live)
    # A .keras file has a layer's own weights first, and then those of each attribute by its name.
    own = [*live._trainable_variables, *live._non_trainable_variables] if hasattr(live, "_tracker") else None
    found = [*live._trainable_weights, *live._non_trainable_weights] if own is None else own
    for name, value in sorted(vars(live).items(), key=lambda item: item[0]):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if name not in ("_layers", "_self_tracked_trackables"):
            found += [x for item in items if hasattr(item, "_flatten_layers") for x in _variables(item, True)]
    return list({id(x): x for x in found}.values())


def _vocabularies(layer: Layer, live: Any) -> Iterator[tuple[Layer, bytes]]:
    """Of the lookup layers within `layer`, as Keras would save them."""
    if isinstance(layer, Network):
        for pair in _pairs(layer, live):
            yield from _vocabularies(*pair)
    elif layer.is_custom:
        return
    elif hasattr(live, "get_vocabulary"):
        with tempfile.TemporaryDirectory() as folder:
            live.save_assets(folder)
            yield from ((layer, file.read_bytes()) for file in Path(folder).glob("vocabulary.txt"))
    for role in WRAPPED.get(layer.class_name, {}).values():
        wrapped = getattr(live, role)
        for pair in zip(layer.inner[role], wrapped if role.endswith("s") else [wrapped], strict=True):
            yield from _vocabularies(*pair)
