"""Compares engines on one case after another: convert, check against Keras, time in alternating rounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

from fastinfer.compare import convert
from fastinfer.compare.case import Case, Declined
from fastinfer.compare.engines import ENGINES
from fastinfer.compare.process import WorkerProcess
from fastinfer.compare.timing import Samples
from fastinfer.compare.worker import ChosenRoute

ROUNDS = 5

# Limits in seconds of CPU time. An engine that is not built for speed is not worth a long wait.
SLOW_ENGINE_LIMIT = 20
FAST_ENGINE_LIMIT = 120
_CONVERSION_LIMIT = 300

_TURN_SECONDS = 0.04
_CONTENDER_CALLS = 24  # in each turn, for an engine near the fastest peer: five rounds then give a p99
_CONTENDER_FACTOR = 1.5
_LONGEST_TURN_SECONDS = 1
_HOPELESS_FACTOR = 10  # an engine that takes this many times the fastest peer's time sits out later rounds
_HOPELESS_ROUNDS = 2
_HOPELESS_SECONDS = 1  # and if its call also takes this long, it gets no turn at all
_CONVERTER = ("converter", 1)

Entrant = tuple[str, int]  # an engine's name and its thread count


@dataclass(frozen=True)
class Result:
    """One engine's times in seconds per call, or else the `problem` that kept it from being timed."""

    engine: str
    threads: int
    problem: str | None = None
    route: str | None = None
    error: float | None = None  # against Keras, as a share of the largest value; None if unchecked
    median: float | None = None
    p99: float | None = None
    calls: int = 0  # that were timed singly


class Comparison:
    """A benchmark session. Each engine keeps its process between cases, to pay for its imports once."""

    def __init__(self) -> None:
        self._workers: dict[Entrant, WorkerProcess] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers.values():
            worker.close()

    def run(self, case: Case, entrants: Sequence[Entrant], rounds: int = ROUNDS) -> list[Result]:
        self.convert(case, [name for name, _ in entrants])
        ready: dict[Entrant, ChosenRoute] = {}
        problems: dict[Entrant, str] = {}
        for entrant in entrants:
            try:
                ready[entrant] = self._prepare(case, entrant)
            except Declined as problem:
                problems[entrant] = str(problem)

        peers = [each.seconds for (name, _), each in ready.items() if ENGINES[name].is_peer]
        lead = min(peers, default=math.inf)
        for entrant, each in ready.items():
            if each.seconds > max(lead * _HOPELESS_FACTOR, _HOPELESS_SECONDS):
                problems[entrant] = f"skipped: a call takes about {each.seconds:.0f} s"
        samples = {entrant: Samples() for entrant in ready if entrant not in problems}
        for round_number in range(rounds):
            # Reversing the order evens out a drift of the machine's speed.
            for entrant in list(samples)[:: -1 if round_number % 2 else 1]:
                if round_number >= _HOPELESS_ROUNDS and samples[entrant].median > lead * _HOPELESS_FACTOR:
                    continue
                seconds = _turn_seconds(ready[entrant].seconds, lead)
                try:
                    samples[entrant].extend(
                        self._workers[entrant].ask("turn", seconds, cpu_seconds=FAST_ENGINE_LIMIT)
                    )
                except Declined as problem:
                    problems[entrant] = str(problem)
                    del samples[entrant]

        def result(entrant: Entrant) -> Result:
            if entrant in problems:
                return Result(*entrant, problem=problems[entrant])
            route, error, taken = ready[entrant].route, ready[entrant].error, samples[entrant]
            return Result(*entrant, None, route, error, taken.median, taken.p99, len(taken.single))

        return [result(entrant) for entrant in entrants]

    def convert(self, case: Case, engine_names: Sequence[str]) -> None:
        """Make whichever of the reference results and these engines' files are not there yet."""
        engines = [ENGINES[name] for name in engine_names if not ENGINES[name].missing_packages()]
        conversions = dict.fromkeys(each for engine in engines for each in engine.conversions)
        variants = dict.fromkeys([case, case.as_declared()])
        for conversion, variant in [
            (convert.REFERENCE, case),
            *((c, v) for c in conversions for v in variants),
        ]:
            is_settled = conversion.path(variant).exists() or conversion.failure_note(variant).exists()
            if conversion.suits(variant) and not is_settled and all(map(find_spec, conversion.packages)):
                try:
                    self._worker(_CONVERTER).ask(
                        "convert", conversion.suffix, variant, cpu_seconds=_CONVERSION_LIMIT
                    )
                except Declined as problem:
                    conversion.failure_note(variant).write_text(str(problem))

    def _prepare(self, case: Case, entrant: Entrant) -> ChosenRoute:
        name, threads = entrant
        engine = ENGINES[name]
        if missing := engine.missing_packages():
            raise Declined(f"not installed: {', '.join(missing)}")
        worker, limit = self._worker(entrant), FAST_ENGINE_LIMIT
        if not engine.is_fast:
            worker.ask("import_packages", engine.packages, cpu_seconds=limit)  # apart from the tight limit
            limit = SLOW_ENGINE_LIMIT
        ready: ChosenRoute = worker.ask("prepare", name, case, threads, cpu_seconds=limit)
        return ready

    def _worker(self, entrant: Entrant) -> WorkerProcess:
        if entrant in self._workers and not self._workers[entrant].is_alive:
            self._workers.pop(entrant).close()
        if entrant not in self._workers:
            self._workers[entrant] = WorkerProcess(threads=entrant[1])
        return self._workers[entrant]


def fastest_peer(results: Sequence[Result]) -> Result | None:
    timed = [result for result in results if result.median and ENGINES[result.engine].is_peer]
    return min(timed, key=lambda result: result.median or 0, default=None)


def _turn_seconds(call_seconds: float, lead_seconds: float) -> float:
    if call_seconds > lead_seconds * _CONTENDER_FACTOR:
        return _TURN_SECONDS
    return min(max(call_seconds * _CONTENDER_CALLS, _TURN_SECONDS), _LONGEST_TURN_SECONDS)
