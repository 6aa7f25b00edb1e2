"""A model's tensors, under the names that its Keras would give them in a SavedModel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from fastinfer.api.model import Model
from fastinfer.errors import InputError
from fastinfer.lowering.feeds import Port
from fastinfer.serve.status import log

DEFAULT = "serving_default"


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]  # by which a request may ask for it
    inputs: dict[str, Port]  # in the model's order
    outputs: dict[str, Port]

    @staticmethod
    def of(model: Model, model_name: str, renames: Mapping[str, str], saved: str | None = None) -> Signature:
        """`saved` is the signature of a SavedModel that the model was loaded by."""
        structure, is_keras_3 = model._built.lowered.outputs, model._generation >= 3
        if not (is_keras_3 or saved):
            outputs = _numbered(model.output_names)
        elif isinstance(structure, dict) and all(isinstance(port, Port) for port in structure.values()):
            outputs = sorted(structure)
        else:
            outputs = [f"output_{i}" for i in range(len(model.outputs))]
        known = [*model.input_names, *outputs]
        own = {
            old: new for key, new in renames.items() if ":" not in (old := key.removeprefix(f"{model_name}:"))
        }
        if unused := [old for old in own if old not in known]:
            log.warning("--rename: %r has no tensor %s, only %s", model_name, unused, known)

        def ports(names: list[str], given: list[Port]) -> dict[str, Port]:
            named = {own.get(name, name): port for name, port in zip(names, given, strict=True)}
            if len(named) < len(names):
                raise InputError(f"--rename gives one name to two of {names}")
            return {name: _as_served(name, port) for name, port in named.items()}

        names = (saved,) if saved else (DEFAULT, "serve") if is_keras_3 else (DEFAULT,)
        return Signature(names, ports(model.input_names, model.inputs), ports(outputs, model.outputs))

    def definition(self, describe: Callable[[Port], object]) -> dict[str, object]:
        """The fields of a SignatureDef."""
        return {
            "inputs": {name: describe(port) for name, port in self.inputs.items()},
            "outputs": {name: describe(port) for name, port in self.outputs.items()},
            "method_name": "tensorflow/serving/predict",
        }

    def require_name(self, name: object) -> None:
        if not isinstance(name, str):
            raise InputError("'signature_name' must be a string")
        if name != "" and name not in self.names:
            raise InputError(
                f'Serving signature name: "{name}" not found in signature def. It has {list(self.names)}'
            )

    def require_inputs(self, given: Collection[str]) -> None:
        if len(given) != len(self.inputs) or set(given) != self.inputs.keys():
            raise InputError(f"the model takes the inputs {list(self.inputs)}, but got {list(given)[:20]}")

    def require_outputs(self, wanted: Collection[str]) -> None:
        if len(self.outputs.keys() & wanted) < len(wanted):
            raise InputError(f"the model has the outputs {list(self.outputs)}, not {list(wanted)[:20]}")


def _as_served(name: str, port: Port) -> Port:
    dtype = "float32" if port.dtype == "bfloat16" else port.dtype
    return replace(port, name=name, shape=(None, *port.shape[1:]) if port.shape else (), dtype=dtype)


def _numbered(names: list[str]) -> list[str]:
    """Makes repeated names unique, as Keras 2 does with the outputs of one layer: x, x_1, x_2."""
    seen: Counter[str] = Counter()
    result: list[str] = []
    for name in names:
        candidate = name
        while candidate in result:
            seen[name] += 1
            candidate = f"{name}_{seen[name]}"
        result.append(candidate)
    return result
