"""Replaces workers that die."""

from __future__ import annotations

import time
from typing import Any

from granian.server.mp import MPServer

from fastinfer.serve.status import log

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


def _died_early(worker: Any) -> bool:
    """Whether a worker died in starting. A positive exit status means so, however long loading took."""
    return bool((worker.inner.exitcode or 0) > 0 or time.monotonic() - worker.birth < _EARLY_SECONDS)


class Supervisor(MPServer):
    """Granian's server with a back-off. Its own loop ends all workers once one has died twice in a row."""

    def _serve_loop(self, spawn_target: Any, target_loader: Any) -> None:
        restarts = Restarts(self.workers)
        while not self.interrupt_signal:
            while self.interrupt_children:
                worker = self.interrupt_children.pop()
                pause = restarts.note_death(worker, _died_early(self.wrks[worker]), time.monotonic())
                if restarts.is_crash_loop:
                    log.error("The server ends, since each worker has failed to start %d times", _TRIES)
                    self.interrupt_children.append(worker)  # for which Granian exits with 1
                    return
                log.warning("Worker %d died, and will be replaced in %d s", worker + 1, pause)
            if self.reload_signal:  # SIGHUP replaces them all
                restarts = Restarts(self.workers)
                self._reload(spawn_target, target_loader)  # type: ignore[no-untyped-call]
            elif due := restarts.take_due(time.monotonic()):
                self._respawn_workers(due, spawn_target, target_loader)
            time.sleep(_LOOK_SECONDS)
        self.interrupt_children.clear()  # a signal to the whole group may have reached a worker first
