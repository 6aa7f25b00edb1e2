"""The two ways in which the stand-in driver runs kernels."""

import sys
import threading
from functools import cache

import numpy as np

from fastinfer.cuda import tuning
from stand_in import ptx

# The simulator runs a Python thread for each of the GPU's.
SIMULATED = tuning.Tuning(
    threads=4, max_blocks=2, tile_depth=2, thread_tiles=(1, 2), long_row=8, on_chip_rows=3, on_chip_work=100
)


def simulator(driver, patch):
    from fastinfer.cuda.simulator import SimulatedKernel

    kernels = []

    @cache
    def image_of(source, capability):
        kernels.append(SimulatedKernel(source))
        name, parameters = str(len(kernels) - 1), ", ".join(f".param .u64 {x}" for x in source.parameters)
        return name, f".entry {name}({parameters})\0".encode()

    driver.multiprocessors = 4
    driver.run_kernels_with(lambda name, *launch: kernels[int(name)].run(*launch, driver.library.room_at))
    patch.setattr("fastinfer.cuda.driver.image_of", image_of)
    patch.setattr(tuning, "DEFAULT", SIMULATED)
    patch.setattr("numba.cuda.simulator.kernelapi.FakeCUDAShared.array", _shared_array)
    patch.setattr("numba.cuda.simulator.kernel.BlockManager.run", _run_block)


def _shared_array(memory, shape, dtype):
    """The simulator's own looks up and then allocates, so two threads can each get an array of their own."""
    caller = sys._getframe(1)
    return memory._allocations.setdefault((caller.f_code, caller.f_lineno), np.empty(shape, dtype))


def _run_block(block, position, *arguments):
    """The simulator's own spins while it waits for the threads, which takes most of its time."""
    from numba.cuda.simulator.kernel import BlockThread

    barrier = threading.Barrier(block._block_dim[0], timeout=60)

    def work():
        try:
            block._f(*arguments)
        except threading.BrokenBarrierError:
            if not any(x.exception for x in threads):
                raise
        except Exception as error:
            threading.current_thread().exception = error, None
            barrier.abort()

    threads = [BlockThread(work, block, position, index, False) for index in np.ndindex(*block._block_dim)]
    for thread in threads:
        thread.syncthreads = barrier.wait
        thread.start()
    for thread in threads:
        thread.join()
    for thread in threads:
        if thread.exception:
            raise thread.exception[0]


def compiled(driver, patch):
    """The driver gets real cubins. `driver.ptx` has the text of each kernel, by its source."""
    from fastinfer.cuda import codegen

    to_ptx, texts, native = codegen.to_ptx, {}, cache(ptx.native)

    def watched(source, capability):
        name, text = to_ptx(source, capability)
        # Not every compiler gives each kernel a name of its own.
        unique = f"{name}_{len(texts)}"
        texts[unique] = driver.ptx[source] = text = text.replace(name, unique)
        return unique, text

    driver.capability, driver.multiprocessors, driver.ptx = 75, 4, {}
    driver.run_kernels_with(lambda name, *launch: native(texts[name])(*launch))
    patch.setattr(codegen, "to_ptx", watched)
    patch.setattr("fastinfer.cuda.images.cached", lambda description, build: build())
