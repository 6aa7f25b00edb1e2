"""List a model's kernels by the time that they lose against the core's limits of arithmetic and memory.

python -m bench.kernels xception vit path/to/model.keras --batch 32
"""

import argparse
import math
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

from bench import machine, store
from bench.catalog import CATALOG, Entry
from bench.tables import Table
from fastinfer.compare.process import pinned
from fastinfer.compare.text import microseconds
from fastinfer.cpu.plan import Plan
from fastinfer.graph import dims
from fastinfer.graph.primitives import Gather
from fastinfer.schedule.places import Layout
from fastinfer.schedule.program import ForLoop, Kernel, Launch


@cache
def bandwidth(power: int) -> float:
    """The bytes a second at which one core reads an array of 2 ** `power` bytes, again and again."""
    data, times = np.ones(2**power // 4, "int32"), []
    for _ in range(5):
        start = time.perf_counter()
        data.max()
        times.append(time.perf_counter() - start)
    return data.nbytes / min(times)


def _bytes(layout: Layout, sizes: dict[str, int]) -> int:
    """Of an operand. Overlapping windows count once."""
    axes = list(zip(dims.concrete(layout.shape, sizes), dims.concrete(layout.strides, sizes), strict=True))
    elements, span = math.prod(n for n, step in axes if step), 1 + sum((n - 1) * step for n, step in axes)
    return min(elements, span) * layout.itemsize


def limit(kernel: Kernel, sizes: dict[str, int], model_bytes: int) -> float:
    """The least seconds that one launch can take."""
    operations = 2 * dims.evaluate(dims.size(kernel.result.shape) * kernel.depth, sizes)
    read = kernel.operands[isinstance(kernel.op.core, Gather) :]  # of a table, only what the result holds
    traffic = sum(_bytes(x, sizes) for x in {*read}) + _bytes(kernel.result, sizes)
    footprint, peak = min(max(traffic, model_bytes * (kernel.depth != 0)), 1 << 28), machine.peak_flops()
    # Near the core, take two vectors a cycle from the level-1 cache, and one from the next.
    rate = (
        2 * peak
        if footprint <= 48 << 10
        else peak
        if footprint <= 1 << 20
        else bandwidth(footprint.bit_length())
    )
    return float(max(operations / peak, traffic / rate))


def table(entry: Entry, batch: int, precision: str, count: int) -> Table:
    case = store.case(entry, batch)
    model, inputs = case.load(threads=1, precision=precision), case.pool()[0]
    plan, weight_bytes = model._built.build.plan, 4 * model.count_params()
    assert isinstance(plan, Plan)
    declared = (str(size) for x in plan.graph.inputs for size in x.shape)
    sizes = defaultdict(int, zip(declared, (size for shape in case.shapes for size in shape), strict=True))
    limits: dict[str, float] = defaultdict(float)
    for step in plan.general.program.steps:
        repeats, leaves = (step.loop.count, step.steps) if isinstance(step, ForLoop) else (1, (step,))
        for launch in (x for x in leaves if isinstance(x, Launch)):
            seconds = limit(launch.kernel, sizes, weight_bytes)
            limits[launch.kernel.name] += dims.evaluate(repeats, sizes) * seconds
    times: dict[str, list[float]] = defaultdict(list)
    profiles = [model._profile(case.structured(inputs), 0.03) for _ in range(7)]
    for same in zip(*profiles, strict=True):
        times[same[0][0]].append(min(seconds for _, _, seconds in same))
    total = sum(map(sum, times.values()))
    worst = sorted(times, key=lambda name: limits[name] - sum(times[name]))[:count]
    lines = [
        [x, str(len(times[x])), microseconds(t := sum(times[x])), f"{t / total:.0%}", f"{limits[x] / t:.0%}"]
        for x in worst
    ]
    whole = ["all", "", microseconds(total), "", f"{sum(limits.values()) / total:.0%}"]
    return Table([entry.name, "Launches", "µs", "Of the time", "Of its limit"], "<>>>>", [*lines, whole])


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.kernels", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a model of the benchmark, or a file")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--top", type=int, default=8, metavar="N", help="how many kernels to show")
    options = parser.parse_args()
    for name in options.models:
        entry = CATALOG.get(name) or Entry(name, "", (), "files", file=Path(name))
        with pinned(1):
            print(table(entry, options.batch, options.precision, options.top).text(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
