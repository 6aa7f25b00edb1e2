"""Measurements that need a fresh process: `python probes.py NAME MODEL [ARGUMENT]` prints one line of JSON.

Each imports only what a user's program would, since the imports are part of what is measured.
"""

import gc
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

LAUNCH_TIME = "BENCH_LAUNCH_TIME"  # the variable in which the parent says when it started this process


def fastinfer_start(path: str) -> dict[str, float]:
    """The age of the process at the end of each stage."""
    import fastinfer

    model = fastinfer.load(path)
    loaded = _age()
    model.predict(_rows(model, 1))
    return {"loaded": loaded, "answered": _age()}


def numpy_start(path: str) -> dict[str, float]:
    """The least that any reader of the file needs."""
    import h5py  # noqa: F401
    import numpy  # noqa: F401

    return {"answered": _age()}


def keras_start(path: str) -> dict[str, float]:
    import keras

    model = keras.models.load_model(path, compile=False)
    loaded = _age()
    model(_rows(model, 1))  # the quickest way to a first result, as it traces nothing
    return {"loaded": loaded, "answered": _age()}


def one_batch(path: str, rows: str) -> dict[str, float]:
    import fastinfer
    from fastinfer.util.nest import flatten

    model = fastinfer.load(path)
    x = _rows(model, int(rows))
    arrays = [x, *flatten(model.predict(x))]
    peak = _status_bytes("VmHWM")
    return {
        "peak": peak,
        "arrays": sum(array.nbytes for array in arrays),
        "weights": 4 * model.count_params(),
    }


def many_calls(path: str, count: str) -> dict[str, float]:
    import fastinfer

    model = fastinfer.load(path)
    x = _rows(model, 1)
    return _growth(lambda: model.predict(x), int(count))


def many_loads(path: str, count: str) -> dict[str, float]:
    import fastinfer

    x = _rows(fastinfer.load(path), 1)
    return _growth(lambda: fastinfer.load(path).predict(x), int(count))


def _growth(action: Callable[[], object], count: int) -> dict[str, float]:
    """The resident size before and after `count` repeats. A few repeats come first, to fill lazy caches."""

    def resident_after(repeats: int) -> int:
        for _ in range(repeats):
            action()
        gc.collect()
        return _status_bytes("VmRSS")

    return {"before": resident_after(count // 50), "after": resident_after(count)}


def _age() -> float:
    return time.time() - float(os.environ[LAUNCH_TIME])


def _rows(model: Any, count: int) -> Any:
    import numpy as np

    return np.full((count, *model.input_shape[1:]), 0.5, np.float32)


def _status_bytes(field: str) -> int:
    # Not getrusage: its peak starts at that of the parent process.
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
