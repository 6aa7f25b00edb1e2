"""`predict` for everything but short work on plain arrays, which the native shortcut answers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from fastinfer.api.datasets import Dataset, as_dataset, overlapped
from fastinfer.api.foreign_arrays import dense_parts
from fastinfer.api.runner import Runner
from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.runtime.batches import DEFAULT_BATCH_SIZE, joined
from fastinfer.runtime.options import positive_or_none
from fastinfer.runtime.progress import Progress

# Given a first batch, from which a model with no recorded input shape takes one.
PipelineFor: TypeAlias = Callable[[Any], Runner]


def predict(pipeline_for: PipelineFor, x: Any, batch_size: Any, verbose: object, steps: Any) -> Any:
    batch_size, steps = positive_or_none("batch_size", batch_size), positive_or_none("steps", steps)
    if dataset := as_dataset(x, steps):
        return _predict_dataset(pipeline_for, dataset, verbose)
    pipeline = pipeline_for(x)
    if steps is None and (sparse := dense_parts(x, batch_size or DEFAULT_BATCH_SIZE)):
        rows, parts = sparse[0], (pipeline.host_arrays_for(part) for part in sparse[1])
    else:
        pipeline, arrays = pipeline.accept(x)
        if steps is not None:
            batch_size = batch_size or -(-arrays[0].shape[0] // steps)
            arrays = [array[: steps * batch_size] for array in arrays]
        rows, parts = arrays[0].shape[0], (part for part in [arrays])
    with Progress(rows, "rows", verbose) as advance:
        results = [pipeline.run(part, batch_size or DEFAULT_BATCH_SIZE, advance) for part in parts]
    return pipeline.structured(joined(results))


def _predict_dataset(pipeline_for: PipelineFor, dataset: Dataset, verbose: object) -> Any:
    pipeline: Any = None  # one for all batches, whatever `set_weights` does meanwhile

    takers = deque[Runner]()  # of the batches that are under way

    def batches() -> Iterator[list[Array]]:
        nonlocal pipeline
        for number, x in enumerate(dataset.inputs(), 1):
            pipeline = pipeline or pipeline_for(x)
            try:
                taker, arrays = pipeline.accept(x, on_host=True)
            except InputError as error:
                form = "Each item must be a batch, as x, (x,) or (x, y)"
                raise InputError(f"batch {number} of the dataset: {error}. {form}") from None
            takers.append(taker)
            yield arrays

    results = []
    with Progress(dataset.count, "batches", verbose) as advance:
        for outputs in overlapped(lambda arrays, watch: takers.popleft().run(arrays, None, watch), batches()):
            results.append(outputs)
            advance(1)
    if not results:
        raise InputError("the dataset gave no batch; a generator can be read only once")
    return pipeline.structured(joined(results))
