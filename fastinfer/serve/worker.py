"""One server process: its models, and the HTTP and gRPC front ends that share its event loop."""

from __future__ import annotations

import asyncio
import gc
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastinfer.serve.http import Application
from fastinfer.serve.metrics import Metrics
from fastinfer.serve.repository import Repository
from fastinfer.serve.settings import Settings
from fastinfer.serve.status import start_logging
from fastinfer.serve.tracer import Tracer

_CHORE_SECONDS = 0.5
_YOUNG_OBJECTS = 10_000
_SWITCH_SECONDS = 0.0005  # how long a thread that loads a version may keep a request waiting for the GIL


def tune_interpreter() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    # The lists of one JSON image would set off collections, and a full one takes tens of milliseconds.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


class Worker:
    """The application that Granian calls in each process. It loads the models before any port opens."""

    def __init__(self, settings: Settings, shared_folder: Path) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # until Granian sets its own, nothing is in flight
        tune_interpreter()
        start_logging()
        self._settings, self._parent = settings, os.getppid()
        self._repository, self._metrics = Repository(settings, Tracer(shared_folder)), Metrics(shared_folder)
        self._repository.refresh()
        self._application = Application(self._repository, self._metrics, settings)
        self.__rsgi__ = self._application.handle
        self._grpc: Any = None

    def __rsgi_init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._application.loop = loop
        if self._settings.grpc.addresses:
            loop.run_until_complete(self._start_grpc())
        threading.Thread(target=self._repository.watch, name="versions", daemon=True).start()
        self._housekeeping = loop.create_task(self._run_housekeeping())

    def __rsgi_del__(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._grpc is not None:
            loop.run_until_complete(self._grpc.stop(self._settings.limits.request_seconds))
        self._housekeeping.cancel()

    async def _start_grpc(self) -> None:
        from fastinfer.serve.tf_grpc import make_server  # slow to import, and not needed with --port=0

        self._grpc = make_server(self._repository, self._metrics, self._settings)
        await self._grpc.start()

    async def _run_housekeeping(self) -> None:
        while True:
            await asyncio.sleep(_CHORE_SECONDS)
            self._application.end_overdue()
            with suppress(OSError):
                self._metrics.share()
            if os.getppid() != self._parent:  # it was killed, and no one else would end this process
                self._parent = os.getppid()
                signal.raise_signal(signal.SIGTERM)
