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
from fastinfer.errors import FastInferError

# Enough where only the fastest peer matters: Keras's own calls add Python to the graph of `tf.function`.
_RIVALS = (*(name for name in FLOAT32_ENGINES if ENGINES[name].is_fast), "numpy", "tf-function")
FAST_ENGINES = ("fastinfer", "litert", "onnxruntime", "openvino")  # their processes start in a moment
_ENGINES_OF_GROUP = {
    "main": FLOAT32_ENGINES,
    "odd": _RIVALS,
    "wide": FAST_ENGINES,
    "files": FAST_ENGINES,
    "traced": ("fastinfer", "tf-function", "xla"),
}

_THREADED_ROWS = {"dense-large": 1000, "resnet": 1, "mobilenet": 1}
_SWEPT_MODELS = ("tiny",)
_SWEPT_BATCHES = tuple(4**power for power in range(10))
_SWEEP_ROUNDS = 2  # it is drawn on logarithmic axes, where a few percent do not show


@dataclass(frozen=True)
class Selection:
    """What the command line chose. An empty list leaves the choice to the section."""

    models: Sequence[Entry]
    engines: Sequence[str]
    batches: Sequence[int]
    threads: int
    rounds: int


def latency(chosen: Selection, comparison: Comparison) -> Iterator[Row]:
    for entry in chosen.models or CATALOG.values():
        entrants = [(name, chosen.threads) for name in chosen.engines or _ENGINES_OF_GROUP[entry.group]]
        for batch in chosen.batches or entry.batches:
            try:
                yield _measure(comparison, "latency", entry, batch, entrants, chosen.rounds)
            except FastInferError as error:  # a folder may hold any file
                print(f"{entry.name} is left out: {str(error).splitlines()[0]}")
                break


def sweep(chosen: Selection, comparison: Comparison) -> Iterator[Row]:
    entrants = [(name, chosen.threads) for name in chosen.engines or FLOAT32_ENGINES]
    rounds = min(chosen.rounds, _SWEEP_ROUNDS)
    for entry in chosen.models or map(CATALOG.__getitem__, _SWEPT_MODELS):
        for batch in chosen.batches or _SWEPT_BATCHES:
            yield _measure(comparison, "sweep", entry, batch, entrants, rounds)


def threads(chosen: Selection, comparison: Comparison) -> Iterator[Row | Measure]:
    count = max(chosen.threads, 2)
    if len(usable_cores()) < count:
        print(f"threads: skipped, as it needs {count} cores")
        return
    names = chosen.engines or _RIVALS
    entrants = [*((name, count) for name in names), ("fastinfer", 1)]
    for entry in chosen.models or map(CATALOG.__getitem__, _THREADED_ROWS):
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
    case = store.case(entry, batch)
    return Row(
        section=section,
        model=entry.name,
        description=entry.description,
        group=entry.group,
        batch=batch,
        threads=max(count for _, count in entrants),
        rounds=rounds,
        operations=store.operations(case),
        peak_flops=machine.peak_flops(),
        results=comparison.run(case, entrants, rounds),
    )
