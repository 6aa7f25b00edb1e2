"""Runs a model on only the inputs that it has been compiled for. No request traces or compiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastinfer.api.model import Model
from fastinfer.api.shortcut import Shortcut
from fastinfer.api.signature_calls import layouts_for
from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.runtime.native import Predictor
from fastinfer.serve import warm_up
from fastinfer.serve.batching import Run
from fastinfer.util.nest import flatten


class Strict(Predictor):
    """`predict_on_batch` gives the one result, or a flat list of them."""

    def __init__(self, model: Model) -> None:
        self._pipeline = model._built
        executable, input_keys, _ = self._pipeline.shortcut()
        self._set_shortcut(executable, input_keys, None)
        self._again = Shortcut(self._pipeline.engine, input_keys, None) if input_keys else None

    def _predict_batch(self, x: Any) -> Any:
        if self._again and (repeated := self._again(x)) is not None:
            return repeated
        results = self._pipeline.run(self._pipeline.arrays_for(x), None)
        return results if len(results) > 1 else results[0]


def batch_runner(model: Model) -> Run:
    predict = Strict(model).predict_on_batch

    def run(arrays: list[Array]) -> list[Array]:
        results = predict(_as_argument(arrays))
        return results if type(results) is list else [results]

    return run


def irregular_runner(model: Model, examples: Sequence[list[Array]]) -> Run | None:
    """For a signature whose inputs make no batch: scalars, or of unknown rank, or with unequal first sizes.

    It takes the layouts of `examples` as well as the model's own. None means that batches are all it needs.
    """
    pipeline, whole = model._built, model._built.saved.code.whole
    if not (whole and whole.input_shapes):
        return None
    for arrays in examples:
        if next(layouts_for(whole, pipeline.lowered.inputs, _as_argument(arrays)), None):
            pipeline.accept(_as_argument(arrays))
    shapes = [port.shape for port in model.inputs]
    if not (pipeline.variants or whole.takes_one_row(shapes) or None in whole.input_shapes):
        return None
    takers = (pipeline, *pipeline.variants.values())
    compiled = {tuple(port.shape for port in flatten(x.lowered.inputs)): x for x in takers}

    def run(arrays: list[Array]) -> list[Array]:
        for layout, items in layouts_for(whole, pipeline.lowered.inputs, _as_argument(arrays)):
            if taker := compiled.get(tuple(layout)):
                return taker.run(taker.arrays_for(_as_argument(items)), None)
        raise InputError(
            f"the inputs have the shapes {[x.shape for x in arrays]}, and the signature declares "
            f"{whole.input_shapes}. If it takes them, record such a request in {warm_up.FILE}"
        )

    return run


def _as_argument(arrays: list[Array]) -> Any:
    """Alone in a list, an array that lacks its batch axis would pass for one row."""
    return arrays if len(arrays) > 1 else arrays[0]
