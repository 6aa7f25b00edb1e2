"""Turns the files of one version into a `Version`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.loading.messages import for_a_command
from fastinfer.loading.spec import Loaded, ModelSpec
from fastinfer.serve import saved_models, tf_tensors, warm_up
from fastinfer.serve.folders import Stamp, model_in
from fastinfer.serve.messages import MESSAGES
from fastinfer.serve.servable import Servable
from fastinfer.serve.settings import ModelSource, Settings
from fastinfer.serve.signature import DEFAULT, Renames, Signature
from fastinfer.serve.status import log
from fastinfer.serve.tracer import Tracer
from fastinfer.serve.version import Version

_OF_EXAMPLES = ("tensorflow/serving/classify", "tensorflow/serving/regress")


def load_version(
    source: ModelSource, number: int, path: Path, stamp: Stamp, settings: Settings, tracer: Tracer | None
) -> Version:
    """Without a tracer, the user's code runs in this process."""
    file = model_in(path, source.loading.signature is not None)
    spec = ModelSpec(file, calibration=settings.calibration, **vars(source.loading))
    requests = warm_up.requests_in(spec.saved_model or path) if settings.replays_warm_up else []
    loader = _Loader(source.name, number, settings, Renames(source.name, settings.renames), requests)
    if spec.saved_model and not spec.derivatives:  # by its signatures, even if it describes a Keras model
        version = loader.saved_model(replace(spec, custom_objects=()), spec.saved_model)
    elif spec.custom_objects and tracer:
        version = loader.keras_model(tracer.load(source.name, number, stamp, spec, settings.load_options))
    else:
        version = loader.keras_model(spec.load(**settings.load_options))
    loader.renames.warn_of_unused()
    return version


@dataclass(frozen=True)
class _Loader:
    name: str
    number: int
    settings: Settings
    renames: Renames
    requests: list[Any]  # for the warm-up

    def keras_model(self, loaded: Loaded) -> Version:
        names = [DEFAULT, "serve"] if loaded.model._generation >= 3 else [DEFAULT]
        servable = self._servable(loaded, names)
        definition = tf_tensors.definition_of(servable.signature)
        return self._version(dict.fromkeys(names, servable), dict.fromkeys(names, definition), {})

    def saved_model(self, spec: ModelSpec, folder: Path) -> Version:
        """A signature that cannot be run is left out, unless it is the usual one or the only one."""
        definitions, groups = saved_models.signatures_of(folder, spec.signature)
        servables, refused = dict[str, Servable](), dict[str, str]()
        for names in groups:
            try:
                loaded = replace(spec, signature=names[0]).load(**self.settings.load_options)
                names = [*names, DEFAULT] if spec.signature else names
                servables |= dict.fromkeys(names, self._servable(loaded, names))
            except UnsupportedError as error:
                is_needed = DEFAULT in names and definitions[DEFAULT].method_name not in _OF_EXAMPLES
                if is_needed or (names is groups[-1] and not servables):
                    raise
                refused |= dict.fromkeys(names, for_a_command(error))
                log.warning("Version %d of %r is served without %s: %s", self.number, self.name, names, error)
        definitions = {name: self.renames.definition(each) for name, each in definitions.items()}
        if spec.signature:
            definitions = dict.fromkeys(servables, definitions[spec.signature])
        return self._version(servables, definitions, refused)

    def _servable(self, loaded: Loaded, names: Sequence[str]) -> Servable:
        signature, most_bytes = Signature.of(loaded.model, self.renames), self.settings.limits.held_bytes
        own = [x for x in self.requests if (x.model_spec.signature_name or DEFAULT) in names]
        try:
            examples = [tf_tensors.read_inputs(request, signature, most_bytes) for request in own]
            return Servable(self.name, self.number, loaded, signature, examples, self.settings)
        except InputError as error:
            raise InputError(f"a request in {warm_up.FILE} failed: {error}") from None

    def _version(
        self, servables: dict[str, Servable], definitions: dict[str, Any], refused: dict[str, str]
    ) -> Version:
        message = MESSAGES["SignatureDefMap"](signature_def=definitions)
        return Version(self.name, self.number, self.settings.limits, servables, message, refused)
