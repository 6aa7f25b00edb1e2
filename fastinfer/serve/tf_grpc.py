"""TensorFlow Serving's gRPC services."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.serve.bodies import in_thread
from fastinfer.serve.documents import LARGE_BYTES
from fastinfer.serve.dtypes import DTYPES
from fastinfer.serve.messages import MESSAGES
from fastinfer.serve.metrics import Metrics
from fastinfer.serve.repository import Repository
from fastinfer.serve.servable import Servable
from fastinfer.serve.settings import Settings
from fastinfer.serve.signature import DEFAULT
from fastinfer.serve.status import Code, Refusal, as_refusal
from fastinfer.serve.tensors import checked_size, from_bytes, narrowed, strings

_MOST_CALLS = 1024  # at once
_UNKNOWN_ERROR = 2
_PIECE_VALUES = 1 << 16  # of a list, made into Python's objects at a time


def make_server(repository: Repository, metrics: Metrics, settings: Settings) -> Any:
    """Builds the gRPC server. Methods that are not listed here answer UNIMPLEMENTED."""
    services, own = Services(repository, metrics, settings), settings.grpc
    arguments = {
        "grpc.max_receive_message_length": min(settings.limits.body_bytes, 2**31 - 1),
        **own.arguments,
    }
    server = grpc.aio.server(options=list(arguments.items()), maximum_concurrent_rpcs=_MOST_CALLS)
    offered: dict[str, dict[str, Callable[[bytes], Awaitable[Any]]]] = {
        "PredictionService": {"Predict": services.predict, "GetModelMetadata": services.metadata},
        "ModelService": {"GetModelStatus": services.status},
    }
    for service, methods in offered.items():
        handlers = {
            name: _handler(method, settings.limits.request_seconds) for name, method in methods.items()
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(f"tensorflow.serving.{service}", handlers)]
        )
    for address in own.addresses:
        if own.tls is None:
            server.add_insecure_port(address)
        else:
            pair, authority = (own.tls.key, own.tls.certificate), own.tls.client_authority
            server.add_secure_port(address, grpc.ssl_server_credentials([pair], authority, bool(authority)))
    return server


def _handler(method: Callable[[bytes], Awaitable[Any]], seconds: float) -> Any:
    """Serves a unary method as a stream of one message: the same on the wire, but it allows a timeout."""

    async def handle(requests: AsyncIterator[bytes], context: Any) -> Any:
        try:
            async with asyncio.timeout(seconds):
                request = await anext(aiter(requests), b"")
            return (await method(request)).SerializeToString()
        except TimeoutError:
            refusal = Refusal(Code.TOO_SLOW, f"the request did not arrive within {seconds:g} s")
        except Exception as error:
            refusal = as_refusal(error)
        context.set_code(grpc.StatusCode[refusal.code.grpc])
        context.set_details(str(refusal))
        return b""

    return grpc.stream_unary_rpc_method_handler(handle)


class Services:
    def __init__(self, repository: Repository, metrics: Metrics, settings: Settings) -> None:
        self._repository, self._metrics, self._raw_replies = repository, metrics, settings.grpc.raw_replies

    async def predict(self, data: bytes) -> Any:
        start, is_large = time.perf_counter(), len(data) > LARGE_BYTES
        request = (
            await in_thread(_parsed, "PredictOutline", data) if is_large else _parsed("PredictRequest", data)
        )
        servable = self._repository.find(*_address(request.model_spec))
        signature = servable.signature
        try:
            signature.require_name(request.model_spec.signature_name)
            signature.require_inputs(request.inputs)
            for name in signature.inputs:
                if sizes := request.inputs[name].tensor_shape.dim:
                    servable.require_rows(sizes[0].size)
            if is_large:
                request = await in_thread(_parsed, "PredictRequest", data)
            arrays = await in_thread(_inputs, request, servable) if is_large else _inputs(request, servable)
            results = await servable.predict(arrays)
        except asyncio.CancelledError:  # the client has gone, or its deadline has passed
            self._metrics.record(servable.name, "GRPC", Code.CANCELLED.grpc, start)
            raise
        except Exception as error:
            refusal = as_refusal(error)
            self._metrics.record(servable.name, "GRPC", refusal.code.grpc, start)
            raise refusal from None
        reply = MESSAGES["PredictResponse"]()
        reply.model_spec.name, reply.model_spec.version.value = servable.name, servable.version
        reply.model_spec.signature_name = request.model_spec.signature_name or DEFAULT
        for (name, port), y in zip(signature.outputs.items(), results, strict=True):
            if not request.output_filter or name in request.output_filter:
                _write(y, port.dtype, reply.outputs[name], self._raw_replies)
        self._metrics.record(servable.name, "GRPC", "OK", start)
        return reply

    async def metadata(self, data: bytes) -> Any:
        request = _parsed("MetadataRequest", data)
        if set(request.metadata_field) != {"signature_def"}:
            raise InputError("metadata_field must be 'signature_def'")
        servable = self._repository.find(*_address(request.model_spec))
        definition = servable.signature.definition(_tensor_info)
        signatures = MESSAGES["SignatureDefMap"](
            signature_def=dict.fromkeys(servable.signature.names, definition)
        )
        packed = {
            "type_url": f"type.googleapis.com/{signatures.DESCRIPTOR.full_name}",
            "value": signatures.SerializeToString(),
        }
        spec = {"name": servable.name, "version": {"value": servable.version}}
        return MESSAGES["MetadataResponse"](model_spec=spec, metadata={"signature_def": packed})

    async def status(self, data: bytes) -> Any:
        statuses = self._repository.statuses(*_address(_parsed("StatusRequest", data).model_spec))
        reply = MESSAGES["StatusResponse"]()
        for version, status in statuses.items():
            outcome = {"error_code": _UNKNOWN_ERROR if status.error else 0, "error_message": status.error}
            reply.model_version_status.add(version=version, state=status.state, status=outcome)
        return reply


def _parsed(message: str, data: bytes) -> Any:
    try:
        return MESSAGES[message].FromString(data)
    except DecodeError:
        raise InputError("the request is not a protocol buffer of this method") from None


def _address(spec: Any) -> tuple[str, int | None, str | None]:
    if not spec.name:
        raise InputError("Missing ModelSpec")
    return spec.name, spec.version.value if spec.HasField("version") else None, spec.version_label or None


def _inputs(request: Any, servable: Servable) -> list[Array]:
    signature, most_bytes = servable.signature, servable.limits.body_bytes
    signature.require_outputs(request.output_filter)
    return [_read(request.inputs[name], port, most_bytes) for name, port in signature.inputs.items()]


def _read(tensor: Any, port: Port, most_bytes: int) -> Array:
    names = DTYPES[port.dtype]
    if tensor.dtype != names.number:
        given = next((x.tensorflow for x in DTYPES.values() if x.number == tensor.dtype), tensor.dtype)
        raise InputError(f"input {port.name!r} must be {names.tensorflow}, not {given}")
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    size = checked_size(shape, port, most_bytes)
    if len(shape) == len(port.shape) and any(
        b not in (None, a) for a, b in zip(shape, port.shape, strict=True)
    ):
        raise InputError(f"input {port.name!r}: expected shape {port.shape}, but got {tuple(shape)}")
    if tensor.tensor_content and port.dtype != "string":
        return from_bytes(tensor.tensor_content, port, shape)
    listed = getattr(tensor, names.field)
    if len(listed) > size or tensor.tensor_content:
        raise InputError(f"input {port.name!r}: its shape {shape} needs up to {size} values in {names.field}")
    # A short list stands for one that repeats its last value, and an empty one for zeros.
    if size and not listed:
        listed = [b""] if port.dtype == "string" else [0]
    if port.dtype == "string" and size and (size - len(listed)) * (len(listed[-1]) + 1) > most_bytes:
        raise Refusal(Code.TOO_LARGE, f"input {port.name!r} would exceed {most_bytes} bytes")
    values = _values(listed[:_PIECE_VALUES], port)
    if rest := range(_PIECE_VALUES, len(listed), _PIECE_VALUES):
        values = np.concatenate([values, *(_values(listed[i : i + _PIECE_VALUES], port) for i in rest)])
    if len(values) < size:
        values = np.concatenate([values, values[-1:].repeat(size - len(values))])
    return values.reshape(shape)


def _values(listed: list[Any], port: Port) -> Array:
    if port.dtype == "string":
        return strings(listed, [len(listed)])
    if port.dtype == "float16":
        return np.array(listed, "int32").astype("uint16").view("float16")
    if DTYPES[port.dtype].field == "int_val":
        return narrowed(np.array(listed, "int32"), port)
    return np.array(listed, port.dtype)


def _write(y: Array, dtype: str, tensor: Any, is_raw: bool) -> None:
    names = DTYPES[dtype]
    tensor.dtype = names.number
    tensor.tensor_shape.SetInParent()
    for size in y.shape:
        tensor.tensor_shape.dim.add(size=size)
    if is_raw or dtype in ("float32", "float64"):
        setattr(tensor, "tensor_content" if is_raw else names.field, y.tobytes())
    else:
        getattr(tensor, names.field).extend((y.view("uint16") if dtype == "float16" else y).ravel().tolist())


def _tensor_info(port: Port) -> dict[str, object]:
    shape = {"dim": [{"size": -1 if size is None else size} for size in port.shape]}
    return {"name": f"{port.name}:0", "dtype": DTYPES[port.dtype].number, "tensor_shape": shape}
