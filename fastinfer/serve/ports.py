"""Checks the addresses and the certificates that the server listens with."""

from __future__ import annotations

import socket
import ssl

from fastinfer.errors import InputError
from fastinfer.serve.settings import Http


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


def tls_context(http: Http) -> ssl.SSLContext | None:
    if http.certificate is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(http.certificate, http.key, password="")
        if http.client_authority:
            context.load_verify_locations(http.client_authority)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise InputError(f"the TLS files must be PEM, with a key that has no password: {error}") from None
    return context
