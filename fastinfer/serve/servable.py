"""One loaded version of a model."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fastinfer.api.model import Model
from fastinfer.errors import InputError, UnsupportedError
from fastinfer.graph.oracle import Array
from fastinfer.loading.spec import Loaded
from fastinfer.lowering.feeds import Port
from fastinfer.serve.batching import Queue, Run, elements_in
from fastinfer.serve.nested import Shortcut
from fastinfer.serve.settings import Settings
from fastinfer.serve.signature import Signature
from fastinfer.serve.status import Code, Refusal
from fastinfer.serve.strict import Strict
from fastinfer.util.nest import flatten

_INLINE_SECONDS = 250e-6  # a few times what it costs to hand work to a thread and back
_SHORTCUT_NUMBERS = 256  # orjson writes more of them faster from the arrays themselves
_WARM_UP_SECONDS = 0.02
_WARM_UP_SIZES = (32, 128, 224, 256)  # for sizes that the model leaves open: the first that it takes


class Servable:
    def __init__(
        self, name: str, version: int, loaded: Loaded, signature: str | None, settings: Settings
    ) -> None:
        self.name, self.version, self.limits = name, version, settings.limits
        model, pipeline = loaded.model, loaded.model._built
        if pipeline.engine.state.specs:
            raise UnsupportedError(
                "the model is stateful, and its clients would share one state: "
                "make the state an input and an output instead"
            )
        self.signature = Signature.of(model, name, settings.renames, signature)
        self._run, self._pads = _runner(loaded), pipeline.lowered.pads_to_longest
        self._has_text = any(port.dtype == "string" for port in self.signature.inputs.values())
        seconds, result_bytes = self._warm_up(loaded)  # for each element of the inputs
        self._inline_elements = _INLINE_SECONDS / seconds if seconds else 0
        self._most_elements = self.limits.held_bytes / result_bytes if result_bytes else math.inf
        self.queue = Queue(self._run, pipeline.rows_are_independent, seconds, settings)
        is_plain = pipeline.rows_are_independent and not loaded.assumes_floats
        self.shortcut = self._shortcut(model) if is_plain else None
        self.layouts: dict[bytes, Any] = {}  # of `open_inference`; here, they go with the version

    def require_rows(self, rows: int) -> None:
        """Refuses too many rows. Parsers call this before they allocate anything of that size."""
        if rows > self.limits.rows:
            raise Refusal(Code.TOO_LARGE, f"the request has {rows} rows, more than {self.limits.rows}")

    def try_inline(self, arrays: list[Array]) -> list[Array] | None:
        """Checks a request, and runs it at once if it is quick. None means that it is for `queue`."""
        rows, size = arrays[0].shape[:1], 0
        for x in arrays:
            size += x.size
            if x.shape[:1] != rows or not rows:
                shapes = [each.shape for each in arrays]
                raise InputError(
                    f"all inputs must have the same number of rows, but their shapes are {shapes}"
                )
        self.require_rows(rows[0])
        if (sum(map(self._padded_size, arrays)) if self._has_text else size) > self._most_elements:
            raise Refusal(Code.TOO_LARGE, f"the results would exceed {self.limits.held_bytes} bytes")
        elements = elements_in(arrays) if self._has_text else size
        return self._run(arrays) if elements <= self._inline_elements else None

    async def predict(self, arrays: list[Array]) -> list[Array]:
        return self.try_inline(arrays) or await self.queue.submit(arrays)

    def _padded_size(self, x: Array) -> int:
        """The most elements that `x` has once tokenised and padded, at a word in every two bytes."""
        return x.size * (max(map(len, x.flat), default=0) // 2 + 1 if self._pads and x.dtype == object else 1)

    def _shortcut(self, model: Model) -> Shortcut | None:
        (port, *other_inputs), outputs = self.signature.inputs.values(), self.signature.outputs
        if other_inputs or any(
            x.dtype != "float32" or None in x.shape[1:] for x in (port, *outputs.values())
        ):
            return None
        predict = Strict(model).predict_on_batch
        row_in, *row_out = (math.prod(filter(None, x.shape)) for x in (port, *outputs.values()))
        rows = int(min(self._inline_elements / row_in, _SHORTCUT_NUMBERS / sum(row_out), self.limits.rows))
        return Shortcut(predict, port.name, list(outputs), rows) if rows and _is_flat(model) else None

    def _warm_up(self, loaded: Loaded) -> tuple[float, float]:
        """Measures the seconds and result bytes per input element. Gives zeros if no made-up row fits."""
        ports = list(self.signature.inputs.values())
        tries = [(ports, size) for size in _WARM_UP_SIZES]
        if loaded.specs:  # the model's code is known to take these sizes
            sized = (
                replace(x, shape=(None, *spec.sizes)) for x, spec in zip(ports, loaded.specs, strict=True)
            )
            tries.insert(0, (list(sized), 1))
        for shaped, size in tries:
            row = [_made_up_row(port, size) for port in shaped]
            elements = sum(x.size for x in row) or 1
            with suppress(InputError):
                result_bytes = sum(y.nbytes for y in self._run(row))
                times: list[float] = []
                while sum(times) < _WARM_UP_SECONDS and len(times) < 20:
                    start = time.perf_counter()
                    self._run(row)
                    times.append(time.perf_counter() - start)
                return min(times) / elements, result_bytes / elements
        return 0, 0


def _is_flat(model: Model) -> bool:
    """Whether the model returns one array, or a plain list of them."""
    return model._built.lowered.outputs in (model.outputs, model.outputs[0])


def _runner(loaded: Loaded) -> Run:
    """Wraps the model as a function from a list of inputs to a list of outputs."""
    predict, is_flat = Strict(loaded.model).predict_on_batch, _is_flat(loaded.model)

    def run(arrays: list[Array]) -> list[Array]:
        # Alone in a list, an array that lacks its batch axis would pass for one row.
        results = predict(arrays if len(arrays) > 1 else arrays[0])
        return results if is_flat and type(results) is list else flatten(results)

    def check_and_run(arrays: list[Array]) -> list[Array]:
        loaded.require_exact(arrays)
        return run(arrays)

    return check_and_run if loaded.assumes_floats else run


def _made_up_row(port: Port, open_size: int) -> Array:
    shape = (1, *(size or open_size for size in port.shape[1:]))
    return np.full(shape, b"a", object) if port.dtype == "string" else np.ones(shape, port.dtype)
