"""Loads a file with the user's real classes. Only Keras can build those, so it makes a live model first."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastinfer.errors import FastInferError, UnsupportedError
from fastinfer.formats import FileSource, ModelFile, Writer
from fastinfer.formats.keras.aliases import is_alias
from fastinfer.formats.keras.config import read_layer, with_class_name
from fastinfer.formats.keras.containers import Contents, open_contents
from fastinfer.formats.keras.live_layers import keras_of
from fastinfer.formats.keras.releases import identify_writer
from fastinfer.formats.keras.vetting import STAND_IN, checked_copy, entries_in, look_up, vet
from fastinfer.formats.placed_weights import PlacedWeights
from fastinfer.formats.subclassed import network_around
from fastinfer.lowering.lower import Request, lower
from fastinfer.util.nest import flatten, map_structure


def registered_objects() -> dict[str, Any]:
    """What this process has registered with any Keras that it has imported."""
    packages = [sys.modules[name] for name in ("tf_keras", "keras") if sys.modules.get(name)]
    found = {name: x for keras in packages for name, x in keras.utils.get_custom_objects().items()}
    return {name: x for name, x in found.items() if not is_alias(x)}


def revive(source: FileSource, weights: FileSource | None, known: Mapping[str, Any]) -> Any:
    """The live model, or None if the file names none of the layer classes or text functions among `known`."""
    with ExitStack() as closer:
        contents = open_contents(source, closer)
        if contents.config is None:
            return None
        document = with_class_name(contents.config)
        document.pop("compile_config", None)  # in Keras 2, a metric is a layer too
        classes = [x for _, name in entries_in(document) if _is_own_layer_class(x := look_up(name, known))]
        if not classes and not _has_own_text_function(document, known):
            return None
        writer = identify_writer(document, contents.version, None, contents.backend)
        keras = _keras_for(classes[0], writer) if classes else _imported_keras(writer)
        if keras is None:
            return None
        objects = vet(document, known) | {STAND_IN: _stand_in_class(keras, writer, known)}
        folder = Path(closer.enter_context(tempfile.TemporaryDirectory()))
        try:
            if contents.weights is None:
                model = keras.models.model_from_json(json.dumps(document), objects)
            else:
                path = str(checked_copy(contents, folder, closer))
                model = keras.models.load_model(path, objects, compile=False, safe_mode=True)
            if weights is not None:
                model.load_weights(
                    _weights_for_keras(weights, open_contents(weights, closer), folder, closer)
                )
        except FastInferError:
            raise
        except Exception as error:  # the user's own code, or Keras's complaint about it
            cause: BaseException = error
            while inner := cause.__cause__ or cause.__context__:  # the outer messages repeat the whole config
                cause = inner
            reason = f"{type(cause).__name__}: {str(cause)[:600]}"
            raise UnsupportedError(
                f"Keras cannot load {contents.label} with these classes: {reason}"
            ) from error
    return model


def _is_own_layer_class(value: Any) -> bool:
    return isinstance(value, type) and hasattr(value, "_flatten_layers") and not is_alias(value)


def _has_own_text_function(document: Any, known: Mapping[str, Any]) -> bool:
    """Those of a TextVectorization can be traced only within the layer."""
    configs = [x.get("config") for x, _ in entries_in(document) if x["class_name"] == "TextVectorization"]
    given = [x.get(key) for x in configs if isinstance(x, dict) for key in ("standardize", "split")]
    return any(callable(look_up(name, known)) for _, name in entries_in(given))


def _generation(keras: Any) -> int:
    return 2 if keras.__name__ == "tf_keras" else int(keras.__version__.partition(".")[0])


def _imported_keras(writer: Writer) -> Any:
    packages = filter(None, map(sys.modules.get, ("tf_keras", "keras")))
    return next((keras for keras in packages if _generation(keras) == writer.generation), None)


def _keras_for(layer_class: type, writer: Writer) -> Any:
    keras = keras_of(layer_class)
    if (generation := _generation(keras)) != writer.generation:
        raise UnsupportedError(
            f"Keras {writer} saved the file, but {layer_class.__name__} is a class of Keras {generation}, "
            "in which some layers mean something else. Derive it from the layers of "
            f"{'tf_keras' if writer.generation < 3 else 'Keras 3'}. Or, for the numbers of "
            f"Keras {generation}, load the file there and use fastinfer.from_keras."
        )
    return keras


def _weights_for_keras(source: FileSource, contents: Contents, folder: Path, closer: ExitStack) -> str:
    """Keras tells the layout of a weights file by the end of its name."""
    if contents.hdf5 is None and contents.archive is None and isinstance(source, str | os.PathLike):
        return os.fspath(source)
    path = checked_copy(contents, Path(tempfile.mkdtemp(dir=folder)), closer)
    is_by_path = contents.hdf5 is not None and contents.version is None
    return str(path.rename(path.with_name("model.weights.h5")) if is_by_path else path)


def _stand_in_class(keras: Any, writer: Writer, known: Mapping[str, Any]) -> type:
    """Keras needs only the shapes of a Lambda layer's results, and those come from reading its bytecode."""

    class Lambda(keras.layers.Layer):  # type: ignore[misc]
        def __init__(self, stands_for: str, **settings: Any) -> None:
            super().__init__(**settings)
            self.stands_for = stands_for

        def get_config(self) -> Any:
            return json.loads(self.stands_for)

        def call(self, inputs: Any, mask: Any = None) -> Any:
            return _placeholders(self.get_config(), inputs, writer, known)

        call.autograph_info__ = None  # type: ignore[attr-defined]

    return Lambda


def _placeholders(config: Any, inputs: Any, writer: Writer, known: Mapping[str, Any]) -> Any:
    import tensorflow as tf

    names = map_structure(lambda x: str(id(x)), inputs)
    declared = {str(id(x)): (x.dtype.name, tuple(x.shape)) for x in flatten(inputs)}
    network = network_around(read_layer({"class_name": "Lambda", "config": config}, writer), names, declared)
    saved = ModelFile("", network, writer, PlacedWeights([], {}, writer), {}, ExitStack())
    ports = lower(saved, Request(custom_objects=known)).outputs
    return map_structure(lambda port: tf.compat.v1.placeholder(port.dtype, port.shape), ports)
