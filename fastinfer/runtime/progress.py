"""The progress bar of long work."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any, TypeAlias

Advance: TypeAlias = Callable[[int], object]  # is told how many more units are done

_QUIET_SECONDS = 1.0


def unwatched(count: int) -> None:
    """The `Advance` of work that shows no progress."""


class Progress:
    """A bar that appears on a terminal once the work has lasted a while, and leaves nothing behind."""

    def __init__(self, total: int | None, unit: str, verbose: object = True) -> None:
        self._total, self._unit, self._done = total, unit, 0
        self._due = time.monotonic() + _QUIET_SECONDS if verbose else None
        self._bar: Any = None

    def __enter__(self) -> Advance:
        return self._advance

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def _advance(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif self._due is not None and time.monotonic() >= self._due:
            self._due = None
            if getattr(sys.stderr, "isatty", bool)():  # a program may have replaced it with anything
                from tqdm import tqdm  # takes longer to import than a small model takes to load

                self._bar = tqdm(total=self._total, initial=self._done, unit=f" {self._unit}", leave=False)
