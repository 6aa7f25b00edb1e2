"""Run the GPU's tests, and then its benchmark:  python -m bench.gpu

It needs an NVIDIA GPU and pytest, and no Keras.
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np

from fastinfer import DeviceError
from fastinfer.compare import gpu
from fastinfer.compare.case import Case

_SMALL_BATCHES = (1, 64, 1000, 100_000)
NETWORKS = {  # the widths, the activation between them, and the batch sizes
    "tiny": ((24, 24, 10, 8), "relu", _SMALL_BATCHES),
    "policy": ((32, 64, 64, 8), "tanh", _SMALL_BATCHES),
    "dense-large": ((784, 1024, 1024, 10), "relu", (1, 1000, 20_000)),
    "matmul": ((4096, 4096), "linear", (4096,)),  # PyTorch's time without copies is that of cuBLAS
}


def write_network(path: Path, widths: tuple[int, ...], activation: str) -> Path:
    """As Keras 2 saves it, with random weights."""
    rng, first = np.random.default_rng(0), {"name": "x", "batch_input_shape": [None, widths[0]]}
    layers: list[Any] = [{"class_name": "InputLayer", "config": first}]
    with h5py.File(path, "w") as file:
        for number, (depth, units) in enumerate(itertools.pairwise(widths), 1):
            name, function = f"dense_{number}", "linear" if number == len(widths) - 1 else activation
            layers.append(
                {"class_name": "Dense", "config": {"name": name, "units": units, "activation": function}}
            )
            group = file.create_group(f"model_weights/{name}")
            group["kernel"] = rng.normal(0, depth**-0.5, (depth, units)).astype("float32")
            group["bias"] = rng.normal(0, 0.1, units).astype("float32")
            group.attrs["weight_names"] = ["kernel", "bias"]
        file["model_weights"].attrs["layer_names"] = [layer["config"]["name"] for layer in layers[1:]]
        config = {"class_name": "Sequential", "config": {"name": path.stem, "layers": layers}}
        file.attrs.update(model_config=json.dumps(config), keras_version="2.15.0", backend="tensorflow")
    return path


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="only the benchmark")
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    options = parser.parse_args()
    try:
        from fastinfer.cuda.driver import cuda, on_device

        with on_device(0):
            print(cuda.get_current_device(), flush=True)
    except DeviceError as error:  # the tests would all be skipped, which looks like success
        sys.exit(str(error))
    tests = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parents[1] / "tests" / "cuda")]
    if not options.no_tests and (status := subprocess.call(tests)):
        sys.exit(status)
    with TemporaryDirectory() as folder:
        for name in options.models:
            widths, activation, batches = NETWORKS[name]
            path = write_network(Path(folder) / f"{name}.h5", widths, activation)
            for batch in batches:
                print(
                    f"\n{name}, batch {batch}\n{gpu.table(gpu.compare(Case.of(path, batch), 0))}", flush=True
                )


if __name__ == "__main__":
    main()
