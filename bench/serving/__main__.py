"""Measure the latency and the request rate of `fastinfer serve` with wrk, on loopback.

Each server has one core, and wrk another. The servers take turns, and a figure is the median of the rounds.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import fastinfer
from bench import machine, store
from bench.catalog import CATALOG
from bench.serving.process import free_port, running
from bench.tables import Table
from fastinfer.compare.process import environment, pinned, usable_cores

_CONNECTIONS = (1, 64)
_SCRIPT = """
wrk.method, wrk.body = "POST", io.open("{body}", "rb"):read("*a")
{headers}
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50), latency:percentile(99),
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


class Contender(NamedTuple):
    title: str
    server: str
    is_binary: bool = False


_CONSTANT, _KERAS = Contender("Granian, a constant", "granian"), Contender("FastAPI and Keras", "keras")
_OURS = Contender("fastinfer, JSON", "fastinfer")
_BINARY = Contender("fastinfer, v2 binary", "fastinfer", is_binary=True)
_CONTENDERS = {
    "tiny": [_CONSTANT, Contender("uvicorn, a constant", "uvicorn"), _OURS, _BINARY, _KERAS],
    "cnn": [_OURS, _BINARY, _KERAS],
}


def _command(server: str, port: int, model: Path) -> list[str]:
    if server == "fastinfer":
        return ["-m", "fastinfer", "serve", str(model), "--port=0", f"--rest_api_port={port}"]
    return ["-m", "bench.serving.rivals", server, str(port), str(model)]


def _script(model: Path, is_binary: bool, folder: Path) -> Path:
    """For wrk: a request with one random row."""
    (port,) = fastinfer.load(model).inputs
    row = np.random.default_rng(0).standard_normal([size or 1 for size in port.shape]).astype("float32")
    body, headers = json.dumps({"instances": row.tolist()}).encode(), ""
    if is_binary:
        size = {"binary_data_size": row.nbytes}
        described = {"name": port.name, "shape": row.shape, "datatype": "FP32", "parameters": size}
        text = json.dumps({"inputs": [described], "parameters": {"binary_data_output": True}}).encode()
        body, headers = (
            text + row.tobytes(),
            f'wrk.headers["Inference-Header-Content-Length"] = "{len(text)}"',
        )
    (folder / "body").write_bytes(body)
    (folder / "script.lua").write_text(_SCRIPT.format(body=folder / "body", headers=headers))
    return folder / "script.lua"


def _drive(port: int, is_binary: bool, script: Path, connections: int, seconds: int) -> list[float]:
    """Requests a second, and the p50 and p99 in microseconds."""
    url = f"http://127.0.0.1:{port}/" + ("v2/models/model/infer" if is_binary else "v1/models/model:predict")
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=10s", f"--script={script}", url]
    first_core = usable_cores()[:1]
    output = subprocess.check_output(command, preexec_fn=lambda: os.sched_setaffinity(0, first_core))
    *figures, errors = map(float, output.splitlines()[-1].split())
    if errors:
        sys.exit(f"{errors:.0f} requests to {url} failed")
    return figures


def measure(name: str, rounds: int, seconds: int) -> dict[Contender, list[float]]:
    """For each contender, the figures of `_drive` at each number of connections."""
    model, contenders = store.case(CATALOG[name], 1).model, _CONTENDERS[name]
    ports = {each.server: free_port() for each in contenders}
    samples: dict[Contender, list[list[float]]] = defaultdict(list)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        with pinned(1):
            log = stack.enter_context((folder / "log").open("wb"))
            for server, port in ports.items():
                stack.enter_context(running(_command(server, port, model), port, log, environment(1)))
        for number in range(rounds):
            for each in contenders[:: -1 if number % 2 else 1]:
                target = ports[each.server], each.is_binary, _script(model, each.is_binary, folder)
                if number == 0:
                    _drive(*target, connections=1, seconds=1)  # Keras traces its function
                samples[each].append([x for count in _CONNECTIONS for x in _drive(*target, count, seconds)])
    return {each: [median(column) for column in zip(*samples[each], strict=True)] for each in contenders}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.serving", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2, help="of each turn")
    parser.add_argument("--models", nargs="+", choices=_CONTENDERS, default=list(_CONTENDERS))
    options = parser.parse_args()
    if not shutil.which("wrk") or len(usable_cores()) < 2:
        sys.exit("This needs wrk, and two cores.")
    results = {name: measure(name, options.rounds, options.seconds) for name in options.models}
    heads = [f"{count}: {head}" for count in _CONNECTIONS for head in ("requests/s", "p50 µs", "p99 µs")]
    lines = [
        [name, each.title, *(f"{figure:,.0f}" for figure in figures)]
        for name, measured in results.items()
        for each, figures in measured.items()
    ]
    print(f"{machine.hardware()['CPU']}, by the number of connections\n")
    print(Table(["Model", "Server", *heads], "<<" + ">" * len(heads), lines).markdown(), end="\n\n")
    for name, measured in results.items():
        for rival in (each for each in (_CONSTANT, _KERAS) if each in measured):
            ratios = (
                f"{ours / theirs:.2f}" for ours, theirs in zip(measured[_OURS], measured[rival], strict=True)
            )
            print(f"{name}: our rate over that of {rival.title}: {' and '.join([*ratios][::3])}")


if __name__ == "__main__":
    main()
