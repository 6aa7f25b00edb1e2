"""A model that takes only the inputs that it declares."""

from __future__ import annotations

from typing import Any

from fastinfer.api.model import Model
from fastinfer.runtime.native import Predictor


class Strict(Predictor):
    """Refuses the other shapes for which a `Model` would compile a variant. No call traces or compiles."""

    def __init__(self, model: Model) -> None:
        self._pipeline = model._built
        self._set_shortcut(*self._pipeline.shortcut())

    def _predict_batch(self, x: Any) -> Any:
        pipeline = self._pipeline
        return pipeline.structured(pipeline.run(pipeline.arrays_for(x), None))
