"""Time a model in fastinfer and in the other engines that are installed."""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from fastinfer.cli.arguments import add_model, load_model, model_spec, positive_int
from fastinfer.compare import gpu
from fastinfer.compare.case import Case
from fastinfer.compare.compare import Comparison, fastest_peer
from fastinfer.compare.engines import ENGINES, FLOAT32_ENGINES, engines_for
from fastinfer.compare.process import usable_cores
from fastinfer.compare.table import results_table
from fastinfer.errors import DeviceError, FastInferError
from fastinfer.runtime.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--batch", type=positive_int, default=1, metavar="N", help="rows a call (default: 1)")
    parser.add_argument(
        "--threads", type=positive_int, default=1, metavar="N", help="cores for each engine (default: 1)"
    )
    parser.add_argument(
        "--engine",
        action="append",
        choices=FLOAT32_ENGINES,
        metavar="NAME",
        help=f"compare only with this engine; may be repeated. One of {', '.join(FLOAT32_ENGINES[1:])}",
    )


def run(options: argparse.Namespace) -> None:
    if options.threads > len(usable_cores()):
        raise DeviceError(f"--threads is {options.threads}, but only {len(usable_cores())} cores can be used")
    loaded = load_model(options)  # a file that fastinfer refuses never reaches another engine
    case = Case.of_loaded(model_spec(options), loaded, options.batch)
    if options.device != "cpu":
        if options.engine or options.threads > 1:
            raise DeviceError("--engine and --threads are for the CPU")
        print(gpu.table(gpu.compare(case, Options(options.device).gpu_number)))
        return
    usual = engines_for(options.precision)
    names = dict.fromkeys([usual[0], *(options.engine or usual)])
    with TemporaryDirectory() as folder, Comparison() as comparison:
        case = replace(case, folder=Path(folder), precision=options.precision)
        print(
            f"Converting and timing, on random {case.describe_inputs()}. This can take minutes.", flush=True
        )
        results = comparison.run(case, [(name, options.threads) for name in names])

    print(f"\n{results_table(results)}\n")
    ours, peer = results[0], fastest_peer(results)
    if ours.median is None:
        raise FastInferError(f"fastinfer has no time: {ours.problem}")
    if ours.error is None:
        print("The results are unchecked, since no installed Keras runs this file.")
    if peer and peer.median:
        title, ratio = ENGINES[peer.engine].title, peer.median / ours.median
        print(f"The fastest other engine, {title}, takes {ratio:.2f} times fastinfer's time.")
