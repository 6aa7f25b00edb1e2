"""Starts the workers, replaces those that die, and passes signals on."""

from __future__ import annotations

import multiprocessing
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from fastinfer.errors import FastInferError
from fastinfer.serve.settings import Settings
from fastinfer.serve.status import log

Work = Callable[[Settings, Connection], None]  # later settings come through the connection

_EARLY_SECONDS = 5
_PAUSES = (0, 0, 1, 3, 7, 15, 30)  # seconds, by the number of early deaths in a row
_TRIES = 3
_LOOK_SECONDS = 0.05


class Restarts:
    """The restart schedule of dead workers. Its back-off keeps a failing one from filling a core."""

    def __init__(self, workers: int) -> None:
        self._early_deaths = [0] * workers
        self._due: dict[int, float] = {}

    def note_death(self, worker: int, is_early: bool, now: float) -> float:
        """Schedules the replacement of a dead worker, and returns the pause before it."""
        deaths = self._early_deaths[worker] + 1 if is_early else 0
        pause = _PAUSES[min(deaths, len(_PAUSES) - 1)]
        self._early_deaths[worker], self._due[worker] = deaths, now + pause
        return pause

    def take_due(self, now: float) -> list[int]:
        due = [worker for worker, when in self._due.items() if when <= now]
        for worker in due:
            del self._due[worker]
        return due

    @property
    def is_crash_loop(self) -> bool:
        return len(self._due) == len(self._early_deaths) and min(self._early_deaths) >= _TRIES


class _Process:
    def __init__(self, work: Work, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")  # neither gRPC nor CUDA survives a fork
        theirs, self.pipe = context.Pipe(duplex=False)
        self.process, self._birth = context.Process(target=work, args=(settings, theirs)), time.monotonic()
        self.process.start()
        theirs.close()

    @property
    def died_early(self) -> bool:
        """Whether it died in starting. A positive exit status means so, however long loading took."""
        return (self.process.exitcode or 0) > 0 or time.monotonic() - self._birth < _EARLY_SECONDS


class Supervisor:
    def __init__(self, work: Work, settings: Settings, workers: int) -> None:
        self._work, self._settings, self._restarts = work, settings, Restarts(workers)
        self._workers: dict[int, _Process] = {}
        self._count = workers

    def run(self, reload: Callable[[], Settings | None]) -> None:
        """Returns after SIGTERM or SIGINT, once the workers have ended."""
        signals: set[int] = set()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, frame: signals.add(number))
        try:
            self._start(list(range(self._count)))
            while not signals - {signal.SIGHUP}:
                self._note_deaths()
                self._start(self._restarts.take_due(time.monotonic()))
                if signal.SIGHUP in signals:
                    signals.remove(signal.SIGHUP)
                    self._tell(reload())
                time.sleep(_LOOK_SECONDS)
        finally:
            self._stop()

    def _start(self, numbers: list[int]) -> None:
        for number in numbers:
            self._workers[number] = _Process(self._work, self._settings)

    def _note_deaths(self) -> None:
        for number in [number for number, x in self._workers.items() if not x.process.is_alive()]:
            pause = self._restarts.note_death(number, self._workers.pop(number).died_early, time.monotonic())
            if self._restarts.is_crash_loop:
                raise FastInferError(f"each worker has failed to start {_TRIES} times")
            log.warning("Worker %d died, and will be replaced in %d s", number + 1, pause)

    def _tell(self, settings: Settings | None) -> None:
        if settings is not None:
            self._settings = settings
            for worker in self._workers.values():
                with suppress(BrokenPipeError):  # its replacement starts with them
                    worker.pipe.send(settings)

    def _stop(self) -> None:
        for worker in self._workers.values():
            worker.process.terminate()
        deadline = time.monotonic() + 2 * self._settings.limits.request_seconds + 1  # to arrive, and to run
        for worker in self._workers.values():
            worker.process.join(max(deadline - time.monotonic(), 0))
            worker.process.kill()
            worker.process.join()
