"""Running a model that was trained on sequences one step, or one block of steps, at a time."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastinfer.api.arguments import arrays_for, match_inputs
from fastinfer.api.foreign_arrays import as_array
from fastinfer.api.pipeline import Pipeline
from fastinfer.compiler import Build
from fastinfer.errors import DeviceError, InputError, ModelFileError, UnsupportedError
from fastinfer.graph import dims
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.lowering.feeds import Port
from fastinfer.lowering.lower import Lowered, lower
from fastinfer.passes.streaming import Streamed, streamed
from fastinfer.runtime.cpu_engine import CpuEngine
from fastinfer.util.nest import flatten, map_structure


@dataclass(frozen=True)
class Stepper:
    """What the streams of one model share."""

    lowered: Lowered
    streamed: Streamed
    weights: list[Array]
    engine: CpuEngine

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
        engine = Build.of(piece.graph, weights, pipeline.build.options).engine(weights)
        assert isinstance(engine, CpuEngine)
        return Stepper(lowered, piece, weights, engine)

    def initial_state(self, rows: int) -> list[Array]:
        values = Oracle(self.weights, symbols={str(dims.BATCH): rows}).values(self.streamed.initial)
        return [np.array(value, order="C") for value in values]


class Stream:
    """Get one from `model.stream()`. Each has a state of its own, and is for one thread at a time."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._run = stepper, stepper.engine.executable.run
        self._state: list[Array] | None = None  # its arrays are never written to, so copies can share them
        ports, results = stepper.lowered.inputs, stepper.lowered.outputs
        is_simple = len(flatten(ports)) == 1 and isinstance(results, Port) and results.dtype != "float16"
        self._simple_rank = (
            len(flatten(ports)[0].shape) - 1 if is_simple and stepper.streamed.initial else None
        )
        self._has_steps = stepper.streamed.has_steps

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
        ports = flatten(lowered.inputs)
        # Against the shapes of one step, or the rows in `[x]` would be taken for the steps of one row.
        of_one_step = map_structure(lambda port: replace(port, shape=(None, *port.shape[2:])), lowered.inputs)
        given = [
            as_array(port.name, item) for port, item in zip(ports, match_inputs(of_one_step, x), strict=True)
        ]
        is_single = all(item.ndim == len(port.shape) - 1 for item, port in zip(given, ports, strict=True))
        blocks = [item[:, None] for item in given] if is_single else given
        arrays = arrays_for(ports, blocks)
        if len({array.shape[1] for array in arrays}) > 1 or not len(arrays[0]):
            raise InputError("all inputs must have the same number of steps, and at least one row")
        state = self._state or self._stepper.initial_state(len(arrays[0]))
        if state and len(state[0]) != len(arrays[0]):
            raise InputError(
                f"the stream has the state of {len(state[0])} rows, not {len(arrays[0])}: reset it first"
            )
        results = self._stepper.engine.run([*arrays, *state])
        self._state = results[len(self._has_steps) :]
        shown = (
            y[:, 0] if is_single and has_steps else y
            for y, has_steps in zip(results, self._has_steps, strict=False)
        )
        shaped = map_structure(
            lambda port: next(shown).astype("float16") if port.dtype == "float16" else next(shown),
            lowered.outputs,
        )
        return shaped[0] if isinstance(shaped, list) and len(shaped) == 1 else shaped

    @property
    def state(self) -> list[Array] | None:
        """Copies of each recurrent state and each convolution's history. None before the first step."""
        return None if self._state is None else [x.copy() for x in self._state]

    @state.setter
    def state(self, arrays: Sequence[Any] | None) -> None:
        if arrays is None:
            self._state = None
            return
        given, wanted = [as_array("state", x) for x in arrays], self._stepper.streamed.initial
        shapes = [(*given[0].shape[:1], *x.shape[1:]) for x in wanted] if given else None
        if (
            [x.shape for x in given] != (shapes or [])
            or len(given) != len(wanted)
            or any(x.dtype.kind not in "fiub" for x in given)
        ):
            raise InputError(f"the state is numbers of the shapes {[(None, *x.shape[1:]) for x in wanted]}")
        self._state = [np.array(x, like.dtype, order="C") for x, like in zip(given, wanted, strict=True)]

    def reset(self) -> None:
        """Start a new sequence, with any number of rows."""
        self._state = None

    def copy(self) -> Stream:
        """An independent stream that goes on from the same state."""
        return copy.copy(self)

    def __copy__(self) -> Stream:
        twin = Stream(self._stepper)
        twin._state = self._state
        return twin

    def __deepcopy__(self, memo: object) -> Stream:
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise TypeError("a stream cannot be pickled: pickle its model and its `state` instead")
