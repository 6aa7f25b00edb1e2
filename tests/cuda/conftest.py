"""These tests run on a GPU, or under NUMBA_ENABLE_CUDASIM=1. Only one of them needs Keras."""

import os
import sys

import numpy as np
import pytest

from fastinfer import DeviceError
from fastinfer.cuda import tuning

# The simulator runs a Python thread for each of the GPU's.
SIMULATED = tuning.Tuning(
    threads=4,
    max_blocks=2,
    tile_depth=2,
    thread_tiles=(1, 2, 4),
    long_row=8,
    on_chip_rows=3,
    on_chip_work=100,
)


def shared_array(memory, shape, dtype):
    """The simulator's own looks up and then allocates, so two threads can each get an array of their own."""
    caller = sys._getframe(1)
    return memory._allocations.setdefault((caller.f_code, caller.f_lineno), np.empty(shape, dtype))


@pytest.fixture(autouse=True)
def scale(monkeypatch):
    """How much larger than the simulator's a size has to be, to cross the edges of tiles."""
    try:
        from fastinfer.cuda import driver

        with driver.on_device(0):
            pass
    except DeviceError as error:
        pytest.skip(str(error))
    if os.environ.get("NUMBA_ENABLE_CUDASIM") != "1":
        return 17
    monkeypatch.setattr(tuning, "DEFAULT", SIMULATED)
    monkeypatch.setattr("numba.cuda.simulator.kernelapi.FakeCUDAShared.array", shared_array)
    sys.setswitchinterval(1e-4)  # one of its threads spins while it waits for the others
    return 1
