"""Running a model that was trained on sequences one step, or one block of steps, at a time."""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastinfer.api.arguments import arrays_for, match_inputs
from fastinfer.api.foreign_arrays import as_array
from fastinfer.api.pipeline import Pipeline
from fastinfer.api.stream_caches import Caches, shape_of
from fastinfer.compiler import Build
from fastinfer.errors import DeviceError, InputError, ModelFileError, UnsupportedError
from fastinfer.graph import dims
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.lowering.feeds import Port
from fastinfer.lowering.lower import Lowered, lower
from fastinfer.passes.streaming import TOTAL, Streamed, streamed
from fastinfer.runtime.compiled import SizeCheck
from fastinfer.runtime.cpu_engine import CpuEngine
from fastinfer.util.nest import flatten, map_structure


@dataclass(frozen=True)
class Stepper:
    """What the streams of one model share."""

    lowered: Lowered
    streamed: Streamed
    weights: list[Array]
    engine: CpuEngine
    limits: list[SizeCheck]  # on the number of steps alone

    @staticmethod
    def of(pipeline: Pipeline) -> Stepper:
        ports: list[Port] = flatten(pipeline.lowered.inputs)
        if pipeline.build.options.device != "cpu":
            raise DeviceError("a stream runs only on the CPU")
        for port in ports:
            if len(port.shape) < 2 or port.dtype in ("string", "float16"):
                raise UnsupportedError(
                    f"the input {port.name!r} is no sequence of numbers that can be streamed"
                )
        request = replace(
            pipeline.request,
            input_shapes={i: (None, None, *port.shape[2:]) for i, port in enumerate(ports)},
            streamed_lengths=frozenset(port.shape[1] for port in ports),
        )
        try:
            lowered = lower(pipeline.saved, request)
        except ModelFileError as error:
            raise UnsupportedError(
                f"the model needs a whole sequence, so it cannot be streamed: {error}"
            ) from None
        if lowered.prepare:
            raise UnsupportedError("the model hashes its inputs in Python, which a stream does not do")
        weights, piece = pipeline.weights_for(lowered), streamed(lowered.graph)
        engine = Build.of(piece.graph, weights, pipeline.build.options, is_stream=True).engine(weights)
        assert isinstance(engine, CpuEngine)
        known = {str(TOTAL)}
        limits = [
            x for x in piece.limits if dims.symbols_in(x.requirement.left, x.requirement.right) <= known
        ]
        return Stepper(lowered, piece, weights, engine, [x.checked() for x in limits])

    @cached_property
    def most_steps(self) -> int:
        """Up to there, all limits hold. The compiled code tests them too, so this only serves the message."""
        return bisect_left(range(1, 1 << 30), True, key=lambda total: bool(self.excess(total)))

    def excess(self, total: int) -> str | None:
        return next(filter(None, (x.violation({str(TOTAL): total}) for x in self.limits)), None)

    def initial_state(self, rows: int) -> list[Array]:
        values = Oracle(self.weights, symbols={str(dims.BATCH): rows}).values(self.streamed.initial)
        return [np.array(value, order="C") for value in values]


class Stream:
    """Get one from `model.stream()`. Each has a state of its own, and is for one thread at a time."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._run = stepper, stepper.engine.executable.run
        self._state: list[Array] | None = None  # its arrays are never written to, so copies can share them
        self._caches: Caches | None = None
        self._rows = self._steps = 0
        ports, results = stepper.lowered.inputs, stepper.lowered.outputs
        is_simple = len(flatten(ports)) == 1 and isinstance(results, Port) and results.dtype != "float16"
        is_simple = is_simple and bool(stepper.streamed.initial) and not stepper.streamed.counts_steps
        self._simple_rank = len(flatten(ports)[0].shape) - 1 if is_simple else None
        self._has_steps = stepper.streamed.has_steps
        self._keys = sorted(ports) if isinstance(ports, dict) else [port.name for port in flatten(ports)]
        self._last_given: list[Any] | None = None
        self._was_single = False

    def step(self, x: Any) -> Any:
        """The results for one more step, `(batch, features)`, or block, `(batch, steps, features)`."""
        if type(x) is np.ndarray and x.ndim == self._simple_rank and self._state:
            results = self._run([x[:, None], *self._state], None)
            if type(results) is list:  # or else the long way says what is wrong
                y, self._state = results.pop(0), results
                return y[:, 0] if self._has_steps[0] else y
        return self._step_any(x)

    def _step_any(self, x: Any) -> Any:
        lowered = self._stepper.lowered
        arrays, is_single = self._as_they_are(x) or self._converted(x)
        if len({array.shape[1] for array in arrays}) > 1 or not len(arrays[0]):
            raise InputError("all inputs must have the same number of steps, and at least one row")
        results = self._advance(arrays)
        shown = (
            y[:, 0] if is_single and has_steps else y
            for y, has_steps in zip(results, self._has_steps, strict=False)
        )
        shaped = map_structure(
            lambda port: next(shown).astype("float16") if port.dtype == "float16" else next(shown),
            lowered.outputs,
        )
        return shaped[0] if isinstance(shaped, list) and len(shaped) == 1 else shaped

    def _as_they_are(self, x: Any) -> tuple[list[Array], bool] | None:
        """Like `_converted`, for the usual call: arrays of the shapes and dtypes that the last one had."""
        given: list[Any]
        given = [x.get(key) for key in self._keys] if type(x) is dict else x if type(x) is list else [x]
        if [type(each) is np.ndarray and (each.shape, each.dtype) for each in given] != self._last_given:
            return None
        return ([each[:, None] for each in given], True) if self._was_single else (given, False)

    def _converted(self, x: Any) -> tuple[list[Array], bool]:
        """A block for each input, and whether they were given as single steps."""
        inputs = self._stepper.lowered.inputs
        ports = flatten(inputs)
        # Against the shapes of one step, or the rows in `[x]` would be taken for the steps of one row.
        of_one_step = map_structure(lambda port: replace(port, shape=(None, *port.shape[2:])), inputs)
        items = match_inputs(of_one_step, x)
        given = [as_array(port.name, item) for port, item in zip(ports, items, strict=True)]
        is_single = all(item.ndim == len(port.shape) - 1 for item, port in zip(given, ports, strict=True))
        blocks = [item[:, None] for item in given] if is_single else given
        arrays = arrays_for(ports, blocks)
        if [(each.shape, each.dtype) for each in arrays] == [(each.shape, each.dtype) for each in blocks]:
            self._last_given, self._was_single = [(each.shape, each.dtype) for each in given], is_single
        return arrays, is_single

    def _advance(self, arrays: list[Array]) -> list[Array]:
        stepper, (rows, count) = self._stepper, arrays[0].shape[:2]
        piece, total = stepper.streamed, self._steps + count
        if self._state is not None and (piece.initial or piece.counts_steps) and rows != self._rows:
            raise InputError(f"the stream has the state of {self._rows} rows, not {rows}: reset it first")
        if total > stepper.most_steps:
            raise InputError(f"the stream cannot go on to step {total}: {stepper.excess(total)}")
        inputs = [*arrays, *(stepper.initial_state(rows) if self._state is None else self._state)]
        if not piece.counts_steps:
            results = stepper.engine.run(inputs)
        else:
            shared = self._caches
            caches = (
                shared.claimed(rows, self._steps, total) if shared else Caches(piece.caches, rows, [], total)
            )
            results = stepper.engine.run([*inputs, *caches.arrays, np.empty((rows, total, 0), "uint8")])
            caches.release(total)
            self._caches = caches
        self._state, self._rows, self._steps = results[len(self._has_steps) :], rows, total
        return results

    @property
    def state(self) -> list[Array] | None:
        """Copies of each recurrent state and each convolution's history. None before the first step.

        With attention or positions, the caches follow, and last each row's number of steps.
        """
        if self._state is None:
            return None
        if self._caches is None:
            return [x.copy() for x in self._state]
        arrays = [
            *self._state,
            *self._caches.first(self._rows, self._steps),
            np.full(self._rows, self._steps),
        ]
        return [x.copy() for x in arrays]

    @state.setter
    def state(self, arrays: Sequence[Any] | None) -> None:
        if arrays is None:
            self.reset()
            return
        given, piece = [as_array("state", x) for x in arrays], self._stepper.streamed
        are_numbers = all(x.dtype.kind in "fiub" and x.ndim for x in given)
        rows = len(given[0]) if given and are_numbers else 0
        counts = given[-1] if piece.counts_steps and rows and given[-1].dtype.kind in "iu" else np.array([-1])
        steps = max(int(counts.max(initial=0)), 0)
        shapes = [shape_of(x, rows, steps) for x in (*piece.initial, *piece.caches)] + [
            (rows,)
        ] * piece.counts_steps
        if (
            not are_numbers
            or [x.shape for x in given] != shapes
            or (piece.counts_steps and (counts != steps).any())
        ):
            wanted = [
                tuple(n if isinstance(n, int) else None for n in x.shape)
                for x in (*piece.initial, *piece.caches)
            ]
            last = ", and then the number of steps once for each row" * piece.counts_steps
            raise InputError(f"the state is numbers of the shapes {wanted}{last}")
        self._state = [
            np.array(x, like.dtype, order="C") for x, like in zip(given, piece.initial, strict=False)
        ]
        self._rows, self._steps = rows, steps
        if piece.counts_steps:
            self._caches = Caches(piece.caches, rows, given[len(piece.initial) : -1], steps)
            self._caches.release(steps)

    def reset(self) -> None:
        """Start a new sequence, with any number of rows."""
        self._state, self._caches, self._steps = None, None, 0

    def copy(self) -> Stream:
        """An independent stream that goes on from the same state."""
        return copy.copy(self)

    def __copy__(self) -> Stream:
        twin = object.__new__(Stream)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: object) -> Stream:
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise TypeError("a stream cannot be pickled: pickle its model and its `state` instead")
