"""Opens a model in the Keras or TensorFlow that saved it."""

from __future__ import annotations

import importlib
import json
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastinfer.api.model import Model
from fastinfer.formats import Network
from fastinfer.loading.spec import ModelSpec
from fastinfer.scoring.results import output_names
from fastinfer.util.nest import flatten


@dataclass(frozen=True)
class Original:
    """Plain data, which can go to another process."""

    spec: ModelSpec
    generation: int  # of the Keras that saved the file
    objection: str | None = None  # why it is not handed to Keras
    input_keys: tuple[str, ...] | None = None  # for a SavedModel, in fastinfer's order
    output_keys: tuple[str, ...] | None = None

    @staticmethod
    def of(spec: ModelSpec, ours: Model) -> Original:
        if spec.saved_model is None:
            return Original.of_network(spec, ours._built.saved.network, ours._generation)
        inputs = ours._built.lowered.inputs
        input_keys = sorted(inputs) if isinstance(inputs, dict) else ours.input_names
        objection = "a SavedModel is compared only with its own weights" if spec.weights else None
        return Original(spec, ours._generation, objection, tuple(input_keys), tuple(output_names(ours)))

    @staticmethod
    def of_network(spec: ModelSpec, network: Network, generation: int) -> Original:
        objection = None
        if any(layer.class_name == "Lambda" for layer in network.walk()):
            objection = "Keras would run the code that the file holds for its Lambda layer"
        elif _is_json(spec.path) and "modelTopology" in json.loads(spec.path.read_bytes()):
            objection = "Keras cannot open a TensorFlow.js model, so there is nothing to compare with"
        return Original(spec, generation, objection)

    def load(self, package: str) -> Any:
        """The live model. A SavedModel gives its signature, which is called as a Keras model is."""
        spec = self.spec
        if self.input_keys is not None and self.output_keys is not None:
            return _Signature(spec, self.input_keys, self.output_keys)
        keras, objects = importlib.import_module(package), None
        if spec.custom_objects:
            from fastinfer.api.real_classes import registered_objects, revive

            with redirect_stdout(sys.stderr):
                objects = spec.objects()
                if (live := revive(spec.path, spec.weights, registered_objects() | objects)) is not None:
                    return live
        if _is_json(spec.path):
            model = keras.models.model_from_json(json.dumps(json.loads(spec.path.read_bytes())), objects)
        else:
            model = keras.models.load_model(str(spec.path), objects, compile=False)
        if spec.weights:
            from fastinfer.formats.tensorflow.paths import find_checkpoint

            model.load_weights(str(find_checkpoint(spec.weights) or spec.weights))
        return model


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


class _Signature:
    layers = ()

    def __init__(self, spec: ModelSpec, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> None:
        import tensorflow as tf

        self._owner = tf.saved_model.load(str(spec.saved_model))  # of the variables
        self._function = self._owner.signatures[spec.signature or "serving_default"]
        self._inputs = _matched(inputs, self._function.structured_input_signature[1])
        self._outputs = _matched(outputs, self._function.structured_outputs)
        self._convert = tf.convert_to_tensor

    def __call__(self, x: Any, training: bool = False) -> list[Any]:
        results = self._function(**dict(zip(self._inputs, map(self._convert, flatten(x)), strict=True)))
        return [results[key] for key in self._outputs]

    predict_on_batch = __call__


def _matched(ours: tuple[str, ...], theirs: Any) -> list[str]:
    """Keras numbers the tensors of a subclassed model, so those go by their order."""
    return list(ours) if set(ours) == set(theirs) else sorted(theirs, key=lambda name: (len(name), name))
