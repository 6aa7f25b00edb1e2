"""A stand-in for NVIDIA's driver, under the real bindings. `driver.c` says what it checks.

It proves nothing about a real GPU, and least of all about the speed of kernels.
"""

import ctypes
import gc
import os
import subprocess
from importlib import metadata
from pathlib import Path

KINDS = ["context", "stream", "module", "graph", "executable", "event", "device memory", "host memory"]
_HOOK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint, ctypes.POINTER(ctypes.c_int64), ctypes.c_int
)


def build(folder):
    """Compiles the library, against the header in NVIDIA's package."""
    header = next(file.locate() for file in metadata.files("nvidia-cuda-runtime") if file.name == "cuda.h")
    library, source = Path(folder) / "libcuda.so.1", Path(__file__).with_name("driver.c")
    flags = ["-O1", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1", f"-I{header.parent}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    return library


class _Variable:
    def __init__(self, kind):
        self.kind = kind

    def __set_name__(self, owner, name):
        self.name = name

    def __get__(self, driver, owner):
        return self.kind.in_dll(driver.library, self.name).value

    def __set__(self, driver, value):
        self.kind.in_dll(driver.library, self.name).value = value


class StandIn:
    """Once it is loaded, the bindings find it in place of any real driver. It has two GPUs."""

    capability, multiprocessors = _Variable(ctypes.c_int), _Variable(ctypes.c_int)
    capacity, another_thread_captures = _Variable(ctypes.c_size_t), _Variable(ctypes.c_int)
    violation = _Variable(ctypes.c_char * 256)  # the first rule that a call has broken
    failing_call, failing_status = _Variable(ctypes.c_char * 64), _Variable(ctypes.c_int)
    failing_after, recorded_count = _Variable(ctypes.c_int), _Variable(ctypes.c_int)

    def __init__(self, library):
        self.library = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        self.library.room_at.argtypes, self.library.room_at.restype = [ctypes.c_void_p], ctypes.c_size_t
        self.kernel_errors = []

    def run_kernels_with(self, run):
        """`run(name, blocks, threads, arguments)` is called when a kernel's turn has come."""

        def hook(name, blocks, threads, arguments, count):
            gc.disable()  # a finalizer in another thread would wait for the driver, which waits for us
            try:
                run(name.decode(), blocks, threads, arguments[:count])
            except Exception as error:
                self.kernel_errors.append(error)
                return 1
            finally:
                gc.enable()
            return 0

        self._hook = _HOOK(hook)
        ctypes.c_void_p.in_dll(self.library, "run_kernel").value = ctypes.cast(
            self._hook, ctypes.c_void_p
        ).value

    def fail(self, call, status, after=0):
        """Makes one call fail. `call` has its version, as in "cuMemAlloc_v2"."""
        self.failing_call, self.failing_status, self.failing_after = call.encode(), status, after

    def calls(self):
        """The names of the calls since the last time."""
        names = (ctypes.c_char_p * self.recorded_count).in_dll(self.library, "recorded")
        self.recorded_count = 0
        return [name.decode() for name in names]

    def live(self):
        return {kind: self.library.live(number) for number, kind in enumerate(KINDS)}

    def contexts(self):
        """Whether each GPU has one."""
        return [count > 0 for count in (ctypes.c_int * 2).in_dll(self.library, "retained")]

    def is_idle(self):
        return not self.library.queued()
