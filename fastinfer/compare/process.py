"""Starts, pauses and ends the processes in which engines run."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from typing import Any

from fastinfer.compare.case import Declined

_WORKER = "from fastinfer.compare import worker; worker.serve({descriptor})"
_PATIENCE = 20  # a worker that has not answered in this many times its CPU limit is taken to hang

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
_BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they would keep NumPy from its best kernels
_SETTINGS = {
    "KERAS_BACKEND": "tensorflow",
    "CUDA_VISIBLE_DEVICES": "-1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "ORT_DISABLE_TELEMETRY": "1",
}


def environment(threads: int) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _BLAS_OVERRIDES}
    inherited["PYTHONPATH"] = os.pathsep.join(sys.path)  # so that it finds this same fastinfer
    return inherited | dict.fromkeys(_THREAD_VARIABLES, str(threads)) | _SETTINGS


def usable_cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


@contextmanager
def pinned(threads: int) -> Iterator[None]:
    """Hold this thread, and for life any process that it starts meanwhile, to that many cores."""
    if sys.platform == "linux":
        cores = usable_cores()
        os.sched_setaffinity(0, cores[-threads:])  # the last ones: core 0 serves the most interrupts
        try:
            yield
        finally:
            os.sched_setaffinity(0, cores)
    else:
        yield


if sys.platform == "win32":

    def _start(arguments: list[str], descriptor: int, **options: Any) -> subprocess.Popen[bytes]:
        os.set_handle_inheritable(descriptor, True)
        inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [descriptor]})
        python = sys._base_executable  # type: ignore[attr-defined]  # a virtual environment's only starts it
        return subprocess.Popen([python, *arguments], startupinfo=inherited, **options)

    def _set_running(process: Any, is_running: bool) -> None:
        system = ctypes.WinDLL("ntdll")
        (system.NtResumeProcess if is_running else system.NtSuspendProcess)(ctypes.c_void_p(process._handle))

else:

    def _start(arguments: list[str], descriptor: int, **options: Any) -> subprocess.Popen[bytes]:
        # In a group of its own, since the system hangs up on a stopped group whose parent has died.
        return subprocess.Popen(
            [sys.executable, *arguments], pass_fds=[descriptor], process_group=0, **options
        )

    def _set_running(process: Any, is_running: bool) -> None:
        process.send_signal(signal.SIGCONT if is_running else signal.SIGSTOP)


class WorkerProcess:
    """An engine's process. It is stopped between requests, lest its idle threads spin in another's turn."""

    def __init__(self, threads: int) -> None:
        self._connection, theirs = Pipe()
        with pinned(threads), theirs:
            self._process = _start(
                ["-P", "-c", _WORKER.format(descriptor=theirs.fileno())],
                theirs.fileno(),
                env=environment(threads),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, method: str, *arguments: Any, cpu_seconds: float) -> Any:
        """Call a method of `Worker`. Raises `Declined` if that fails, crashes or exceeds the time."""
        _set_running(self._process, True)
        try:
            self._connection.send((method, arguments, cpu_seconds))
            if not self._connection.poll(max(cpu_seconds * _PATIENCE, 60)):
                self.close()
                raise Declined("its process stopped answering")
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            if sys.platform != "win32" and status == -signal.SIGPROF:
                raise Declined(f"skipped: it needs more than {cpu_seconds:g} s to get ready") from None
            raise Declined(f"its process ended with status {status}") from None
        _set_running(self._process, False)
        if isinstance(reply, Declined):
            raise reply
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
