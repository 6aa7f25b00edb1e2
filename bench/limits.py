"""What it costs to refuse a file that is past a limit, and how the time to load grows below the limits."""

import io
import json
import os
import subprocess
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np

from bench.tables import Table

_PROBE = """
import sys, time
import fastinfer
start, outcome = time.process_time(), "loads"
try:
    fastinfer.load(sys.argv[1])
except fastinfer.ModelFileError as error:
    outcome = str(error).rpartition("limits.")[2].rstrip(".")
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(outcome, time.process_time() - start, int(peak) / 1000)
"""


def layer(class_name: str, **config: Any) -> dict[str, Any]:
    return {"class_name": class_name, "config": config}


def chain(
    layers: list[dict[str, Any]], shape: tuple[int, ...] = (8,), arrays: Any = (), **storage: Any
) -> bytes:
    """A .keras file. `arrays` has the shapes of the weights of each Dense layer, the large ones unwritten."""
    named = [x | {"config": x["config"] | {"name": f"layer{i}"}} for i, x in enumerate(layers)]
    config = layer("Sequential", layers=[layer("InputLayer", batch_shape=[None, *shape]), *named])
    with h5py.File(weights := io.BytesIO(), "w") as file:
        for i, shapes in enumerate(arrays):
            for number, each in enumerate(shapes):
                name = f"layers/dense{f'_{i}' * bool(i)}/vars/{number}"
                file.create_dataset(
                    name, each, "f", np.full(each, 0.1) if max(each) < 100 else None, **storage
                )
    with zipfile.ZipFile(whole := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("metadata.json", '{"keras_version": "3.16.0"}')
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("model.weights.h5", weights.getvalue())
    return whole.getvalue()


def dense_chain(count: int) -> bytes:
    return chain([layer("Dense", units=8, activation="tanh")] * count, arrays=[[(8, 8), (8,)]] * count)


def _nested(depth: int) -> dict[str, Any]:
    return layer("Sequential", layers=[_nested(depth - 1)]) if depth else layer("ReLU")


def _dense(width: int, **storage: Any) -> bytes:
    return chain([layer("Dense", units=width)], (width,), [[(width, width), (width,)]], **storage)


PAST_A_LIMIT: dict[str, Callable[[], bytes]] = {
    "MAX_TEXT_BYTES": lambda: chain([layer("ReLU", note=" " * (65 << 20))]),
    "MAX_NESTING": lambda: chain([_nested(33)]),
    "MAX_NODES": lambda: chain([layer("ReLU")] * 100_001),
    "MAX_INFLATED_BYTES": lambda: _dense(30_000, compression="gzip"),
    "MAX_WEIGHT_BYTES": lambda: _dense(100_000, compression="gzip"),
    "MAX_ACTIVATION_BYTES": lambda: chain([layer("UpSampling2D", size=[100_000] * 2)], (8, 8, 8)),
    "MAX_TABLE_ELEMENTS": lambda: chain(
        [layer("LocallyConnected1D", filters=1, kernel_size=10_000)], (20_000, 1)
    ),
    "MAX_OPERATIONS": lambda: chain([layer("Activation", activation="mish")] * 10_000),
    "MAX_KERNELS": lambda: chain([layer("ZeroPadding1D", padding=1)] * 3000, (8, 8)),
}


def main() -> None:
    files = PAST_A_LIMIT | {f"{n:,} Dense layers": partial(dense_chain, n) for n in (100, 1000)}
    lines = []
    with TemporaryDirectory() as folder:
        for name, make in files.items():
            (path := Path(folder) / "model.keras").write_bytes(make())
            environment = os.environ | {"FASTINFER_CACHE_DIR": ""}
            answer = subprocess.check_output([sys.executable, "-c", _PROBE, path], env=environment, text=True)
            outcome, seconds, megabytes = answer.rsplit(maxsplit=2)
            lines.append(
                [
                    name,
                    "refused" if outcome == name else outcome,
                    f"{float(seconds):.2f}",
                    f"{float(megabytes):.0f}",
                ]
            )
    print(Table(["File", "Outcome", "Seconds", "Peak MB"], "<<>>", lines).markdown())


if __name__ == "__main__":
    main()
