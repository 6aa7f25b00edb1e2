"""Arrays as other libraries hold them on a GPU. Their data is still on its way when they are handed over."""

import numpy as np
from cuda.bindings import driver as cu

from fastinfer.cuda import dlpack


class _Foreign:
    def __init__(self, device, x, on_side_stream=False):
        """The view `x` keeps its layout. Its whole base is copied."""
        self.device, self._base = device, x if x.base is None else x.base
        self.shape = x.shape
        with device.current():
            self.memory = device.allocate(self._base.nbytes)
            flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream = int(cu.cuStreamCreate(flags)[1]) if on_side_stream else dlpack.LEGACY_STREAM
            cu.cuMemcpyAsync(self.memory.address, self._base.ctypes.data, self._base.nbytes, self.stream)
        address = self.memory.address + x.ctypes.data - self._base.ctypes.data
        self.interface = x.__array_interface__ | {"data": (address, False)}


class ByInterface(_Foreign):
    """As of Numba and CuPy."""

    @property
    def __cuda_array_interface__(self):
        return self.interface | {"stream": self.stream}


class ByDlpack(_Foreign):
    """As of PyTorch and JAX."""

    def __dlpack_device__(self):
        return dlpack.CUDA, self.device.number

    def __dlpack__(self, stream=None):
        assert stream == dlpack.LEGACY_STREAM
        if stream != self.stream:
            cu.cuStreamSynchronize(self.stream)
        return dlpack.capsule_for(self, self.interface, self.device.number, None)


def read_later(device, address, like, stream):
    """Queues a read of the GPU's memory, and gives a function that waits for it."""
    target = np.empty_like(like)
    with device.current():
        cu.cuMemcpyAsync(target.ctypes.data, address, target.nbytes, stream)

    def wait():
        with device.current():
            cu.cuStreamSynchronize(stream)
        return target

    return wait
