"""fastinfer in another Python, such as the one under Wine, beside this one, in turns on one core.

usage: python -m bench.other_python FOLDER/run
"""

import os
import subprocess
import sys
from statistics import median
from typing import Any

from bench import machine, store
from bench.catalog import CATALOG
from bench.tables import Table
from fastinfer.compare.process import pinned
from fastinfer.compare.text import microseconds

_MODELS, _ROUNDS = ("tiny", "dense", "cnn"), 41
_WORKER = """
import functools, sys, numpy as np, fastinfer
from fastinfer.compare.timing import Stopwatch

@functools.cache
def stopwatch(rows, path):
    model = fastinfer.load(path, threads=1)
    shape = (4, int(rows), *model.input_shape[1:])
    return Stopwatch(model.predict, list(np.random.default_rng(0).standard_normal(shape, "float32")))

for line in sys.stdin:
    print(stopwatch(*line.strip().split(" ", 1)).turn(0.005).median, flush=True)
"""


def _turn(worker: Any, request: str) -> float:
    print(request, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    options: Any = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    installed, rows = os.environ | {"PYTHONPATH": ""}, []
    with (
        pinned(1),
        subprocess.Popen([sys.executable, "-c", _WORKER], **options) as here,
        subprocess.Popen([sys.argv[1], "-P", "-c", _WORKER], env=installed, **options) as there,
    ):
        for name, batch in ((each, size) for each in _MODELS for size in CATALOG[each].batches):
            request = f"{batch} {store.case(CATALOG[name], batch).original.spec.path}"
            turns = [(_turn(here, request), _turn(there, request)) for _ in range(_ROUNDS)]
            own, other = map(median, zip(*turns, strict=True))
            rows.append([name, str(batch), microseconds(own), microseconds(other), f"{other / own:.2f}"])
    table = Table(["Model", "Rows", "Here, µs", "There, µs", "Ratio"], "<>>>>", rows)
    print(f"{machine.hardware()['CPU']}\n\n{table.markdown()}")


if __name__ == "__main__":
    main()
