"""One signature of a loaded version: what checks and runs a request."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Sequence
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
from fastinfer.serve.strict import Strict, batch_runner, irregular_runner

_INLINE_SECONDS = 250e-6  # a few times what it costs to hand work to a thread and back
_SHORTCUT_NUMBERS = 256  # orjson writes more of them faster from the arrays themselves
_WARM_UP_SECONDS = 0.02
_WARM_UP_SIZES = (32, 128, 224, 256)  # for sizes that the model leaves open: the first that it takes


class Servable:
    def __init__(
        self,
        name: str,
        version: int,
        loaded: Loaded,
        signature: Signature,
        examples: Sequence[list[Array]],
        settings: Settings,
    ) -> None:
        """`examples` are recorded requests, which must all succeed."""
        self.name, self.version, self.signature, self.limits = name, version, signature, settings.limits
        model, pipeline = loaded.model, loaded.model._built
        if pipeline.engine.state.specs:
            raise UnsupportedError(
                "the model is stateful, and its clients would share one state: "
                "make the state an input and an output instead"
            )
        irregular = irregular_runner(model, examples)
        self._run, self._takes_batches = irregular or _checked(batch_runner(model), loaded), not irregular
        self._pads = pipeline.lowered.pads_to_longest
        self._has_text = any(port.dtype == "string" for port in signature.inputs.values())
        for arrays in examples:
            self._run(arrays)
        seconds, result_bytes = self._measure(loaded, examples[:1])  # for each element of the inputs
        self._inline_elements = _INLINE_SECONDS / seconds if seconds else 0
        self._most_elements = self.limits.held_bytes / result_bytes if result_bytes else math.inf
        may_merge = pipeline.rows_are_independent and self._takes_batches
        self._queue = Queue(self._run, may_merge, seconds, settings)
        self.shortcut = self._shortcut(model) if may_merge and not loaded.assumes_floats else None
        self.layouts: dict[object, Any] = {}  # that the protocols remember; here, they go with the version

    def require_rows(self, rows: int) -> None:
        """Refuses too many rows. Parsers call this before they allocate anything of that size."""
        if rows > self.limits.rows:
            raise Refusal(Code.TOO_LARGE, f"the request has {rows} rows, more than {self.limits.rows}")

    def try_inline(self, arrays: list[Array]) -> list[Array] | None:
        """Checks a request, and runs it at once if it is quick. None means that it is for `submit`."""
        rows, size = arrays[0].shape[:1], 0
        for x in arrays:
            size += x.size
            if (x.shape[:1] != rows or not rows) and self._takes_batches:
                shapes = [each.shape for each in arrays]
                raise InputError(
                    f"all inputs must have the same number of rows, but their shapes are {shapes}"
                )
        self.require_rows(rows[0] if rows else 1)
        if (sum(map(self._padded_size, arrays)) if self._has_text else size) > self._most_elements:
            raise Refusal(Code.TOO_LARGE, f"the results would exceed {self.limits.held_bytes} bytes")
        elements = elements_in(arrays) if self._has_text else size
        return self._run(arrays) if elements <= self._inline_elements else None

    def submit(self, arrays: list[Array]) -> Awaitable[list[Array]]:
        return self._queue.submit(arrays)

    async def predict(self, arrays: list[Array]) -> list[Array]:
        return self.try_inline(arrays) or await self.submit(arrays)

    def _padded_size(self, x: Array) -> int:
        """The most elements that `x` has once tokenised and padded, at a word in every two bytes."""
        return x.size * (max(map(len, x.flat), default=0) // 2 + 1 if self._pads and x.dtype == object else 1)

    def _shortcut(self, model: Model) -> Shortcut | None:
        (port, *other_inputs), outputs = self.signature.inputs.values(), self.signature.outputs
        ports = (port, *outputs.values())
        if other_inputs or any(x.dtype != "float32" or None in x.shape[1:] for x in ports):
            return None
        row_in, *row_out = (math.prod(filter(None, x.shape)) for x in ports)
        rows = int(min(self._inline_elements / row_in, _SHORTCUT_NUMBERS / sum(row_out), self.limits.rows))
        return Shortcut(Strict(model).predict_on_batch, port.name, list(outputs), rows) if rows else None

    def _measure(self, loaded: Loaded, examples: Sequence[list[Array]]) -> tuple[float, float]:
        """The seconds and result bytes for each input element. Zeros if no request is known to fit."""
        ports = list(self.signature.inputs.values())
        tries = [(ports, size) for size in _WARM_UP_SIZES]
        if loaded.specs:  # the model's code is known to take these sizes
            pairs = zip(ports, loaded.specs, strict=True)
            tries.insert(0, ([replace(port, shape=(None, *spec.sizes)) for port, spec in pairs], 1))
        made_up = ([_made_up(port, size) for port in shaped] for shaped, size in tries)
        for arrays in examples or made_up:
            with suppress(InputError):
                result_bytes = sum(y.nbytes for y in self._run(arrays))
                times: list[float] = []
                while sum(times) < _WARM_UP_SECONDS and len(times) < 20:
                    start = time.perf_counter()
                    self._run(arrays)
                    times.append(time.perf_counter() - start)
                elements = sum(x.size for x in arrays) or 1
                return min(times) / (elements_in(arrays) or 1), result_bytes / elements
        return 0, 0


def _checked(run: Run, loaded: Loaded) -> Run:
    def check_and_run(arrays: list[Array]) -> list[Array]:
        loaded.require_exact(arrays)
        return run(arrays)

    return check_and_run if loaded.assumes_floats else run


def _made_up(port: Port, open_size: int) -> Array:
    """One row, if the first size is open."""
    shape = [size or (open_size if axis else 1) for axis, size in enumerate(port.shape)]
    return np.full(shape, b"a", object) if port.dtype == "string" else np.ones(shape, port.dtype)
