"""The number of threads that this process can really keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """The cores that the affinity mask allows, or fewer if a container's CPU quota says so."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *map(math.floor, quotas(Path("/")))]))


def quotas(root: Path) -> Iterator[float]:
    """The CPU quota, in cores, of this process's control groups and their parents."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1 or 2
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / each
            with suppress(OSError, ValueError):  # no such file, or the word "max"
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                if quota > 0:
                    yield quota / period
