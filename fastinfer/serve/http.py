"""Answers the requests of the REST port."""

from __future__ import annotations

import asyncio
from time import perf_counter
from typing import Any

from fastinfer.graph.oracle import Array
from fastinfer.serve import bodies, open_inference, tf_rest
from fastinfer.serve.connection import Headers, Pending, Reply
from fastinfer.serve.metrics import Metrics
from fastinfer.serve.repository import Repository
from fastinfer.serve.routes import Route, route_of
from fastinfer.serve.servable import Servable
from fastinfer.serve.settings import Settings
from fastinfer.serve.status import Refusal, as_refusal
from fastinfer.serve.tensors import to_json
from fastinfer.serve.version import Version

_Parsed = tuple[Servable, list[Array], Any]  # with what the protocol needs to know for its reply

_JSON_LENGTH = b"inference-header-content-length"
_ANY_ORIGIN = (
    b"access-control-allow-origin: *\r\n"
    b"access-control-allow-methods: GET, POST\r\n"
    b"access-control-allow-headers: Content-Type\r\n"
)


class Application:
    def __init__(self, repository: Repository, metrics: Metrics, settings: Settings) -> None:
        self._repository, self._metrics, self._settings = repository, metrics, settings
        self._common = _ANY_ORIGIN if settings.allows_any_origin else b""
        self._json = b"content-type: application/json\r\n" + self._common

    def answer(self, method: bytes, target: bytes, headers: Headers, body: bytes) -> Reply | Pending:
        """The reply, if it takes no time. Otherwise a coroutine that gives it."""
        start, version, status = perf_counter(), None, "OK"
        try:
            if method != b"POST":
                return self._describe(b"GET" if method == b"HEAD" else method, target)
            route = route_of(method, target)
            version = self._repository.find(route.model, route.version, route.label)
            small = bodies.decoded_if_small(body, headers.get(b"content-encoding"), version.limits)
            if small is None:
                return self._later(route, version, headers, body, start)
            if route.action == "predict" and version.shortcut and (text := version.shortcut.answer(small)):
                reply = 200, self._json, text
            else:
                servable, arrays, _ = parsed = _read(route, version, headers, small)
                if (results := servable.try_inline(arrays)) is None:
                    return self._later(route, version, headers, parsed, start)
                reply = self._write(route, parsed, results)
        except Exception as error:
            refusal = as_refusal(error)
            reply, status = self.refuse(refusal), refusal.code.grpc
        if version is not None:
            self._metrics.record(version.name, "REST", status, start)
        return reply

    def refuse(self, refusal: Refusal) -> Reply:
        return refusal.code.http, self._json, to_json({"error": str(refusal)})

    async def _later(
        self, route: Route, version: Version, headers: Headers, request: bytes | _Parsed, start: float
    ) -> Reply:
        """Answers a request that waits for the model, or a large one, which a thread reads and writes."""

        def read(body: bytes) -> _Parsed:
            whole = bodies.decoded(body, headers.get(b"content-encoding"), version.limits)
            return _read(route, version, headers, whole)

        status = "OK"
        try:
            if isinstance(request, bytes):
                servable, arrays, _ = parsed = await bodies.in_thread(read, request)
                reply = await bodies.in_thread(self._write, route, parsed, await servable.predict(arrays))
            else:
                reply = self._write(route, request, await request[0].submit(request[1]))
        except (Exception, asyncio.CancelledError) as error:
            if not (isinstance(error, Exception) or error.args):  # the worker is ending
                raise
            refusal = as_refusal(error if isinstance(error, Exception) else error.args[0])
            reply, status = self.refuse(refusal), refusal.code.grpc
        self._metrics.record(version.name, "REST", status, start)
        return reply

    def _write(self, route: Route, parsed: _Parsed, results: list[Array]) -> Reply:
        servable, _, layout = parsed
        if route.action == "predict":
            return 200, self._json, tf_rest.write_reply(results, servable.signature, layout)
        body, json_length = open_inference.write_reply(results, layout, servable)
        if json_length is None:
            return 200, self._json, body
        headers = b"content-type: application/octet-stream\r\n%b: %d\r\n" % (_JSON_LENGTH, json_length)
        return 200, headers + self._common, body

    def _describe(self, method: bytes, target: bytes) -> Reply:
        if method == b"OPTIONS" and self._common:
            return 200, self._common, b""
        if (method, target.partition(b"?")[0].decode("latin-1")) == (b"GET", self._settings.metrics_path):
            return 200, b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n", self._metrics.page()
        route, repository = route_of(method, target), self._repository
        if route.action == "model_ready":
            is_ready = repository.has_ready(route.model, route.version)
            return 200 if is_ready else 503, self._json, to_json({"name": route.model, "ready": is_ready})
        status = 503 if route.action == "ready" and not repository.is_ready else 200
        return status, self._json, to_json(self._description(route))

    def _description(self, route: Route) -> object:
        repository, address = self._repository, (route.model, route.version, route.label)
        match route.action:
            case "alive":
                return {"status": "alive"}
            case "live" | "ready":
                return {"live": True, "ready": repository.is_ready}
            case "models":
                return {"models": list(repository.models)}
            case "server_metadata":
                return open_inference.SERVER_METADATA
            case "metadata":
                return tf_rest.metadata(repository.find(*address))
            case "model_metadata":
                return open_inference.metadata(repository, route.model, route.version)
        status = tf_rest.status(repository.statuses(*address))
        if route.version is None and route.label is None:  # KServe asks the same route for these
            status |= {"name": route.model, "ready": repository.has_ready(route.model, None)}
        return status


def _read(route: Route, version: Version, headers: Headers, body: bytes) -> _Parsed:
    if route.action == "predict":
        return tf_rest.read_request(body, version)
    servable = version.choose("")
    return servable, *open_inference.read_request(body, headers.get(_JSON_LENGTH), servable)
