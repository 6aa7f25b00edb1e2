"""Write benchmarks.md and its two plots from the JSON file of `python -m bench --output FILE`."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import fill

from bench import keras_costs, tables
from bench.catalog import CATALOG
from bench.results import Results, Row
from bench.store import PROJECT
from bench.tables import Table
from fastinfer.compare.engines import ENGINES
from fastinfer.compare.timing import GROUP_SECONDS, P99_CALLS
from fastinfer.compare.worker import TOLERANCE

LATENCY_PLOT = "benchmarks-latency.png"
THROUGHPUT_PLOT = "benchmarks-throughput.png"

_COMMANDS = """```sh
pip install -e ".[bench]"
python -m bench --output results.json    # --help shows how to run a part
python -m bench.report results.json      # writes this page and its plots
python -m bench.kernels xception         # the kernels that are furthest from the core's limits
fastinfer bench model.keras              # the same comparison for a model of your own
```"""

_METHOD = (
    "**A call** takes a NumPy array and returns arrays that the caller owns. Every engine is a callable in "
    "the same tight loop. A peer that needs several steps for this has them in one small Python function.",
    "**Each peer takes its best route,** which is a file format and a way to call it. "
    "Graphs are converted with a fixed batch size: as they are, with "
    "fused LSTM and GRU operations, with unrolled loops, and with attention and layer normalisation in the "
    "spelling that optimisers fuse. Each file is tried through each of the peer's quick interfaces, and the "
    "fastest is timed. NumPy and PyTorch get the same weights in equivalent code. `torch.compile` is not "
    "tried.",
    "**All arithmetic is float32.** OpenVINO is told so. Before it is timed, each route must give Keras's "
    f"results to within {TOLERANCE:g} of each output's largest value.",
    "**Each engine has a process of its own,** pinned to the same cores with the same thread count. The "
    "engines take turns over several rounds, and all but the one being timed are stopped. "
    "An engine that is ten times behind the fastest peer takes only two turns, and one that would take too "
    "long is skipped. The odd sizes and the threaded rows leave out the Keras calls and plain Numba. "
    "`OPENBLAS_CORETYPE` and `OPENBLAS_L2_SIZE` are unset, and Python's cycle collector is paused.",
    "**Inputs** are random and aligned to 64 bytes. Calls go round a pool of different ones, as far as they "
    "fit in the L2 cache beside the weights. Weights are seeded and random, biases are not zero, and "
    "BatchNormalization statistics are measured on random images. A ReLU then leaves about half zeros, "
    "which fastinfer [skips](architecture.md#rewrites): a trained model with more is faster, and one with "
    "fewer is slower.",
    f"**The median** is over groups of calls that last about {GROUP_SECONDS * 1e6:g} µs, so that reading "
    "the clock does not count. **p99** is over calls timed one by one, less the median cost of timing an "
    f"empty call; below a microsecond, the clock's jitter is part of it. It needs {P99_CALLS} calls.",
    "**Of peak** is the model's nominal operations (two for each multiply-add of its matrix products and "
    "convolutions) over the time, against a loop of nothing but fused multiply-adds on the same core. An "
    "engine that does less than the nominal work can exceed 100%.",
    "**Start-up** is timed in fresh processes on one core, with Python's bytecode in place. Keras "
    "gives its first result through `model(x)`, which traces nothing.",
)


def ordered(results: Results, section: str) -> list[Row]:
    """The rows of the benchmark's own models."""
    places = {name: place for place, name in enumerate(CATALOG)}
    rows = [row for row in results.section(section) if row.group != "files"]
    return sorted(rows, key=lambda row: (row.threads, places[row.model], row.batch))


def single_rows(results: Results) -> list[Row]:
    rows = ordered(results, "latency")
    return [row for row in rows if row.batch == 1 and row.threads == 1 and row.group in ("main", "odd")]


def page(results: Results) -> str:
    return "\n\n".join(_blocks(results)) + "\n"


def _blocks(results: Results) -> Iterator[str]:
    latency, threaded = ordered(results, "latency"), ordered(results, "threads")
    yield "# Benchmarks"
    yield _prose(
        "This page compares fastinfer with Keras and the other CPU engines, which it calls peers. It is "
        "generated from one results file:"
    )
    yield _COMMANDS
    yield from _part(
        "Against the fastest peer",
        tables.summary([row for row in latency if row.group == "main"]),
        "Times are medians of one call, on one core unless a row says otherwise. The ratio is the fastest "
        "peer's time divided by fastinfer's, so above 1 fastinfer is ahead. The [models](#models) are "
        "described below, and the [method](#method) explains p99 and the share of the core's peak.",
    )
    if single_rows(results):
        yield f"![Latency of one row, for each model and engine]({LATENCY_PLOT})"
    yield from _part(
        "Odd sizes",
        tables.summary([row for row in latency if row.group == "odd"]),
        "These models have widths that fill no whole number of vectors or register tiles.",
    )
    yield from _part(
        "Well-known architectures",
        tables.summary([row for row in latency if row.group == "wide"]),
        "The peers here are LiteRT, ONNX Runtime and OpenVINO.",
    )
    yield from _part(
        "Published files",
        tables.of_files(results.rows),
        "These are trained models from public repositories, against the same three peers. "
        "`python -m bench --folder FOLDER` does the same for any folder of Keras files.",
    )
    yield from _part(
        "Custom layers",
        tables.every_engine([row for row in latency if row.group == "traced"]),
        "fastinfer [traces](custom-code.md) the layers of these models. The times are medians, in µs.",
    )
    yield from _part(
        "Several threads",
        tables.summary(threaded),
        "The peak is that of all the cores used. When they split one input, they exchange data after each\n"
        "layer, and gain less if they share no level-3 cache. A virtual machine's cores may or may not.",
    )
    yield from _part("Where a peer is faster", _losses([*results.section("latency"), *threaded]))
    yield from _part("Scaling, start-up and memory", tables.measures(results.measures))
    yield from _batch_sizes(ordered(results, "sweep"))
    yield from _part(
        "Every engine", tables.every_engine([x for x in latency if x.group != "traced"]), "Medians, in µs."
    )
    yield from _part(
        "Combinations without a time", tables.absences([x for x in results.rows if x.group != "files"])
    )
    yield from _part("Routes of the fastest peers", _routes([*latency, *threaded]))
    models = {row.model: row.description for row in latency + threaded + results.section("sweep")}
    yield from _part("Models", Table(["Model", "Layers"], "<<", [list(item) for item in models.items()]))
    yield "## Method"
    yield "\n".join(_prose(f"- {point}", indent="  ") for point in _METHOD)
    yield from _part("Hardware and versions", _setting(results))


def _part(title: str, table: Table, introduction: str | None = None) -> Iterator[str]:
    if table.rows:
        yield f"## {title}"
        if introduction:
            yield _prose(introduction)
        yield table.markdown()


def _losses(rows: Sequence[Row]) -> Table:
    return tables.summary([row for row in rows if row.lead is not None and row.lead < 1])


def _batch_sizes(sweep: Sequence[Row]) -> Iterator[str]:
    if not sweep:
        return
    yield "## Throughput by batch size"
    yield f"![Rows a second at each batch size, for each engine]({THROUGHPUT_PLOT})"
    losses = _losses(sweep)
    if losses.rows:
        yield from ("At these batch sizes a peer is faster:", losses.markdown())
    own = [row for row in sweep if (row.model, row.threads) == (sweep[0].model, sweep[0].threads)]
    first, last = own[0], own[-1]
    operations = first.operations // first.batch
    if last.batch > first.batch:
        yield from _part(
            "Where Keras's time goes",
            keras_costs.costs(own),
            f"A row of {first.model} is {operations:,} operations, or "
            f"{operations / first.peak_flops * 1e9:.0f} ns at the core's peak. So the time of "
            "a small batch is nearly all the fixed cost of a call. Keras can overtake NumPy only where it "
            "spends less on each further row, and the batch is large enough to repay that fixed cost. The "
            f"cost of a further row is the slope from batch {first.batch:,} to batch {last.batch:,}.",
        )


def _routes(rows: Sequence[Row]) -> Table:
    lines = [
        [tables.model_cell(row), str(row.batch), ENGINES[peer.engine].title, peer.route or ""]
        for row in rows
        if (peer := row.peer)
    ]
    return Table(["Model", "Batch", "Peer", "Route"], "<><<", lines)


def _setting(results: Results) -> Table:
    def span(values: Sequence[float]) -> str:
        return " to ".join(str(value) for value in sorted({round(min(values)), round(max(values))}))

    facts = dict(results.hardware)
    if results.rows:
        facts["Float32 peak of one core"] = f"{span([row.peak_flops / 1e9 for row in results.rows])} GFLOP/s"
        facts["Rounds"] = span([row.rounds for row in results.rows])
    return Table(["", ""], "<<", [list(item) for item in (facts | results.versions).items()])


def _prose(text: str, indent: str = "") -> str:
    return fill(text, 110, subsequent_indent=indent, break_on_hyphens=False)


def write(results: Results, folder: Path) -> None:
    from bench import plots  # only this needs matplotlib

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "benchmarks.md").write_text(page(results), encoding="utf-8")
    if rows := single_rows(results):
        plots.latency(rows, folder / LATENCY_PLOT)
    if rows := ordered(results, "sweep"):
        plots.throughput(rows, folder / THROUGHPUT_PLOT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    parser.add_argument("results", type=Path, metavar="FILE")
    parser.add_argument(
        "--folder", type=Path, default=PROJECT / "docs", help="where to write (default: docs)"
    )
    options = parser.parse_args()
    write(Results.read(options.results), options.folder)
