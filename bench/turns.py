"""Times calls within one process."""

import time
from collections.abc import Callable
from statistics import median

_TURN_SECONDS = 0.01


def side_by_side(*calls: Callable[[], object], rounds: int = 9) -> list[float]:
    """The median seconds of each call. They take turns."""
    times: list[list[float]] = [[] for _ in calls]
    counts = [1] * len(calls)
    for _ in range(rounds + 2):
        for i, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(counts[i]):
                call()
            times[i].append((time.perf_counter() - start) / counts[i])
            counts[i] = int(_TURN_SECONDS / times[i][-1]) + 1
    return [median(each[2:]) for each in times]
