"""Checks what can be checked before any worker runs, and starts the HTTP server."""

from __future__ import annotations

import multiprocessing
import socket
import ssl
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from granian.constants import HTTPModes, Interfaces, SSLProtocols
from granian.http import HTTP1Settings
from granian.log import LogLevels

from fastinfer.errors import InputError
from fastinfer.loading.user_modules import require_present
from fastinfer.serve.folders import is_one_model, stamp_of
from fastinfer.serve.loader import load_version
from fastinfer.serve.settings import Settings
from fastinfer.serve.supervisor import Supervisor
from fastinfer.serve.tracer import Tracer
from fastinfer.serve.worker import Worker

_HEADER_BYTES = 64 << 10
_CONNECTIONS = 4096  # of each worker. More wait in the system's queue


@dataclass(frozen=True)
class Http:
    host: str  # an address, not a name
    port: int  # 0 for none
    certificate: Path | None = None
    key: Path | None = None
    client_authority: Path | None = None


def serve(settings: Settings, http: Http, workers: int) -> None:
    """Runs the server until SIGTERM or Ctrl-C, and then finishes the requests in flight."""
    if http.certificate:
        _check_certificate(http)
    for name in (name for source in settings.models for name in source.loading.custom_objects):
        require_present(name)
    multiprocessing.set_start_method("spawn", force=True)  # neither gRPC nor CUDA survives a fork
    with TemporaryDirectory(prefix="fastinfer-") as folder:
        for source in settings.models:  # a folder may yet get a good version, but a bad file is just an error
            if is_one_model(source.path):
                stamp = stamp_of(source.path, source.loading.weights)
                load_version(source, 1, source.path, stamp, settings, Tracer(Path(folder)))
        server = http_server(http, workers, settings.limits.request_seconds, Path(folder))
        server.serve(target_loader=partial(Worker, settings, Path(folder)), wrap_loader=False)


def http_server(http: Http, workers: int, request_seconds: float, folder: Path) -> Any:
    return Supervisor(
        "fastinfer",
        address=http.host,
        port=http.port,
        uds=None if http.port else folder / "unused",  # Granian still looks after the workers
        interface=Interfaces.RSGI,
        workers=workers,
        http=HTTPModes.http1,
        websockets=False,
        backpressure=_CONNECTIONS,
        http1_settings=HTTP1Settings(round(request_seconds * 1000), max_buffer_size=_HEADER_BYTES),
        log_level=LogLevels.warning,
        ssl_cert=http.certificate,
        ssl_key=http.key,
        ssl_protocol_min=SSLProtocols.tls12,
        ssl_ca=http.client_authority,
        ssl_client_verify=http.client_authority is not None,
        workers_kill_timeout=round(2 * request_seconds) + 1,  # HTTP drains first, and then gRPC
    )


def resolve(host: str) -> str:
    try:
        return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except (socket.gaierror, UnicodeError) as error:
        raise InputError(f"--host {host}: {error}") from None


def require_free(host: str, port: int) -> None:
    """Refuses a port in use. Workers share their ports, so binding alone would not notice another server."""
    try:
        # It does not listen, or a client that waits for the port would take the server to be up.
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        raise InputError(f"cannot listen on port {port} of {host}: {error.strerror}") from None


def _check_certificate(http: Http) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(str(http.certificate), http.key, password="")
        if http.client_authority:
            context.load_verify_locations(http.client_authority)
    except ssl.SSLError as error:
        raise InputError(f"the TLS files must be PEM, with a key that has no password: {error}") from None
