"""Measure the request rate and the latency of `fastinfer serve`, on loopback. It needs Linux.

Each server has one core, and the client another. They take turns, and a figure is the median of the rounds.
"""

import argparse
import shutil
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import fastinfer
from bench import machine, store
from bench.catalog import CATALOG
from bench.serving.drivers import Driver
from bench.serving.process import free_port, processor_seconds, running
from bench.tables import Table
from fastinfer.compare.process import environment, pinned, usable_cores

_AT_ONCE = (1, 64)
_FIGURES = ("requests/s", "p99 µs", "CPU µs")


class Contender(NamedTuple):
    title: str
    server: str
    protocol: str = "json"


_JSON, _BINARY = (
    Contender("fastinfer, JSON", "fastinfer"),
    Contender("fastinfer, v2 binary", "fastinfer", "binary"),
)
_FASTAPI, _KERAS = Contender("FastAPI and fastinfer", "fastapi"), Contender("FastAPI and Keras", "keras")
_GRPC, _EMPTY = Contender("fastinfer, gRPC", "fastinfer", "grpc"), Contender("grpcio, empty", "grpc", "grpc")
_CONTENDERS = {
    "tiny": [_JSON, _BINARY, Contender("uvicorn, a constant", "uvicorn"), _FASTAPI, _KERAS, _GRPC, _EMPTY],
    "cnn": [_JSON, _BINARY, _FASTAPI, _KERAS],
}
_COMPARED = [(_JSON, _FASTAPI), (_JSON, _KERAS), (_GRPC, _EMPTY)]


def _command(server: str, port: int, grpc_port: int, model: Path) -> list[str]:
    if server == "fastinfer":
        return ["-m", "fastinfer", "serve", str(model), f"--port={grpc_port}", f"--rest_api_port={port}"]
    return ["-m", "bench.serving.rivals", server, str(port), str(model)]


def measure(
    model: Path, contenders: list[Contender], rounds: int, seconds: int
) -> dict[Contender, list[float]]:
    """For each contender, the `_FIGURES` at each number of requests at once."""
    ports, grpc_port = {each.server: free_port() for each in contenders}, free_port()
    (model_input,) = fastinfer.load(model).inputs
    samples: dict[Contender, list[list[float]]] = defaultdict(list)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        with pinned(1):
            log = stack.enter_context((folder / "log").open("wb"))
            servers = {
                name: stack.enter_context(
                    running(_command(name, port, grpc_port, model), port, log, environment(1))
                )
                for name, port in ports.items()
            }
        for number in range(rounds):
            for each in contenders[:: -1 if number % 2 else 1]:
                port = grpc_port if each is _GRPC else ports[each.server]
                driver, figures = Driver(each.protocol, port, model_input, folder), []
                if number == 0 and each is _KERAS:  # which traces its function
                    driver.run(1, 2)
                for count in _AT_ONCE:
                    before, turn = processor_seconds(servers[each.server]), driver.run(count, seconds)
                    spent = processor_seconds(servers[each.server]) - before
                    figures += [turn.requests / turn.seconds, turn.p99, spent / turn.requests * 1e6]
                samples[each].append(figures)
    return {each: [median(column) for column in zip(*samples[each], strict=True)] for each in contenders}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.serving", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=1, help="of each turn")
    parser.add_argument("--models", nargs="+", choices=_CONTENDERS, default=list(_CONTENDERS))
    options = parser.parse_args()
    if not (shutil.which("wrk") and shutil.which("h2load")) or len(usable_cores()) < 2:
        sys.exit("This needs wrk, h2load and two cores.")
    results = {
        name: measure(store.case(CATALOG[name], 1).model, _CONTENDERS[name], options.rounds, options.seconds)
        for name in options.models
    }
    heads = [f"{count}: {head}" for count in _AT_ONCE for head in _FIGURES]
    lines = [
        [name, each.title, *(f"{figure:,.0f}" for figure in figures)]
        for name, measured in results.items()
        for each, figures in measured.items()
    ]
    print(f"{machine.hardware()['CPU']}, by the number of requests at once\n")
    print(Table(["Model", "Server", *heads], "<<" + ">" * len(heads), lines).markdown(), end="\n\n")
    for name, measured in results.items():
        for ours, rival in (pair for pair in _COMPARED if pair[1] in measured):
            rates = zip(*(measured[each][:: len(_FIGURES)] for each in (ours, rival)), strict=True)
            print(f"{name}: {ours.title} over {rival.title}:", " and ".join(f"{a / b:.2f}" for a, b in rates))


if __name__ == "__main__":
    main()
