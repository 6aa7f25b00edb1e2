"""The number of threads that this process can really keep busy."""

from __future__ import annotations

import ctypes
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """The cores that the affinity mask allows, or fewer if a container's CPU quota says so."""
    if sys.platform == "win32":
        from fastinfer.runtime.windows import allowed_cores

        return allowed_cores() or os.cpu_count() or 1
    elif sys.platform == "darwin":  # noqa: RET505  # mypy skips only the branches of other systems
        return performance_cores(ctypes.CDLL(None).sysctlbyname) or os.cpu_count() or 1
    else:
        return max(1, min([len(os.sched_getaffinity(0)), *map(math.floor, quotas(Path("/")))]))


def performance_cores(sysctlbyname: Callable[..., int]) -> int | None:
    """The fast cores of Apple silicon. A part that went to one of the slow ones would hold up its layer."""
    count = ctypes.c_int32()
    size = ctypes.c_size_t(ctypes.sizeof(count))
    result = ctypes.pointer(count), ctypes.pointer(size)
    failed = sysctlbyname(b"hw.perflevel0.logicalcpu", *result, None, ctypes.c_size_t(0))
    return None if failed else count.value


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
