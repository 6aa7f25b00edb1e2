"""One server process: its models, and the HTTP and gRPC ports that share its event loop."""

from __future__ import annotations

import asyncio
import gc
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from fastinfer.errors import FastInferError
from fastinfer.serve.connection import HttpServer
from fastinfer.serve.http import Application
from fastinfer.serve.metrics import Metrics
from fastinfer.serve.ports import tls_context
from fastinfer.serve.repository import Repository
from fastinfer.serve.settings import Settings
from fastinfer.serve.status import log, start_logging
from fastinfer.serve.tracer import Tracer

if TYPE_CHECKING:
    from fastinfer.serve.grpc_server import GrpcServer

_CHORE_SECONDS = 0.5
_YOUNG_OBJECTS = 10_000
_SWITCH_SECONDS = 0.0005  # how long a thread that loads a version may keep a request waiting for the GIL


def work(shared_folder: Path, settings: Settings, supervisor: Connection) -> None:
    """Loads the models, and only then opens the ports. `supervisor` brings new settings on SIGHUP."""
    for number in (signal.SIGINT, signal.SIGHUP):  # a terminal sends them to all, and the supervisor acts
        signal.signal(number, signal.SIG_IGN)
    start_logging()
    sys.setswitchinterval(_SWITCH_SECONDS)
    # The lists of one JSON image would set off collections, and a full one takes tens of milliseconds.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    uvloop.run(_Worker(shared_folder, settings, supervisor).run())


class _Worker:
    def __init__(self, shared_folder: Path, settings: Settings, supervisor: Connection) -> None:
        self._settings, self._supervisor = settings, supervisor
        self._repository, self._metrics = Repository(settings, Tracer(shared_folder)), Metrics(shared_folder)
        self._repository.start()
        self._http = HttpServer(Application(self._repository, self._metrics, settings), settings.limits)
        self._bound: socket.socket | None = None
        self._grpc: GrpcServer | None = None

    async def run(self) -> None:
        """Serves until SIGTERM, and then finishes the requests in flight."""
        must_stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, must_stop.set)
        await self._open_ports()
        threading.Thread(target=self._repository.watch, name="versions", daemon=True).start()
        chores = asyncio.create_task(self._do_chores(must_stop))
        await must_stop.wait()
        if self._bound:
            self._bound.close()
        await asyncio.gather(self._http.stop(), *([self._grpc.stop()] if self._grpc else []))
        chores.cancel()

    async def _open_ports(self) -> None:
        if self._settings.grpc.addresses:
            from fastinfer.serve.grpc_server import GrpcServer  # slow to import, and not needed with --port=0

            self._grpc = GrpcServer(self._repository, self._metrics, self._settings)
            await self._grpc.start()
        if (http := self._settings.http).port:
            family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
            self._bound = socket.create_server(
                (http.host, http.port), family=family, reuse_port=True, dualstack_ipv6=http.host == "::"
            )
            await self._http.listen(self._bound, tls_context(http))

    async def _do_chores(self, must_stop: asyncio.Event) -> None:
        while True:
            await asyncio.sleep(_CHORE_SECONDS)
            self._http.tick()
            if self._grpc:
                self._grpc.tick()
            with suppress(OSError):
                self._metrics.share()
            try:
                while not must_stop.is_set() and self._supervisor.poll():
                    await self._reload(self._supervisor.recv())
            except (EOFError, OSError):  # it was killed, and no one else would end this process
                must_stop.set()

    async def _reload(self, settings: Settings) -> None:
        """Takes the models and the certificates. Every port and connection stays open."""
        self._repository.reload(settings.models)
        if self._grpc:
            self._grpc.new_tls = settings.grpc.tls
        try:
            if self._bound and (tls := tls_context(settings.http)):
                await self._http.listen(self._bound, tls)
        except (FastInferError, OSError) as error:
            log.error("The REST port keeps its certificate: %s", error)
