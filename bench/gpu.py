"""Run the GPU's tests, and then its benchmark:  python -m bench.gpu

It needs an NVIDIA GPU and pytest, and no Keras. With --host-only, it needs a C compiler instead of either.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import gpu_host
from bench.gpu_models import write_network
from fastinfer import DeviceError
from fastinfer.compare import gpu
from fastinfer.compare.case import Case
from fastinfer.cuda.device import open_device

_SMALL_BATCHES = (1, 64, 1000, 100_000)
NETWORKS = {  # the widths, the activation between them, and the batch sizes
    "tiny": ((24, 24, 10, 8), "relu", _SMALL_BATCHES),
    "policy": ((32, 64, 64, 8), "tanh", _SMALL_BATCHES),
    "dense-large": ((784, 1024, 1024, 10), "relu", (1, 1000, 20_000)),
    "matmul": ((4096, 4096), "linear", (4096,)),  # PyTorch's time without copies is that of cuBLAS
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="only the benchmark")
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--host-only", action="store_true", help="time the host over a stand-in driver")
    options = parser.parse_args()
    if options.host_only:
        with TemporaryDirectory() as folder:
            gpu_host.report(Path(folder))
        return
    try:
        print(open_device(0).name, flush=True)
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
