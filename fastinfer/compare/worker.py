"""An engine's own process, which serves calls to the methods of `Worker` until the connection closes."""

import importlib
import math
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastinfer.compare import convert
from fastinfer.compare.case import CHECKED_INPUTS, Array, Case, Declined, one_or_list
from fastinfer.compare.engines import ENGINES, Engine, Predict, Routes
from fastinfer.compare.timing import Samples, Stopwatch
from fastinfer.util.nest import flatten

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

# Of an output's largest value. Sums in another order stay below it, and 16-bit arithmetic does not.
# The error of a lower precision is reported, not limited.
TOLERANCE = 2e-4

_TRIAL_ROUNDS = 4
_TRIAL_SECONDS = 0.01
_CLEARLY_SLOWER = 2  # a route that takes this many times as long as another gets no further trial


@dataclass(frozen=True)
class ChosenRoute:
    route: str
    error: float | None  # None if there is no Keras to compare with
    seconds: float  # roughly, for one call


class Worker:
    def __init__(self) -> None:
        self._stopwatch: Stopwatch | None = None

    def convert(self, suffix: str, case: Case) -> None:
        convert.BY_SUFFIX[suffix].run(case)

    def import_packages(self, names: tuple[str, ...]) -> None:
        for name in names:
            importlib.import_module(name)

    def prepare(self, engine_name: str, case: Case, threads: int) -> ChosenRoute:
        """Build and check each of the engine's routes, and keep the fastest of those that are right."""
        self._stopwatch = None
        engine = ENGINES[engine_name]
        arrange = case.structured if engine.takes_dicts else one_or_list
        arguments = [arrange(arrays) for arrays in case.pool()]
        stopwatches, errors, problems = {}, {}, []
        for route, build in _routes(engine, case, threads).items():
            try:
                predict = build()
                errors[route] = _check(predict, arguments, case, TOLERANCE if engine.is_exact else math.inf)
                stopwatches[route] = Stopwatch(predict, arguments)
            except Exception as problem:  # each peer has exception classes of its own
                problems.append(describe(problem))
        if not stopwatches:
            raise Declined(problems[0])
        route = _fastest(stopwatches)
        self._stopwatch = stopwatches[route]
        return ChosenRoute(route, errors[route], self._stopwatch.call_seconds)

    def turn(self, seconds: float) -> Samples:
        assert self._stopwatch is not None
        return self._stopwatch.turn(seconds)


def relative_error(results: list[Array], expected: list[Array]) -> float:
    """The largest difference between the results, as a share of the largest value of its output."""
    if [y.shape for y in results] != [y.shape for y in expected]:
        raise Declined("its results do not have Keras's shapes")
    errors = [0.0]
    for result, reference in zip(results, expected, strict=True):
        got, want = result.astype(np.float64), reference.astype(np.float64)
        differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
        scale = np.abs(want[np.isfinite(want)]).max(initial=0) or 1
        errors.append(np.abs(got[differs] - want[differs]).max(initial=0) / scale)
    return float(np.max(errors))


def describe(problem: Exception) -> str:
    """Shortens an error to one line without folders, since a converter's message can run to pages."""
    text = re.sub(r"(?<!\S)(/[^/\s]+)+/", "", " ".join(str(problem).split()))[:200]
    return text if isinstance(problem, Declined) else f"{type(problem).__name__}: {text}"


def _routes(engine: Engine, case: Case, threads: int) -> Routes:
    routes = engine.routes(case, threads)
    if case.fed_as and engine.is_peer:
        for name, build in engine.routes(case.as_declared(), threads).items():
            routes[f"astype, then {name}"] = partial(_cast_first, build, np.dtype(case.dtypes[0]))
    return routes


def _cast_first(build: Callable[[], Predict], dtype: np.dtype[Any]) -> Predict:
    predict = build()
    return lambda x: predict(x.astype(dtype))


def _check(predict: Predict, arguments: list[Any], case: Case, tolerance: float) -> float | None:
    # All calls come before any comparison, so that a result which a later call overwrites is caught.
    results = flatten([predict(argument) for argument in arguments[:CHECKED_INPUTS]])
    reference = convert.REFERENCE.path(case)
    if not reference.exists():
        return None
    with np.load(reference) as stored:
        error = relative_error(results, list(stored.values()))
    if not error <= tolerance:
        raise Declined(f"its results differ from Keras's by {error:.1e} of the largest value")
    return error


def _fastest(stopwatches: dict[str, Stopwatch]) -> str:
    """Picks the route with the best single time, which a disturbance of so short a trial cannot spoil."""
    best = dict.fromkeys(stopwatches, math.inf)
    for _ in range(_TRIAL_ROUNDS):
        if len(best) > 1:
            best = {
                route: min(time, *stopwatches[route].turn(_TRIAL_SECONDS).grouped)
                for route, time in best.items()
            }
            best = {
                route: time for route, time in best.items() if time <= min(best.values()) * _CLEARLY_SLOWER
            }
    return min(best, key=best.__getitem__)


def serve(descriptor: int) -> None:
    worker, connection = Worker(), Connection(descriptor)
    while True:
        try:
            method, arguments, cpu_seconds = connection.recv()
        except EOFError:
            return
        _limit_time(cpu_seconds)
        try:
            reply = getattr(worker, method)(*arguments)
        except Exception as problem:
            reply = Declined(describe(problem))
        _limit_time(0)
        connection.send(reply)


def _limit_time(cpu_seconds: float) -> None:
    """Ends the process even inside native code. It counts CPU time, which load does not change."""
    if sys.platform != "win32":  # there, only the parent's patience sets a limit
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
