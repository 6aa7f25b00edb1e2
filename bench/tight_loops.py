"""A step of a stream beside a call of LiteRT, and a call from Numba beside `predict`, on one core."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numba
import numpy as np

import fastinfer
from bench import machine, store
from bench.catalog import CATALOG
from bench.tables import Table
from fastinfer.compare.compare import Comparison
from fastinfer.compare.engines import ENGINES
from fastinfer.compare.process import pinned
from fastinfer.compare.text import microseconds

_CALLS, _ROUNDS = 5000, 31


def _loop(function: Any, rows: list[Any]) -> None:
    for row in rows:
        function(row)


def _allocating(function: Any, rows: Any) -> None:
    for i in range(len(rows)):
        function(rows[i])


def _in_place(function: Any, rows: Any, first: Any, second: Any) -> None:
    for i in range(len(rows)):
        function(rows[i], first, second)


def main() -> None:
    case, rng = store.case(CATALOG["tiny"], 1), np.random.default_rng(0)
    with Comparison() as comparison:
        comparison.convert(case, ["litert"])
    tiny, lstm = (fastinfer.load(store.case(CATALOG[name], 1).model) for name in ("tiny", "lstm"))
    rows, steps = (rng.standard_normal((_CALLS, 1, width), "float32") for width in (24, 16))
    loops: dict[str, Callable[[], None]] = {
        "tiny, `predict`": partial(_loop, tiny.predict, list(rows)),
        "tiny, inside `njit`": partial(numba.njit(_allocating), tiny.as_numba(), rows),
        "tiny, inside `njit`, into given results": partial(
            numba.njit(_in_place), tiny.as_numba(), rows, *tiny.predict(rows[0])
        ),
        "LSTM(64), `step`": partial(_loop, lstm.stream().step, list(steps)),
    }
    for route, build in ENGINES["litert"].routes(case, 1).items():
        loops[f"tiny, LiteRT ({route})"] = partial(_loop, build(), list(rows))
    times: dict[str, list[float]] = {name: [] for name in loops}
    with pinned(1):
        for _ in range(_ROUNDS):
            for name, loop in loops.items():
                start = time.perf_counter()
                loop()
                times[name].append((time.perf_counter() - start) / _CALLS)
    print(f"{machine.hardware()['CPU']}\n")
    print(
        Table(
            ["One row", "µs"], "<>", [[name, microseconds(median(x))] for name, x in times.items()]
        ).markdown()
    )


if __name__ == "__main__":
    main()
