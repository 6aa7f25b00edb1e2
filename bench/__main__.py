"""Time fastinfer beside Keras and the other CPU engines.

With no options, every section runs. With --models, --engines or --batches, only `latency` does, unless
--sections says otherwise. While tuning:  python -m bench --models cnn --engines fast
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench import footprint, machine, speed, store, tables
from bench.catalog import CATALOG
from bench.results import Measure, Results, Row
from fastinfer.cli.arguments import positive_int
from fastinfer.compare.compare import ROUNDS, Comparison
from fastinfer.compare.engines import FLOAT32_ENGINES
from fastinfer.compare.process import usable_cores
from fastinfer.compare.table import results_table

_SPEED_SECTIONS = {"latency": speed.latency, "sweep": speed.sweep, "threads": speed.threads}
_SECTIONS = (*_SPEED_SECTIONS, "startup", "memory")
_FAST_ENGINES = ("fastinfer", "litert", "onnxruntime", "openvino")  # their processes start in a moment


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, choices, note in (
        ("--sections", _SECTIONS, ""),
        ("--models", tuple(CATALOG), ""),
        ("--engines", (*FLOAT32_ENGINES, "fast"), f" (which is {', '.join(_FAST_ENGINES)})"),
    ):
        description = f"any of {', '.join(choices)}{note}"
        parser.add_argument(flag, nargs="+", choices=choices, default=[], metavar="NAME", help=description)
    parser.add_argument(
        "--batches", nargs="+", type=positive_int, default=[], metavar="N", help="batch sizes"
    )
    parser.add_argument("--threads", type=positive_int, default=1, metavar="N", help="cores for each engine")
    parser.add_argument(
        "--rounds", type=positive_int, default=ROUNDS, metavar="N", help="turns for each engine"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="the JSON file to merge the results into, or to create"
    )
    options = parser.parse_args(argv)
    if options.threads > len(usable_cores()):
        parser.error(f"--threads: this process may use only {len(usable_cores())} cores")
    return options


def measure(options: argparse.Namespace) -> Iterator[Row | Measure]:
    engines = [name for each in options.engines for name in (_FAST_ENGINES if each == "fast" else [each])]
    chosen = speed.Selection(
        options.models, list(dict.fromkeys(engines)), options.batches, options.threads, options.rounds
    )
    is_narrowed = options.models or options.engines or options.batches
    sections = options.sections or (["latency"] if is_narrowed else _SECTIONS)
    store.build_missing(CATALOG[name] for name in options.models or CATALOG)
    with Comparison() as comparison:
        for name, section in _SPEED_SECTIONS.items():
            if name in sections:
                yield from section(chosen, comparison)
    if "startup" in sections:
        yield from footprint.startup(options.rounds)
    if "memory" in sections:
        yield from footprint.memory()


def main(argv: list[str] | None = None) -> None:
    options, start = parse(argv), time.monotonic()
    store.keep_bytecode()
    path = options.output or store.root() / "latest.json"
    this_run = Results(machine.hardware(), machine.versions())
    merged = (
        Results.read(path)
        if options.output and path.exists()
        else Results(this_run.hardware, this_run.versions)
    )
    if (merged.hardware, merged.versions) != (this_run.hardware, this_run.versions):
        sys.exit(f"{path} holds results of other hardware or other versions; choose a new file")

    print(
        f"{this_run.hardware['CPU']}: one core peaks at {machine.peak_flops() / 1e9:.0f} GFLOP/s in float32"
    )
    for measured in measure(options):
        this_run.add(measured)
        merged.add(measured)
        merged.write(path)  # at once, so that an interrupted run keeps what it has
        if isinstance(measured, Row):
            print(
                f"\n{measured.model}, batch {measured.batch}\n{results_table(measured.results)}", flush=True
            )

    rows = [row for row in this_run.rows if row.section != "sweep"]
    usual, odd = [row for row in rows if not row.is_odd], [row for row in rows if row.is_odd]
    for table in (tables.summary(usual), tables.summary(odd), tables.measures(this_run.measures)):
        if table.rows:
            print(f"\n{table.text()}")
    print(f"\nMeasured in {time.monotonic() - start:.0f} s, and written to {path}")


if __name__ == "__main__":
    main()
