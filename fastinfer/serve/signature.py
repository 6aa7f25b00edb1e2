"""A model's tensors, under the names by which they are served."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fastinfer.api.model import Model
from fastinfer.errors import InputError
from fastinfer.lowering.feeds import Port
from fastinfer.serve import tensor_names
from fastinfer.serve.status import log

DEFAULT = "serving_default"


class Renames:
    """Those of `--rename` that concern one model."""

    def __init__(self, model: str, renames: Mapping[str, str]) -> None:
        self._model, self._seen = model, set[str]()
        self._new = {key.removeprefix(f"{model}:"): new for key, new in renames.items()}

    def applied(self, names: list[str]) -> list[str]:
        self._seen.update(names)
        if len(set(renamed := [self._new.get(name, name) for name in names])) < len(names):
            raise InputError(f"--rename gives one name to two of {names}")
        return renamed

    def definition(self, definition: Any) -> Any:
        """A SignatureDef with the new names."""
        sides = {"inputs": definition.inputs, "outputs": definition.outputs, "defaults": definition.defaults}
        renamed = {k: dict(zip(self.applied(list(x)), x.values(), strict=True)) for k, x in sides.items()}
        return type(definition)(method_name=definition.method_name, **renamed)

    def warn_of_unused(self) -> None:
        if unused := [old for old in self._new if old not in self._seen and ":" not in old]:
            log.warning("--rename: %r has no tensor %s, only %s", self._model, unused, sorted(self._seen))


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Port]  # in the model's order
    outputs: dict[str, Port]

    @staticmethod
    def of(model: Model, renames: Renames) -> Signature:
        inputs, outputs, whole = model.inputs, model.outputs, model._built.saved.code.whole
        if whole and whole.takes_one_row([port.shape for port in inputs]):  # its first axis is not a client's
            inputs = [replace(port, shape=port.shape[1:]) for port in inputs]
        else:
            inputs, outputs = ([_with_open_rows(port) for port in side] for side in (inputs, outputs))

        def named(names: list[str], ports: list[Port]) -> dict[str, Port]:
            return {
                name: replace(port, name=name, dtype="float32" if port.dtype == "bfloat16" else port.dtype)
                for name, port in zip(renames.applied(names), ports, strict=True)
            }

        return Signature(
            named(tensor_names.input_names(model), inputs), named(tensor_names.output_names(model), outputs)
        )

    def keys_in(self, given: Collection[str], may_have_others: bool = False) -> Collection[str]:
        """The names under which a request has the inputs, in the model's order."""
        keys: Collection[str] = self.inputs
        if not all(map(given.__contains__, keys)):
            aliases = tensor_names.aliases(keys, given)
            keys = [aliases.get(name, name) for name in keys]
        if not all(map(given.__contains__, keys)) or (len(given) > len(keys) and not may_have_others):
            raise InputError(f"the model takes the inputs {list(self.inputs)}, but got {list(given)[:20]}")
        return keys

    def require_outputs(self, wanted: Collection[str]) -> None:
        if wanted and len(self.outputs.keys() & wanted) < len(wanted):
            raise InputError(f"the model has the outputs {list(self.outputs)}, not {list(wanted)[:20]}")


def _with_open_rows(port: Port) -> Port:
    return replace(port, shape=(None, *port.shape[1:]) if port.shape else ())
