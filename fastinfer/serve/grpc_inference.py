"""The steps that Predict and ModelInfer share."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from fastinfer.graph.oracle import Array
from fastinfer.serve import templates
from fastinfer.serve.bodies import in_thread
from fastinfer.serve.documents import LARGE_BYTES
from fastinfer.serve.messages import parsed
from fastinfer.serve.metrics import Metrics
from fastinfer.serve.open_inference_grpc import OpenInference
from fastinfer.serve.repository import Repository
from fastinfer.serve.servable import Servable
from fastinfer.serve.status import Code, as_refusal
from fastinfer.serve.templates import Template
from fastinfer.serve.tf_grpc import TensorFlowServing
from fastinfer.serve.version import Version

_MOST_LESSONS = 16  # between two calls of `forget`, so that requests which never repeat lose little
_TEMPLATE_BYTES = 16 << 10


class _Known(NamedTuple):
    """A kind of request that has been answered before."""

    request: Template
    reply: Template
    address: tuple[str, int | None, str | None]
    version: Version
    servable: Servable
    write: Callable[[list[Array]], bytes]  # for results that do not fit `reply`


class Inference:
    def __init__(self, protocol: TensorFlowServing | OpenInference, repository: Repository, metrics: Metrics):
        self._protocol, self._repository, self._metrics = protocol, repository, metrics
        self.forget()

    def forget(self) -> None:
        """Call it often: a template keeps its version in memory."""
        self._known: dict[int, list[_Known]] = {}  # by the request's length
        self._lessons = 0

    async def answer(self, data: bytes) -> bytes:
        """A large request is read on a thread, and its shapes are checked before its values are parsed."""
        start, status, protocol = perf_counter(), Code.CANCELLED.grpc, self._protocol
        for known in self._known.get(len(data), ()):
            if (arrays := known.request.read(data)) and self._repository.find(
                *known.address
            ) is known.version:
                version = known.version
                break
        else:
            arrays, is_large = None, len(data) > LARGE_BYTES
            request = (
                await in_thread(parsed, protocol.outline, data)
                if is_large
                else parsed(protocol.request, data)
            )
            version = self._repository.find(*protocol.address(request))
        try:
            if arrays:
                results = known.servable.try_inline(arrays) or await known.servable.submit(arrays)
                reply = known.reply.write(results) or known.write(results)
            else:
                reply = await self._answer_anew(data, request, version)
            status = "OK"
            return reply
        except Exception as error:
            refusal = as_refusal(error)
            status = refusal.code.grpc
            raise refusal from None
        finally:
            self._metrics.record(version.name, "GRPC", status, start)

    async def _answer_anew(self, data: bytes, request: Any, version: Version) -> bytes:
        protocol = self._protocol
        servable = protocol.admit(request, version)

        def read(message: bytes) -> list[Array]:
            return protocol.read(parsed(protocol.request, message), servable)

        def write(results: list[Array]) -> bytes:
            return bytes(protocol.write(request, version, servable, results).SerializeToString())

        if len(data) > LARGE_BYTES:
            request = await in_thread(parsed, protocol.request, data)
            return write(await servable.predict(await in_thread(protocol.read, request, servable)))
        arrays = protocol.read(request, servable)
        reply = write(results := await servable.predict(arrays))
        if (
            self._lessons < _MOST_LESSONS
            and sum(x.nbytes for x in (*arrays, *results)) + len(data) <= _TEMPLATE_BYTES
        ):
            self._lessons += 1
            if (given := templates.of_request(data, arrays, read)) and (
                got := templates.of_reply(results, write)
            ):
                known = _Known(given, got, protocol.address(request), version, servable, write)
                self._known.setdefault(len(data), []).append(known)
        return reply
