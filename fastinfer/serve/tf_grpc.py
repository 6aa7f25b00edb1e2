"""TensorFlow Serving's gRPC services."""

from __future__ import annotations

from typing import Any

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.serve import tf_tensors
from fastinfer.serve.messages import MESSAGES, parsed
from fastinfer.serve.repository import Repository
from fastinfer.serve.servable import Servable
from fastinfer.serve.status import Code
from fastinfer.serve.version import Version

_UNKNOWN_ERROR = 2


class TensorFlowServing:
    request, outline = "PredictRequest", "PredictOutline"

    def __init__(self, repository: Repository, raw_replies: bool) -> None:
        self._repository, self._raw_replies = repository, raw_replies

    # The steps of Predict

    def address(self, request: Any) -> tuple[str, int | None, str | None]:
        if not (spec := request.model_spec).name:
            raise InputError("Missing ModelSpec")
        return spec.name, spec.version.value if spec.HasField("version") else None, spec.version_label or None

    def admit(self, request: Any, version: Version) -> Servable:
        servable = version.choose(request.model_spec.signature_name, Code.PRECONDITION)
        for tensor in request.inputs.values():
            if sizes := tensor.tensor_shape.dim:
                servable.require_rows(sizes[0].size)
        return servable

    def read(self, request: Any, servable: Servable) -> list[Array]:
        servable.signature.require_outputs(request.output_filter)
        return tf_tensors.read_inputs(request, servable.signature, servable.limits.body_bytes)

    def write(self, request: Any, version: Version, servable: Servable, results: list[Array]) -> Any:
        reply, wanted = MESSAGES["PredictResponse"](), request.output_filter
        reply.model_spec.name, reply.model_spec.version.value = version.name, version.number
        reply.model_spec.signature_name = request.model_spec.signature_name or version.default
        for (name, port), y in zip(servable.signature.outputs.items(), results, strict=True):
            if not wanted or name in wanted:
                tf_tensors.write(y, port.dtype, reply.outputs[name], self._raw_replies)
        return reply

    # The other methods

    def metadata(self, data: bytes) -> Any:
        request = parsed("MetadataRequest", data)
        if set(request.metadata_field) != {"signature_def"}:
            raise InputError("metadata_field must be 'signature_def'")
        version = self._repository.find(*self.address(request))
        packed = {
            "type_url": f"type.googleapis.com/{version.definitions.DESCRIPTOR.full_name}",
            "value": version.definitions.SerializeToString(),
        }
        spec = {"name": version.name, "version": {"value": version.number}}
        return MESSAGES["MetadataResponse"](model_spec=spec, metadata={"signature_def": packed})

    def status(self, data: bytes) -> Any:
        statuses = self._repository.statuses(*self.address(parsed("StatusRequest", data)))
        reply = MESSAGES["StatusResponse"]()
        for version, status in statuses.items():
            outcome = {"error_code": _UNKNOWN_ERROR if status.error else 0, "error_message": status.error}
            reply.model_version_status.add(version=version, state=status.state, status=outcome)
        return reply
