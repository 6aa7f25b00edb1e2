"""The HTTP application, in Granian's RSGI interface."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from time import perf_counter
from typing import Any

from granian.rsgi import ProtocolClosed  # type: ignore[attr-defined]

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.serve import open_inference, tf_rest
from fastinfer.serve.bodies import SMALL_BYTES, Receiver, in_thread
from fastinfer.serve.disconnects import while_connected
from fastinfer.serve.metrics import Metrics
from fastinfer.serve.open_inference import JSON_LENGTH_HEADER
from fastinfer.serve.repository import ModelVersions, Repository
from fastinfer.serve.routes import Route, route_of
from fastinfer.serve.servable import Servable
from fastinfer.serve.settings import Settings
from fastinfer.serve.status import Code, Refusal, as_refusal
from fastinfer.serve.tensors import to_json

Headers = list[tuple[str, str]]

_ANY_ORIGIN = [
    ("access-control-allow-origin", "*"),
    ("access-control-allow-methods", "GET, POST"),
    ("access-control-allow-headers", "Content-Type"),
]


def _queued(servable: Servable, arrays: list[Array], protocol: Any, task: Any) -> Awaitable[list[Array]]:
    return while_connected(protocol, servable.queue.submit(arrays), task)


class Application:
    def __init__(self, repository: Repository, metrics: Metrics, settings: Settings) -> None:
        self._repository, self._metrics, self._settings = repository, metrics, settings
        self._receiver, self._small_bytes = (
            Receiver(settings.limits),
            min(SMALL_BYTES, settings.limits.body_bytes),
        )
        self._common: Headers = _ANY_ORIGIN if settings.allows_any_origin else []
        self._json = [("content-type", "application/json"), *self._common]
        self.loop: asyncio.AbstractEventLoop | None = None  # looking it up would cost a system call
        self._started: dict[Any, float] = {}  # by task. A timer for each would cost more than a small model

    async def handle(self, scope: Any, protocol: Any) -> None:
        """Answers one request. The usual path is inline, since each further coroutine lowers the rate."""
        task, servable, body, status = asyncio.current_task(self.loop), None, None, "OK"
        self._started[task] = start = perf_counter()
        try:
            if scope.method != "POST":
                protocol.response_bytes(*self._describe(scope.method, scope.path))
                return
            route = route_of("POST", scope.path)
            header = scope.headers.get
            stated = int(header("content-length") or -1)  # Granian checks it, and drops it if chunks follow
            if 0 <= stated <= self._small_bytes:
                body = await protocol()
            else:
                body = await self._receiver.receive(protocol, stated, bool(header("trailer")))
            servable = self._repository.find(route.model, route.version, route.label)
            if (small := self._receiver.decoded_if_small(body, header("content-encoding"))) is None:
                protocol.response_bytes(200, *await self._large(body, header, route, servable, protocol))
            elif route.action == "infer":
                arrays, layout = open_inference.read_request(small, header(JSON_LENGTH_HEADER), servable)
                results = servable.try_inline(arrays) or await _queued(servable, arrays, protocol, task)
                answer, json_length = open_inference.write_reply(results, layout, servable)
                protocol.response_bytes(200, self._infer_headers(json_length), answer)
            elif servable.shortcut and (reply := servable.shortcut.answer(small)):
                protocol.response_bytes(200, self._json, reply)
            else:
                arrays, by_rows = tf_rest.read_request(small, servable)
                results = servable.try_inline(arrays) or await _queued(servable, arrays, protocol, task)
                protocol.response_bytes(
                    200, self._json, tf_rest.write_reply(results, servable.signature, by_rows)
                )
        except (Exception, asyncio.CancelledError) as error:
            refusal = self._refusal(error, has_body=body is not None)
            status = refusal.code.grpc
            protocol.response_bytes(refusal.code.http, self._json, to_json({"error": str(refusal)}))
        finally:
            self._started.pop(task, None)
        if servable is not None:
            self._metrics.record(servable.name, "REST", status, start)

    async def _large(
        self, body: bytes, header: Any, route: Route, servable: Servable, protocol: Any
    ) -> tuple[Headers, bytes]:
        """Answers a large request, which is parsed and serialised on a thread."""
        encoding, json_length = header("content-encoding"), header(JSON_LENGTH_HEADER)

        def read() -> tuple[list[Array], Any]:
            whole = self._receiver.decoded(body, encoding)
            if route.action == "infer":
                return open_inference.read_request(whole, json_length, servable)
            return tf_rest.read_request(whole, servable)

        with self._receiver.holding(body):
            arrays, layout = await in_thread(read)
        task = asyncio.current_task()
        results = servable.try_inline(arrays) or await _queued(servable, arrays, protocol, task)
        if route.action != "infer":
            return self._json, await in_thread(tf_rest.write_reply, results, servable.signature, layout)
        answer, length = await in_thread(open_inference.write_reply, results, layout, servable)
        return self._infer_headers(length), answer

    def end_overdue(self) -> None:
        oldest = perf_counter() - self._settings.limits.request_seconds
        for task in [task for task, start in self._started.items() if start < oldest]:
            del self._started[task]
            task.cancel()

    def _refusal(self, error: BaseException, has_body: bool) -> Refusal:
        limit = f"{self._settings.limits.request_seconds:g} s"
        if not isinstance(error, Exception):
            if has_body:
                return Refusal(Code.TIMED_OUT, f"the request was not answered within {limit}")
            return Refusal(Code.TOO_SLOW, f"the body did not arrive within {limit}")
        return as_refusal(InputError("the body is cut off") if isinstance(error, ProtocolClosed) else error)

    def _infer_headers(self, json_length: int | None) -> Headers:
        if json_length is None:
            return self._json
        return [
            ("content-type", "application/octet-stream"),
            (JSON_LENGTH_HEADER, str(json_length)),
            *self._common,
        ]

    def _describe(self, method: str, path: str) -> tuple[int, Headers, bytes]:
        method = "GET" if method == "HEAD" else method  # Granian leaves the body out
        if method == "OPTIONS" and self._common:
            return 200, self._common, b""
        if (method, path) == ("GET", self._settings.metrics_path):
            return 200, [("content-type", "text/plain; version=0.0.4; charset=utf-8")], self._metrics.page()
        route = route_of(method, path)
        if route.action not in ("live", "ready", "model_ready"):
            return 200, self._json, self._description(route)
        if route.action == "model_ready":
            model = self._repository.models.get(route.model)
            if model is None:
                raise Refusal(Code.NOT_FOUND, f"Could not find any versions of model {route.model}")
            is_ready = bool(model.versions) and route.version in (None, *model.versions)
            return 200 if is_ready else 503, self._json, to_json({"name": route.model, "ready": is_ready})
        is_ready = self._repository.is_ready
        status = 200 if is_ready or route.action == "live" else 503
        return status, self._json, to_json({"live": True, "ready": is_ready})

    def _description(self, route: Route) -> bytes:
        if route.action == "server_metadata":
            return open_inference.SERVER_METADATA
        if route.action == "status":
            return tf_rest.write_status(self._repository.statuses(route.model, route.version, route.label))
        versions = sorted(self._repository.models.get(route.model, ModelVersions()).versions)
        servable = self._repository.find(route.model, route.version, route.label)
        if route.action == "metadata":
            return tf_rest.write_metadata(servable)
        return open_inference.write_metadata(servable, versions)
