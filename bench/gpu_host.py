"""The host's share of the GPU path, over the stand-in driver of the tests. No kernel runs.

Each load is timed in a process of its own, from `import fastinfer` to the first result.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
_CALLS = 1000


def _stand_in() -> Any:
    sys.path.insert(0, str(ROOT / "tests" / "cuda"))
    return import_module("stand_in")


def report(folder: Path) -> None:
    from bench.gpu_models import write_network, write_resnet50, write_table_model
    from fastinfer.compare.text import columns

    library = _stand_in().build(folder)
    models: dict[str, Callable[[Path], Path]] = {
        "ResNet50": write_resnet50,
        "50 columns": partial(write_table_model, columns=50),
        "200 columns": partial(write_table_model, columns=200),
        "50 layers of 256": partial(write_network, widths=(256,) * 51, activation="relu"),
        "tiny": partial(write_network, widths=(24, 24, 10, 8), activation="relu"),
    }
    rows = [["model", "launches", "load, empty cache, s", "full cache, s", "call, µs", "on GPU arrays, µs"]]
    for number, (name, write) in enumerate(models.items()):
        command = [sys.executable, "-m", __name__, str(library), str(write(folder / f"{number}.h5"))]
        settings = {"FASTINFER_CACHE_DIR": str(folder / f"cache{number}"), "NUMBA_ENABLE_CUDASIM": "0"}
        cold, warm = (
            json.loads(subprocess.check_output(command, env=os.environ | settings, cwd=ROOT))
            for _ in range(2)
        )
        loads = (f"{x['load']:.1f} ({x['CPU']:.1f})" for x in (cold, warm))
        calls = (f"{warm[x]:.1f}" for x in ("call", "call on the GPU"))
        rows.append([name, str(warm["launches"]), *loads, *calls])
    print("The host's time for one row, over a stand-in driver. A real driver and GPU add their own.")
    print("A load's seconds on the CPU are in brackets.\n")
    print(columns(rows, "<>>>>>"))
    print(f"\nThe tiny model's call, in µs:\n{warm['call']:.1f}")


def _microseconds(call: Any) -> float:
    """The median of single calls, which other processes disturb less than they do a mean."""
    times = []
    for _ in range(_CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def _measure(library: str, path: str) -> dict[str, float]:
    driver, start, cpu_start = _stand_in().StandIn(library), time.perf_counter(), time.process_time()
    import numpy as np

    import fastinfer

    model = fastinfer.load(path, device="cuda")
    inputs = [np.ones([size or 1 for size in port.shape], port.dtype) for port in model.inputs]
    model.predict(inputs)
    figures = {"load": time.perf_counter() - start, "CPU": time.process_time() - cpu_start}
    figures["launches"] = driver.calls().count("cuLaunchKernel")

    from fastinfer.cuda.arrays import uploaded
    from fastinfer.cuda.device import open_device

    there: list[Any] = [uploaded(open_device(0), x) for x in inputs]
    for name, arrays in [("call", inputs), ("call on the GPU", there)]:
        figures[name] = _microseconds(partial(model.predict, arrays if len(arrays) > 1 else arrays[0]))
    assert not driver.violation, driver.violation
    return figures


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
