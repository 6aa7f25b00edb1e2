"""What a lower precision costs and gains."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np

from fastinfer.api.model import Model
from fastinfer.api.pipeline import Pipeline
from fastinfer.cpu.plan import Plan
from fastinfer.errors import InputError, UnsupportedError
from fastinfer.graph.oracle import Array
from fastinfer.runtime.batches import DEFAULT_BATCH_SIZE
from fastinfer.runtime.options import positive_or_none

_ROUNDS, _TURN_SECONDS = 5, 0.02


@dataclass(frozen=True)
class AccuracyReport:
    """A model beside its float32 form. Printing it gives a small table."""

    precision: str
    rows: int
    largest_error: float  # absolute, over all outputs
    mean_error: float
    top1_agreement: float | None  # of the first output; None unless its last axis has several scores
    weight_bytes: int  # as the kernels read them
    float32_weight_bytes: int
    batch_size: int
    seconds: float  # of a call with so many rows
    float32_seconds: float

    def __str__(self) -> str:
        agreement = "-" if self.top1_agreement is None else f"{self.top1_agreement:.2%}"
        return "\n".join(
            [
                f"{self.precision} against float32, on {self.rows:,} rows",
                f"  largest error    {self.largest_error:.2e}",
                f"  mean error       {self.mean_error:.2e}",
                f"  top-1 agreement  {agreement}",
                f"  weights          {self.weight_bytes:,} bytes against {self.float32_weight_bytes:,}",
                f"  batch of {self.batch_size:<7} {self.seconds * 1e6:,.1f} µs against "
                f"{self.float32_seconds * 1e6:,.1f}: {self.float32_seconds / self.seconds:.2f} times as fast",
            ]
        )


def accuracy_report(model: Model, x: Any, batch_size: int = 1) -> AccuracyReport:
    """Run `model` and its float32 form on the rows of `x`, and time both on the first `batch_size` of them.

    A model that needs a certain batch size runs in whole batches of that. Its state is left as it is.
    """
    if not isinstance(model, Model):
        raise InputError(f"expected a model from fastinfer.load, not a {type(model).__name__}")
    built = model._pipeline_for(x)
    options, arrays = built.build.options, built.arrays_for(x)
    if options.device != "cpu":
        raise UnsupportedError("precisions are compared only on the CPU")
    if not len(arrays[0]):
        raise InputError("there are no rows to compare on")
    timed_rows = positive_or_none("batch_size", batch_size)
    fixed_rows = None if built.rows_are_independent else model.inputs[0].shape[0]
    if fixed_rows and (whole := len(arrays[0]) // fixed_rows * fixed_rows):
        arrays = [array[:whole] for array in arrays]
    options = replace(options, seed=options.seed or 0)  # or dropout's noise would count as an error
    low = built if built.rows_are_independent else built.with_options(options)
    exact = built.with_options(replace(options, precision="float32", calibration=None))
    got, want = (each.run(arrays, fixed_rows or DEFAULT_BATCH_SIZE) for each in (low, exact))
    errors = np.concatenate([_errors(a, b) for a, b in zip(got, want, strict=True)])
    has_scores = want[0].ndim > 1 and want[0].shape[-1] > 1 and want[0].dtype.kind == "f"
    batch = [array[: fixed_rows or timed_rows] for array in arrays]
    turns = [[_seconds(each, batch) for each in (low, exact)] for _ in range(_ROUNDS)]
    return AccuracyReport(
        options.precision,
        len(arrays[0]),
        float(errors.max(initial=0)),
        float(errors.sum() / max(errors.size, 1)),
        float(np.mean(got[0].argmax(-1) == want[0].argmax(-1))) if has_scores else None,
        _weight_bytes(low),
        _weight_bytes(exact),
        len(batch[0]),
        *map(median, zip(*turns, strict=True)),
    )


def _errors(got: Array, want: Array) -> Array:
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(abs(got.astype("float64") - want), nan=np.inf, posinf=np.inf)
    return np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, gaps).ravel()


def _weight_bytes(pipeline: Pipeline) -> int:
    assert isinstance(pipeline.build.plan, Plan)
    return pipeline.build.plan.offsets("weights")[-1]


def _seconds(pipeline: Pipeline, batch: list[Array]) -> float:
    times: list[float] = []
    total = 0.0
    while total < _TURN_SECONDS:
        start = time.perf_counter()
        pipeline.run(batch, None)
        times.append(time.perf_counter() - start)
        total += times[-1]
    return median(times)
