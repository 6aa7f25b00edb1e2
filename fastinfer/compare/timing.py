"""The timed loops, which are the same for every engine, and their statistics."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import numpy as np

# Calls are timed in groups that last about this long, so that reading the clock does not count.
GROUP_SECONDS = 50e-6
P99_CALLS = 100  # fewer calls have no 99th percentile

_CLOCK_SECONDS = 50e-9  # roughly what reading it takes; a coarse clock can also show no time at all
_FIRST_WARM_UP_SECONDS = 0.002
_WARM_UP_SHARE = 0.2  # of a turn. The engines before this one have evicted its weights from the caches
_NO_WARM_UP_SECONDS = 0.1  # a call that takes this long does not notice cold caches


@dataclass
class Samples:
    """The measured times of an engine, in seconds per call."""

    grouped: list[float] = field(default_factory=list)  # the mean of each group: for the median
    single: list[float] = field(default_factory=list)  # each call alone: a group would hide a slow one

    def extend(self, other: Samples) -> None:
        self.grouped += other.grouped
        self.single += other.single

    @property
    def median(self) -> float:
        return float(np.median(self.grouped))

    @property
    def p99(self) -> float | None:
        return float(np.percentile(self.single, 99)) if len(self.single) >= P99_CALLS else None


class Stopwatch:
    """Times one callable on arguments that it takes in rotation."""

    def __init__(self, predict: Callable[[Any], Any], arguments: Sequence[Any]) -> None:
        self._predict = predict
        self._arguments = cycle(arguments)
        self.call_seconds = min(self._time_groups(0, size=1))  # the best so far
        self._warm_up(_FIRST_WARM_UP_SECONDS)

    def turn(self, seconds: float) -> Samples:
        """Times calls for about `seconds`, and at least one call."""
        with _collector_paused():
            self._warm_up(seconds * _WARM_UP_SHARE)
            size = int(GROUP_SECONDS / self.call_seconds) + 1
            if size == 1:
                times = self._time_groups(seconds, size)
                self.call_seconds = min(self.call_seconds, *times)  # the first may have been a freak
                return Samples(times, times)
            grouped = self._time_groups(seconds * 0.75, size)
            single = _time_singly(self._predict, list(islice(self._arguments, len(grouped) * size // 4 + 1)))
            clock = float(np.median(_time_singly(id, [None] * 100)))
            return Samples(grouped, [time - clock for time in single])

    def _warm_up(self, seconds: float) -> None:
        if self.call_seconds < _NO_WARM_UP_SECONDS:
            best = min(self.call_seconds, *self._time_groups(seconds, size=1))
            self.call_seconds = max(best, _CLOCK_SECONDS)

    def _time_groups(self, seconds: float, size: int) -> list[float]:
        predict, times = self._predict, []
        deadline = perf_counter() + seconds
        while True:
            group = list(islice(self._arguments, size))
            start = perf_counter()
            for argument in group:
                predict(argument)
            end = perf_counter()
            times.append((end - start) / size)
            if end >= deadline:
                return times


def _time_singly(predict: Callable[[Any], Any], arguments: list[Any]) -> list[float]:
    times = []
    for argument in arguments:
        start = perf_counter()
        predict(argument)
        end = perf_counter()
        times.append(end - start)
    return times


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, whose full run takes a tenth of a second once TensorFlow is imported."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
