"""Runs a server for the length of a `with` block."""

from __future__ import annotations

import atexit
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_START_SECONDS = 120


def free_port() -> int:
    """On Linux it stays bound, so the system gives it to no one else. A server can still listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = int(holder.getsockname()[1])
    if sys.platform == "linux":
        atexit.register(holder.close)
    else:
        holder.close()
    return port


@contextmanager
def running(
    arguments: list[str],
    port: int,
    log: IO[bytes] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Python with these arguments, once it listens on `port`."""
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=log, stderr=log, env=environment, process_group=0
    )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not listens(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start: {arguments}")
            time.sleep(0.05)
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def workers_of(server: subprocess.Popen[bytes]) -> list[int]:
    """Their process ids. Only on Linux."""
    children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    workers = []
    for pid in children:
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes():
                workers.append(int(pid))
    return workers


def processor_seconds(server: subprocess.Popen[bytes]) -> float:
    """What it and its workers have used so far. Only on Linux."""
    statuses = (Path(f"/proc/{pid}/stat").read_text() for pid in (server.pid, *workers_of(server)))
    ticks = sum(int(field) for status in statuses for field in status.rpartition(")")[2].split()[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")
