"""An exported wheel beside fastinfer itself: its size, its first result, and the time of a call."""

import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np

import fastinfer
from bench import machine, store
from bench.catalog import CATALOG
from bench.tables import Table
from fastinfer.compare.process import pinned
from fastinfer.compare.text import microseconds
from fastinfer.compare.timing import Stopwatch

_MODELS = ("tiny", "dense", "cnn", "lstm")
_STARTS, _ROUNDS, _TURN_SECONDS = 15, 15, 0.01
_FIRST_RESULT = """
import sys, time, numpy
sys.path.append({site!r})
x, start = numpy.ones({shape}, "float32"), time.perf_counter()
import {name}
{name}.predict(x)
print(time.perf_counter() - start)
"""


def _row(label: str, site: Path) -> list[str]:
    case, name = store.case(CATALOG[label], 1), f"exported_{label.replace('-', '_')}"
    model, (shape,) = fastinfer.load(case.original.spec.path, threads=1), case.shapes
    (wheel,) = model.export(site, name=name, format="wheel")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target"]
    subprocess.run([*pip, site, wheel], check=True, capture_output=True)
    installed = sum(path.stat().st_size for path in (site / name).rglob("*") if path.is_file())
    weights = sum(each.nbytes for each in model.get_weights())

    start = [sys.executable, "-c", _FIRST_RESULT.format(site=str(site), shape=shape, name=name)]
    first = min(float(subprocess.check_output(start)) for _ in range(_STARTS))
    rows = list(np.random.default_rng(0).standard_normal((8, *shape), "float32"))
    stopwatches = [Stopwatch(each.predict, rows) for each in (import_module(name), model)]
    turns = [[each.turn(_TURN_SECONDS).median for each in stopwatches] for _ in range(_ROUNDS)]
    sizes = (f"{size / 1e6:.2f}" for size in (weights, wheel.stat().st_size, installed))
    return [label, *sizes, f"{first * 1e3:.1f}", *map(microseconds, np.median(turns, 0))]


def main() -> None:
    with tempfile.TemporaryDirectory() as site, pinned(1):
        sys.path.append(site)
        rows = [_row(label, Path(site)) for label in sys.argv[1:] or _MODELS]
    heads = [
        "Model",
        "Weights, MB",
        "Wheel, MB",
        "Installed, MB",
        "First result, ms",
        "Call, µs",
        "fastinfer, µs",
    ]
    print(f"{machine.hardware()['CPU']}\n\n{Table(heads, '<>>>>>>', rows).markdown()}")


if __name__ == "__main__":
    main()
