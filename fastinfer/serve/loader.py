"""Turns the files of one version into a `Servable`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from fastinfer.loading.spec import ModelSpec
from fastinfer.serve.folders import Stamp, model_in
from fastinfer.serve.servable import Servable
from fastinfer.serve.settings import ModelSource, Settings
from fastinfer.serve.signature import DEFAULT
from fastinfer.serve.tracer import Tracer


def load_version(
    source: ModelSource, number: int, path: Path, stamp: Stamp, settings: Settings, tracer: Tracer | None
) -> Servable:
    """Without a tracer, the user's code runs in this process."""
    file = model_in(path, source.loading.signature is not None)
    spec = ModelSpec(file, calibration=settings.calibration, **vars(source.loading))
    if spec.saved_model:  # as TensorFlow Serving would, even where the folder describes a Keras model
        spec = replace(spec, signature=spec.signature or DEFAULT, custom_objects=())
    if spec.custom_objects and tracer:
        loaded = tracer.load(source.name, number, stamp, spec, settings.load_options)
    else:
        loaded = spec.load(**settings.load_options)
    return Servable(source.name, number, loaded, spec.signature, settings)
