"""HTTP/1.1 on the event loop. llhttp parses, and a quick request is answered within the call that reads it.

A framework would hand each request to a task or to another thread, which costs more than all the rest.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Coroutine
from email.utils import formatdate
from functools import cache
from http import HTTPStatus
from time import monotonic
from typing import Any, Protocol, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from fastinfer.serve.settings import Limits
from fastinfer.serve.status import Code, Refusal

Headers = dict[bytes, bytes]  # by their names in lower case
Reply = tuple[int, bytes, bytes]  # the status, whole lines of headers, and the body
Pending = Coroutine[Any, Any, Reply]  # if it is cancelled, the error's argument is a `Refusal`
_Request = tuple[bytes, bytes, Headers, bytes]  # the method, the target, the headers and the body

_HEADER_BYTES = 64 << 10
_SMALL_BYTES = 64 << 10  # a body of up to this size is admitted however many large ones there are
_MOST_CONNECTIONS = 4096
_LAST_CALL_SECONDS = 1  # for which a stopping server waits for one more request on a connection
_CLOSE, _KEEP_ALIVE = b"connection: close\r\n", b"connection: keep-alive\r\n"


class Answers(Protocol):
    def answer(self, method: bytes, target: bytes, headers: Headers, body: bytes) -> Reply | Pending: ...
    def refuse(self, refusal: Refusal) -> Reply: ...


class HttpServer:
    def __init__(self, application: Answers, limits: Limits) -> None:
        self.application, self.limits = application, limits
        self.connections: set[Connection] = set()
        self.held_bytes = 0  # of the bodies that are arriving or being answered
        self.is_stopping = False
        self._listener: asyncio.Server | None = None
        self.tick()

    async def listen(self, bound: socket.socket, tls: ssl.SSLContext | None) -> None:
        """Accepts on `bound`. Another call changes the certificates, and no connection is lost."""
        earlier, seconds = self._listener, self.limits.request_seconds if tls else None
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(self), sock=bound.dup(), backlog=1024, ssl=tls, ssl_handshake_timeout=seconds
        )
        if earlier:
            earlier.close()

    def tick(self) -> None:
        """Enforces the time limits. A timer for each request would cost more than a small model."""
        self.date, now = f"date: {formatdate(usegmt=True)}\r\n".encode(), monotonic()
        for connection in list(self.connections):
            connection.check_time(now)

    async def stop(self) -> None:
        """Returns once the requests in flight are answered."""
        self.is_stopping = True
        if self._listener:
            self._listener.close()
        while self.connections:
            self.tick()
            await asyncio.sleep(0.05)


class Connection(asyncio.Protocol):
    def __init__(self, server: HttpServer) -> None:
        self._server, self._parser = server, HttpRequestParser(self)
        self._since = monotonic()  # of the present wait: for headers, for a body, or for the answer
        self._target, self._headers, self._chunks = b"", Headers(), list[bytes]()
        self._head: Headers | None = None  # once the headers are complete. Trailers never join them
        self._head_bytes = self._body_bytes = self._unparsed_bytes = self._held_bytes = self._unsent_bytes = 0
        self._waiting: deque[tuple[_Request, bytes] | Refusal] = deque()  # sent ahead of an answer
        self._task: asyncio.Task[Reply] | None = None
        self._is_blocked = self._is_ending = self._has_had_turn = False

    # From the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)
        if len(self._server.connections) > _MOST_CONNECTIONS:
            self._fail(Refusal(Code.OVERLOADED, "the server has too many connections: try again later"))

    def data_received(self, data: bytes) -> None:
        if self._is_ending:
            return
        self._unparsed_bytes += len(data)
        self._has_had_turn = False
        while data:
            try:
                self._parser.feed_data(data)
                break
            except HttpParserUpgrade as upgrade:
                data = self._without_upgrade(data[upgrade.args[0] :])
            except HttpParserError as error:
                self._fail(Refusal(Code.INVALID, f"the request is not valid HTTP: {error}"))
                break
        if self._unparsed_bytes > _HEADER_BYTES:  # the parser would keep an endless line
            self._refuse_headers()
        if self._waiting:
            self._answer_waiting()

    def eof_received(self) -> None:
        if self._head is not None:
            self._fail(Refusal(Code.INVALID, "the body is cut off"))

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._is_ending = True
        self._waiting.clear()
        self._release(self._held_bytes)
        self._cancel(Refusal(Code.CANCELLED, "the client has gone"))
        del self._parser  # which refers back to this

    def pause_writing(self) -> None:
        self._is_blocked = True

    def resume_writing(self) -> None:
        self._is_blocked = False
        self._answer_waiting()

    # From the parser

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value
        self._head_bytes += len(name) + len(value)

    def on_headers_complete(self) -> None:
        head = self._head = self._headers
        self._headers, self._unparsed_bytes = {}, 0
        if self._task is None:
            self._since = monotonic()
        if self._head_bytes + len(self._target) > _HEADER_BYTES:
            self._refuse_headers()
        elif int(head.get(b"content-length", b"").lstrip(b"0") or 0) > self._server.limits.body_bytes:
            self._refuse_body()
        elif head.get(b"expect", b"").lower() == b"100-continue" and not (self._task or self._is_ending):
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        if self._is_ending:
            return
        server, size = self._server, len(chunk)
        self._chunks.append(chunk)
        self._unparsed_bytes = 0
        self._body_bytes += size
        self._held_bytes += size
        server.held_bytes += size
        if self._body_bytes > server.limits.body_bytes:
            self._refuse_body()
        elif self._body_bytes > _SMALL_BYTES and server.held_bytes > server.limits.held_bytes:
            self._fail(Refusal(Code.OVERLOADED, "too many large requests are under way: try again later"))

    def on_message_complete(self) -> None:
        parser, head = self._parser, self._head
        if self._is_ending or head is None or parser.should_upgrade():
            return
        request = parser.get_method(), self._target, head, b"".join(self._chunks)
        ending = (_KEEP_ALIVE if b"connection" in head else b"") if parser.should_keep_alive() else _CLOSE
        self._forget_request()
        self._is_ending = ending is _CLOSE
        if self._task or self._is_blocked or self._waiting or self._has_had_turn:
            self._waiting.append((request, ending))
            self._transport.pause_reading()
        else:
            self._answer(request, ending)

    def _forget_request(self) -> None:
        self._target, self._head, self._headers, self._chunks = b"", None, {}, []
        self._head_bytes = self._body_bytes = self._unparsed_bytes = 0

    def _without_upgrade(self, rest: bytes) -> bytes:
        """Java's client offers HTTP/2 by default. The parser then skips the body, so it reads all again."""
        head = self._head or {}
        if self._is_ending or head.pop(b"upgrade", None) is None:
            self._fail(Refusal(Code.INVALID, "this server is no proxy"))
            return b""
        head.pop(b"expect", None)
        lines = [
            b"%b %b HTTP/1.1" % (self._parser.get_method(), self._target),
            *map(b": ".join, head.items()),
        ]
        self._forget_request()
        self._parser = HttpRequestParser(self)
        return b"\r\n".join([*lines, b"", rest])

    # Answering

    def _answer(self, request: _Request, ending: bytes) -> None:
        reply, self._has_had_turn = self._server.application.answer(*request), True
        if isinstance(reply, tuple):
            self._send(reply, request, ending)
            return

        def finish(task: asyncio.Task[Reply]) -> None:
            self._task = None
            if self in self._server.connections and not task.cancelled():
                self._send(task.result(), request, ending)
                self._answer_waiting()

        self._task = asyncio.create_task(reply)
        self._task.add_done_callback(finish)

    def _answer_waiting(self) -> None:
        """Answers one, and lets other connections have their turn before the next."""
        if self._waiting and not (self._task or self._is_blocked):
            asyncio.get_running_loop().call_soon(self._answer_waiting)
            if isinstance(first := self._waiting.popleft(), Refusal):
                self._send_last(first)
            else:
                self._answer(*first)
        if not (self._waiting or self._transport.is_closing()):
            self._transport.resume_reading()

    def _send(self, reply: Reply, request: _Request, ending: bytes) -> None:
        self._release(len(request[3]))
        if self._server.is_stopping and not self._waiting:
            ending, self._is_ending = _CLOSE, True
        self._write(reply, ending, has_body=request[0] != b"HEAD")
        if ending is _CLOSE:
            self._transport.close()

    def _write(self, reply: Reply, ending: bytes, has_body: bool = True) -> None:
        status, headers, body = reply
        parts = _status_line(status), self._server.date, headers, ending, len(body), body * has_body
        if not self._transport.is_closing():
            self._transport.write(b"%b%b%b%bcontent-length: %d\r\n\r\n%b" % parts)
        self._since = monotonic()

    def _release(self, count: int) -> None:
        self._held_bytes -= count
        self._server.held_bytes -= count

    # Refusing

    def check_time(self, now: float) -> None:
        seconds = self._server.limits.request_seconds
        is_idle = not (self._task or self._waiting or self._target or self._transport.get_write_buffer_size())
        if now - self._since < (_LAST_CALL_SECONDS if is_idle and self._server.is_stopping else seconds):
            return
        self._since, unsent = now, self._transport.get_write_buffer_size()
        if self._task:
            self._cancel(Refusal(Code.TIMED_OUT, f"the request was not answered within {seconds:g} s"))
        elif unsent and unsent != self._unsent_bytes:  # the client may still be reading
            self._unsent_bytes = unsent
        elif self._target and not (unsent or self._is_ending):
            self._fail(Refusal(Code.TOO_SLOW, f"the request did not arrive within {seconds:g} s"))
        else:
            self._transport.abort()

    def _cancel(self, refusal: Refusal) -> None:
        if self._task:  # after its first step, so that it sees the reason
            self._task.get_loop().call_soon(self._task.cancel, refusal)

    def _refuse_headers(self) -> None:
        self._fail(Refusal(Code.LONG_HEADERS, f"the headers have more than {_HEADER_BYTES} bytes"))

    def _refuse_body(self) -> None:
        self._fail(Refusal(Code.TOO_LARGE, f"the body has more than {self._server.limits.body_bytes} bytes"))

    def _fail(self, refusal: Refusal) -> None:
        """Refuses the request that is arriving, in its turn, and reads no other."""
        if not self._is_ending:
            self._release(self._body_bytes)
            self._forget_request()
            self._is_ending = True
            self._waiting.append(refusal)
            self._answer_waiting()

    def _send_last(self, refusal: Refusal) -> None:
        """Leaves it to the client to close. With bytes unread, closing here would destroy the reply."""
        self._write(self._server.application.refuse(refusal), _CLOSE)
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()


@cache
def _status_line(status: int) -> bytes:
    phrase = "Client Closed Request" if status == Code.CANCELLED.http else HTTPStatus(status).phrase
    return f"HTTP/1.1 {status} {phrase}\r\n".encode()
