"""The sections that measure whole processes: start-up time and memory."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from statistics import median
from tempfile import TemporaryDirectory

from bench import probes, store
from bench.catalog import CATALOG
from bench.results import Measure
from fastinfer.compare.case import Declined
from fastinfer.compare.process import environment, pinned
from fastinfer.compare.text import figure

_MEGABYTE = 1e6
_START_REPEATS = {"tiny": 3, "resnet": 1}  # tiny goes first, and its median absorbs a cold disk


def startup(rounds: int) -> Iterator[Measure]:
    @cache
    def seconds(probe: str, model: str, stage: str, folder: str | None = None) -> float:
        repeats = min(rounds, _START_REPEATS[model])
        return median(_probe(probe, model, cache_folder=folder)[stage] for _ in range(repeats))

    def against_keras(model: str, stage: str, has_cache: bool) -> tuple[float, str]:
        with TemporaryDirectory() as folder:
            if has_cache:
                _probe("fastinfer_start", model, cache_folder=folder)
            ours = seconds("fastinfer_start", model, stage, folder if has_cache else None)
        theirs = seconds("keras_start", model, stage)
        return theirs / ours, f"Keras {figure(theirs)} s, fastinfer {figure(ours)} s"

    for title, arguments in (
        ("tiny, process start to first result, empty cache", ("tiny", "answered", False)),
        ("tiny, process start to first result, full cache", ("tiny", "answered", True)),
        ("resnet, process start to loaded model, empty cache", ("resnet", "loaded", False)),
    ):
        blank = Measure("startup", f"{title}: Keras's time over fastinfer's", None, "times", "")
        yield _filled(blank, partial(against_keras, *arguments))
    title = "tiny, process start to first result, full cache: over a process that imports NumPy and h5py"
    yield _filled(Measure("startup", title, None, "times", ""), partial(_over_imports, 3 * rounds))


def _over_imports(repeats: int) -> tuple[float, str]:
    with TemporaryDirectory() as folder:
        start = partial(_probe, model="tiny", cache_folder=folder)
        start("fastinfer_start")  # fills the cache
        pairs = [(start("fastinfer_start"), start("numpy_start")) for _ in range(repeats)]
    ours, theirs = (min(x["answered"] for x in each) for each in zip(*pairs, strict=True))
    return ours / theirs, f"the imports {figure(theirs)} s, fastinfer {figure(ours)} s"


def memory() -> Iterator[Measure]:
    for model, rows in (("tiny", 1_000_000), ("dense", 1_000_000), ("resnet", 1)):
        title = f"{model} at batch {rows:,}: peak resident size beyond the arrays and twice the weights"
        yield _filled(Measure("memory", title, None, "MB", ""), partial(_excess, model, rows))
    for probe, count, noun in (("many_calls", 10_000_000, "calls"), ("many_loads", 1000, "loads and drops")):
        title = f"tiny: growth of the resident size over {count:,} {noun}"
        yield _filled(Measure("memory", title, None, "MB", ""), partial(_growth, probe, count))


def _filled(blank: Measure, measure: Callable[[], tuple[float, str]]) -> Measure:
    try:
        value, detail = measure()
    except Declined as problem:
        return replace(blank, detail=str(problem))
    return replace(blank, value=value, detail=detail)


def _excess(model: str, rows: int) -> tuple[float, str]:
    sizes = {name: size / _MEGABYTE for name, size in _probe("one_batch", model, rows).items()}
    detail = ", ".join(f"{name} {size:,.0f} MB" for name, size in sizes.items())
    return sizes["peak"] - sizes["arrays"] - 2 * sizes["weights"], detail


def _growth(probe: str, count: int) -> tuple[float, str]:
    sizes = {name: size / _MEGABYTE for name, size in _probe(probe, "tiny", count).items()}
    return sizes["after"] - sizes["before"], f"from {sizes['before']:.1f} MB to {sizes['after']:.1f} MB"


def _probe(name: str, model: str, *arguments: int, cache_folder: str | None = None) -> dict[str, float]:
    """Run a function of probes.py on one core, by default with an empty compile cache."""
    command = [sys.executable, "-P", probes.__file__, name, str(store.case(CATALOG[model], 1).model)]
    with TemporaryDirectory() as empty, pinned(1):
        variables = environment(1) | {"FASTINFER_CACHE_DIR": cache_folder or empty}
        variables[probes.LAUNCH_TIME] = repr(time.time())
        ended = subprocess.run(
            [*command, *map(str, arguments)], env=variables, capture_output=True, text=True
        )
    if ended.returncode:
        raise Declined(
            (ended.stderr.splitlines() or [f"the process ended with status {ended.returncode}"])[-1]
        )
    measured: dict[str, float] = json.loads(ended.stdout.splitlines()[-1])
    return measured
