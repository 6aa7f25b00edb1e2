"""The sections that time calls: the main table, two threads, and the sweep over batch sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench import machine, store
from bench.catalog import CATALOG, Entry
from bench.results import Measure, Row
from fastinfer.compare.compare import Comparison, Entrant
from fastinfer.compare.engines import ENGINES, FLOAT32_ENGINES
from fastinfer.compare.process import usable_cores
from fastinfer.compare.text import microseconds

# Enough where only the fastest peer matters: Keras's own calls add Python to the graph of `tf.function`.
_RIVALS = (*(name for name in FLOAT32_ENGINES if ENGINES[name].is_fast), "numpy", "tf-function")

_THREADED_ROWS = {"dense-large": 1000, "resnet": 1}
_SWEPT_MODELS = ("tiny",)
_SWEPT_BATCHES = tuple(4**power for power in range(10))
_SWEEP_ROUNDS = 2  # it is drawn on logarithmic axes, where a few percent do not show


@dataclass(frozen=True)
class Selection:
    """What the command line chose. An empty list leaves the choice to the section."""

    models: Sequence[str]
    engines: Sequence[str]
    batches: Sequence[int]
    threads: int
    rounds: int


def latency(chosen: Selection, comparison: Comparison) -> Iterator[Row]:
    for entry in (CATALOG[name] for name in chosen.models or CATALOG):
        entrants = [
            (name, chosen.threads)
            for name in chosen.engines or (_RIVALS if entry.is_odd else FLOAT32_ENGINES)
        ]
        for batch in chosen.batches or entry.batches:
            yield _measure(comparison, "latency", entry, batch, entrants, chosen.rounds)


def sweep(chosen: Selection, comparison: Comparison) -> Iterator[Row]:
    entrants = [(name, chosen.threads) for name in chosen.engines or FLOAT32_ENGINES]
    rounds = min(chosen.rounds, _SWEEP_ROUNDS)
    for name in chosen.models or _SWEPT_MODELS:
        for batch in chosen.batches or _SWEPT_BATCHES:
            yield _measure(comparison, "sweep", CATALOG[name], batch, entrants, rounds)


def threads(chosen: Selection, comparison: Comparison) -> Iterator[Row | Measure]:
    count = max(chosen.threads, 2)
    if len(usable_cores()) < count:
        print(f"threads: skipped, as it needs {count} cores")
        return
    names = chosen.engines or _RIVALS
    entrants = [*((name, count) for name in names), ("fastinfer", 1)]
    for entry in (CATALOG[name] for name in chosen.models or _THREADED_ROWS):
        for batch in chosen.batches or [max(entry.batches)]:
            row = _measure(comparison, "threads", entry, batch, entrants, chosen.rounds)
            yield row
            if count == 2 and _THREADED_ROWS.get(entry.name) == batch:
                yield _speed_up(row)


def _speed_up(row: Row) -> Measure:
    one, two = row.seconds("fastinfer", 1), row.seconds("fastinfer")
    detail = f"{microseconds(one)} µs against {microseconds(two)}" if one and two else "fastinfer has no time"
    title = f"{row.model} at batch {row.batch}: one thread's time over two threads'"
    return Measure("threads", title, row.ratio_to("fastinfer", 1), "times", detail)


def _measure(
    comparison: Comparison,
    section: str,
    entry: Entry,
    batch: int,
    entrants: list[Entrant],
    rounds: int,
) -> Row:
    return Row(
        section=section,
        model=entry.name,
        description=entry.description,
        is_odd=entry.is_odd,
        batch=batch,
        threads=max(count for _, count in entrants),
        rounds=rounds,
        operations=store.operations_per_row(entry) * batch,
        peak_flops=machine.peak_flops(),
        results=comparison.run(store.case(entry, batch), entrants, rounds),
    )
