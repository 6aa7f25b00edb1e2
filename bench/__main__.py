"""Time fastinfer beside Keras and the other CPU engines.

With no options, every section runs. With a choice of models, engines or batches, only `latency` does,
unless --sections says otherwise. While tuning:  python -m bench --models cnn --engines fast
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench import footprint, machine, speed, store, tables
from bench.catalog import CATALOG, GROUPS, entries_in
from bench.results import Measure, Results, Row
from fastinfer.cli.arguments import positive_int
from fastinfer.compare.compare import ROUNDS, Comparison
from fastinfer.compare.engines import FLOAT32_ENGINES
from fastinfer.compare.process import usable_cores
from fastinfer.compare.table import results_table

_SPEED_SECTIONS = {"latency": speed.latency, "sweep": speed.sweep, "threads": speed.threads}
_SECTIONS = (*_SPEED_SECTIONS, "startup", "memory")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, choices, note in (
        ("--sections", _SECTIONS, ""),
        ("--models", tuple(CATALOG), ""),
        ("--groups", GROUPS, ""),
        ("--engines", (*FLOAT32_ENGINES, "fast"), f" (which is {', '.join(speed.FAST_ENGINES)})"),
    ):
        description = f"any of {', '.join(choices)}{note}"
        parser.add_argument(flag, nargs="+", choices=choices, default=[], metavar="NAME", help=description)
    parser.add_argument("--folder", type=Path, help="race the Keras files in this folder, at any depth")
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
    if options.folder and not entries_in(options.folder):
        parser.error(f"--folder: there is no .keras or .h5 file in {options.folder}")
    return options


def measure(options: argparse.Namespace) -> Iterator[Row | Measure]:
    engines = [
        name for each in options.engines for name in (speed.FAST_ENGINES if each == "fast" else [each])
    ]
    models = [x for x in CATALOG.values() if x.name in options.models or x.group in options.groups]
    models += entries_in(options.folder) if options.folder else []
    chosen = speed.Selection(
        models, list(dict.fromkeys(engines)), options.batches, options.threads, options.rounds
    )
    is_narrowed = models or options.engines or options.batches
    sections = options.sections or (["latency"] if is_narrowed else _SECTIONS)
    store.build_missing(models or CATALOG.values())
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
    summaries = [tables.summary([row for row in rows if row.group == x]) for x in (*GROUPS, "files")]
    for table in (*summaries, tables.of_files(rows), tables.measures(this_run.measures)):
        if table.rows:
            print(f"\n{table.text()}")
    print(f"\nMeasured in {time.monotonic() - start:.0f} s, and written to {path}")


if __name__ == "__main__":
    main()
