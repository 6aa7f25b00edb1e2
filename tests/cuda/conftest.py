"""These tests run on a GPU. Only one of them needs Keras.

Without a GPU, the real host code calls a stand-in driver. Under NUMBA_ENABLE_CUDASIM=1, its kernels run in
Numba's simulator. Under FASTINFER_TEST_GPU=ptx, they are compiled and their PTX runs on the CPU.
FASTINFER_TEST_GPU=mlir does the same with numba-cuda-mlir as the compiler.
"""

import gc
import os
import sys
from dataclasses import replace
from functools import cache

import pytest
import stand_in
from stand_in import backends

from fastinfer import DeviceError
from fastinfer.cuda import loaded, tuning
from fastinfer.cuda.device import is_simulated


@pytest.fixture(scope="session")
def simulation(tmp_path_factory):
    backend = backends.simulator if is_simulated() else backends.compiled
    if not is_simulated() and os.environ.get("FASTINFER_TEST_GPU") not in ("ptx", "mlir"):
        yield None
        return
    if os.environ.get("FASTINFER_TEST_GPU") == "mlir":
        sys.modules["numba_cuda"] = None
    driver = stand_in.StandIn(stand_in.build(tmp_path_factory.mktemp("driver")))
    from fastinfer.cuda.driver import Gpu

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loaded, "open_device", opened := cache(Gpu))
        patch.setattr("fastinfer.cuda.device.open_device", opened)
        backend(driver, patch)
        yield driver


@pytest.fixture(autouse=True)
def device(simulation):
    try:
        device = loaded.open_device(0)
    except DeviceError as error:
        pytest.skip(str(error))
    yield device
    if simulation:
        broken, simulation.violation = simulation.violation, b""
        errors, simulation.kernel_errors = simulation.kernel_errors, []
        for error in errors:
            raise error
        assert not broken and simulation.is_idle()


@pytest.fixture
def driver(simulation):
    """The stand-in, for tests that look at its calls or make them fail."""
    if not simulation:
        pytest.skip("it needs the stand-in driver")
    gc.collect()
    capacity = simulation.capacity
    yield simulation
    simulation.capacity, simulation.another_thread_captures, simulation.failing_status = capacity, False, 0


@pytest.fixture
def scale():
    """How much larger than the simulator's a size has to be, to cross the edges of tiles."""
    return 1 if is_simulated() else 17


@pytest.fixture
def tune(monkeypatch):
    return lambda **changes: monkeypatch.setattr(tuning, "DEFAULT", replace(tuning.DEFAULT, **changes))
