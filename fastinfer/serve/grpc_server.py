"""The gRPC port: its methods, their time limit and their errors. Any other method answers UNIMPLEMENTED."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from time import perf_counter
from typing import Any

import grpc

from fastinfer.serve.grpc_inference import Inference
from fastinfer.serve.messages import MESSAGES, parsed
from fastinfer.serve.metrics import Metrics
from fastinfer.serve.open_inference_grpc import OpenInference
from fastinfer.serve.repository import Repository
from fastinfer.serve.settings import Settings, Tls
from fastinfer.serve.status import Code, Refusal, as_refusal
from fastinfer.serve.tf_grpc import TensorFlowServing

Method = Callable[[bytes], Awaitable[bytes]]

_MOST_CALLS = 1024  # at once
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_WATCH_SECONDS = 0.5


class GrpcServer:
    def __init__(self, repository: Repository, metrics: Metrics, settings: Settings) -> None:
        self._repository, self._settings = repository, settings
        self._arriving: dict[Any, float] = {}  # since when, by the task that waits for a message
        self._is_stopping = False
        self.new_tls: Tls | None = None  # for the connections from now on
        tf, v2 = TensorFlowServing(repository, settings.grpc.raw_replies), OpenInference(repository)
        predict, infer = self._inferences = [Inference(x, repository, metrics) for x in (tf, v2)]
        self.methods: dict[str, dict[str, Method]] = {
            "tensorflow.serving.PredictionService": {
                "Predict": predict.answer,
                "GetModelMetadata": _at_once(tf.metadata),
            },
            "tensorflow.serving.ModelService": {"GetModelStatus": _at_once(tf.status)},
            "inference.GRPCInferenceService": {
                "ModelInfer": infer.answer,
                "ServerLive": _at_once(v2.live),
                "ServerReady": _at_once(v2.ready),
                "ModelReady": _at_once(v2.model_ready),
                "ServerMetadata": _at_once(v2.server_metadata),
                "ModelMetadata": _at_once(v2.model_metadata),
            },
            "grpc.health.v1.Health": {"Check": _at_once(self._check_health)},
        }

    async def start(self) -> None:
        own, most_bytes = self._settings.grpc, min(self._settings.limits.body_bytes, 2**31 - 1)
        arguments = {"grpc.max_receive_message_length": most_bytes, **own.arguments}
        self._loop = asyncio.get_running_loop()  # to look it up costs a system call
        self._server = grpc.aio.server(options=list(arguments.items()), maximum_concurrent_rpcs=_MOST_CALLS)
        for service, methods in self.methods.items():
            handlers = {name: self._handler(method) for name, method in methods.items()}
            if "Check" in handlers:
                handlers["Watch"] = grpc.stream_stream_rpc_method_handler(self._watch_health)
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        for address in own.addresses:
            if own.tls is None:
                self._server.add_insecure_port(address)
            else:
                self._server.add_secure_port(address, self._credentials(own.tls))
        await self._server.start()

    async def stop(self) -> None:
        self._is_stopping = True
        await self._server.stop(self._settings.limits.request_seconds)

    def tick(self) -> None:
        """Enforces the time limit. A timer for each call would cost more than a small model."""
        for inference in self._inferences:
            inference.forget()
        seconds, now = self._settings.limits.request_seconds, perf_counter()
        for task in [task for task, since in self._arriving.items() if now - since > seconds]:
            task.cancel(Refusal(Code.TOO_SLOW, f"the request did not arrive within {seconds:g} s"))

    def _credentials(self, first: Tls) -> Any:
        def configuration(tls: Tls | None) -> Any:
            pairs = tls and [(tls.key, tls.certificate)]
            return tls and grpc.ssl_server_certificate_configuration(pairs, tls.client_authority)

        initial, verifies = configuration(first), bool(first.client_authority)
        return grpc.dynamic_ssl_server_credentials(initial, lambda: configuration(self.new_tls), verifies)

    def _handler(self, method: Method) -> Any:
        """Serves a unary method as a stream of one message: alike on the wire, and open to a time limit."""

        async def handle(requests: object, context: Any) -> bytes:
            try:
                return await method(await self._receive(context))
            except Exception as error:
                _set_status(context, error)
                return b""

        return grpc.stream_unary_rpc_method_handler(handle)

    async def _receive(self, context: Any) -> bytes:
        self._arriving[task := asyncio.current_task(self._loop)] = perf_counter()
        try:
            return await context.read() or b""
        except asyncio.CancelledError as error:
            raise error.args[0] if error.args else error from None
        finally:
            del self._arriving[task]

    # The standard health service

    def _health(self, data: bytes) -> int:
        """TensorFlow Serving answers for the services' names without their package."""
        service = parsed("HealthRequest", data).service
        if service and not any(service in (name, name.rpartition(".")[2]) for name in self.methods):
            return _SERVICE_UNKNOWN
        return _SERVING if self._repository.is_ready and not self._is_stopping else _NOT_SERVING

    def _check_health(self, data: bytes) -> Any:
        if (status := self._health(data)) == _SERVICE_UNKNOWN:
            raise Refusal(Code.NOT_FOUND, "this server has no such service")
        return MESSAGES["HealthResponse"](status=status)

    async def _watch_health(self, requests: object, context: Any) -> AsyncIterator[bytes]:
        try:
            data, told = await self._receive(context), None
            while True:
                if (status := self._health(data)) != told:
                    yield MESSAGES["HealthResponse"](status=(told := status)).SerializeToString()
                elif self._is_stopping:
                    return
                await asyncio.sleep(_WATCH_SECONDS)
        except Exception as error:
            _set_status(context, error)


def _at_once(answer: Callable[[bytes], Any]) -> Method:
    async def method(data: bytes) -> bytes:
        return bytes(answer(data).SerializeToString())

    return method


def _set_status(context: Any, error: Exception) -> None:
    refusal = as_refusal(error)
    context.set_code(grpc.StatusCode[refusal.code.grpc])
    context.set_details(str(refusal))
