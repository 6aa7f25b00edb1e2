"""The gRPC service of the Open Inference Protocol."""

from __future__ import annotations

from typing import Any

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.serve import open_inference
from fastinfer.serve.dtypes import DTYPES
from fastinfer.serve.messages import MESSAGES, parsed
from fastinfer.serve.repository import Repository
from fastinfer.serve.servable import Servable
from fastinfer.serve.tensors import from_list
from fastinfer.serve.version import Version


class OpenInference:
    request, outline = "InferRequest", "InferOutline"

    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    # The steps of ModelInfer

    def address(self, request: Any) -> tuple[str, int | None, str | None]:
        return request.model_name, _number(request.model_version), None

    def admit(self, request: Any, version: Version) -> Servable:
        servable = version.choose("")
        for tensor in request.inputs:
            if tensor.shape:
                servable.require_rows(tensor.shape[0])
        return servable

    def read(self, request: Any, servable: Servable) -> list[Array]:
        signature, raw = servable.signature, request.raw_input_contents
        signature.require_outputs([wanted.name for wanted in request.outputs])
        for entry in (*request.inputs, *request.outputs):
            open_inference.refuse_extensions(entry.parameters)
        if raw and len(raw) != len(request.inputs):
            raise InputError("raw_input_contents must hold the values of all inputs, or of none")
        names, most_bytes = [tensor.name for tensor in request.inputs], servable.limits.held_bytes
        places = zip(map(names.index, signature.keys_in(names)), signature.inputs.values(), strict=True)
        return [_read(request.inputs[i], raw[i] if raw else None, port, most_bytes) for i, port in places]

    def write(self, request: Any, version: Version, servable: Servable, results: list[Array]) -> Any:
        """Always as raw bytes, which is all that Triton's client reads."""
        ports, number = servable.signature.outputs, str(version.number)
        reply = MESSAGES["InferResponse"](model_name=version.name, model_version=number, id=request.id)
        by_name = dict(zip(ports, results, strict=True))
        for name in [wanted.name for wanted in request.outputs] or ports:
            y = by_name[name]
            reply.outputs.add(name=name, datatype=DTYPES[ports[name].dtype].open_inference, shape=y.shape)
            reply.raw_output_contents.append(y.tobytes())
        return reply

    # The other methods

    def live(self, data: bytes) -> Any:
        return MESSAGES["Answer"](yes=True)

    def ready(self, data: bytes) -> Any:
        return MESSAGES["Answer"](yes=self._repository.is_ready)

    def model_ready(self, data: bytes) -> Any:
        request = parsed("ModelRequest", data)
        return MESSAGES["Answer"](yes=self._repository.has_ready(request.name, _number(request.version)))

    def server_metadata(self, data: bytes) -> Any:
        return MESSAGES["ServerMetadata"](**open_inference.SERVER_METADATA)

    def model_metadata(self, data: bytes) -> Any:
        request = parsed("ModelRequest", data)
        fields = open_inference.metadata(self._repository, request.name, _number(request.version))
        return MESSAGES["ModelMetadata"](**fields)


def _number(version: str) -> int | None:
    if version and not (version.isascii() and version.isdecimal() and len(version) < 20):
        raise InputError(f"a version is a number, not {version!r}")
    return int(version) if version else None


def _read(tensor: Any, raw: bytes | None, port: Port, most_bytes: int) -> Array:
    shape = list(tensor.shape)
    size = open_inference.checked_input(tensor.datatype, shape, port, most_bytes)
    if raw is not None:
        return open_inference.from_binary(memoryview(raw), port, shape, size)
    if not (field := DTYPES[port.dtype].contents):
        raise InputError(f"input {port.name!r} is {tensor.datatype}, which needs raw_input_contents")
    if len(listed := getattr(tensor.contents, field)) != size:
        raise InputError(f"input {port.name!r}: its shape is {shape}, but {field} has {len(listed)} values")
    return from_list(listed, port).reshape(shape)
