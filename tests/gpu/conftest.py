"""These tests run on a GPU, or under NUMBA_ENABLE_CUDASIM=1. They need no Keras."""

import os
import sys

import pytest

from fastinfer import DeviceError
from fastinfer.cuda import tuning

# The simulator runs a Python thread for each of the GPU's.
SIMULATED = tuning.Tuning(
    threads=4,
    most_blocks=2,
    tile_depth=2,
    thread_tiles=(1, 2, 4),
    long_row=8,
    on_chip_rows=3,
    on_chip_work=100,
)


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
    sys.setswitchinterval(1e-4)  # one of its threads spins while it waits for the others
    return 1
