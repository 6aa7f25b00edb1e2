"""The bodies of the Open Inference Protocol (v2), with Triton's extension for binary tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastinfer._version import __version__
from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.layers import Port
from fastinfer.serve.dtypes import DTYPES
from fastinfer.serve.servable import Servable
from fastinfer.serve.tensors import checked_size, from_bytes, from_json, parse_object, strings, to_json

JSON_LENGTH_HEADER = "inference-header-content-length"
SERVER_METADATA = to_json({"name": "fastinfer", "version": __version__, "extensions": ["binary_tensor_data"]})

_OTHER_EXTENSIONS = ("classification", "shared_memory_region")  # they would change the meaning of a tensor


@dataclass(frozen=True)
class Request:
    arrays: list[Array]
    outputs: dict[str, bool]  # whether each is wanted as bytes
    identity: str | None = None


def read_request(body: bytes, json_length: str | None, servable: Servable) -> Request:
    signature, length = servable.signature, len(body)
    if json_length is not None:
        if not (
            json_length.isdecimal() and len(json_length) < 20 and (length := int(json_length)) <= len(body)
        ):
            raise InputError("Inference-Header-Content-Length must be a number of bytes within the body")
        if length == 0:
            return Request([_raw_input(body, servable)], dict.fromkeys(signature.outputs, True))
    request, binary = parse_object(body[:length]), memoryview(body)[length:]
    entries = _objects(request, "inputs")
    names = [_member(entry, "name", str) for entry in entries]
    signature.require_inputs(names)
    arrays = {}
    for name, entry in zip(names, entries, strict=True):
        size = _member(_parameters(entry), "binary_data_size", int, None)
        if size is not None and not 0 <= size <= len(binary):
            raise InputError(f"input {name!r}: its binary_data_size is beyond the end of the body")
        data, binary = (None, binary) if size is None else (binary[:size], binary[size:])
        arrays[name] = _read_input(entry, data, signature.inputs[name], servable.limits.held_bytes)
    if len(binary):
        raise InputError(f"the body has {len(binary)} more bytes than its inputs")

    all_binary = _member(_parameters(request), "binary_data_output", bool, False)
    outputs = dict.fromkeys(signature.outputs, all_binary)
    if request.get("outputs"):
        wanted = _objects(request, "outputs")
        signature.require_outputs([_member(entry, "name", str) for entry in wanted])
        outputs = {x["name"]: _member(_parameters(x), "binary_data", bool, all_binary) for x in wanted}
    identity = _member(request, "id", str, None)
    if identity is not None:
        identity = identity.encode(errors="replace").decode()
    return Request([arrays[name] for name in signature.inputs], outputs, identity)


def _read_input(entry: dict[str, Any], data: memoryview | None, port: Port, most_bytes: int) -> Array:
    datatype, shape = _member(entry, "datatype", str), _member(entry, "shape", list)
    if datatype != DTYPES[port.dtype].open_inference:
        raise InputError(f"input {port.name!r} must be {DTYPES[port.dtype].open_inference}, not {datatype}")
    size = checked_size(shape, port, most_bytes)
    if data is not None and port.dtype != "string":
        return from_bytes(data, port, shape)
    array = from_json(_member(entry, "data", list), port) if data is None else _read_strings(data, port)
    if array.shape not in ((size,), tuple(shape)):
        raise InputError(
            f"input {port.name!r}: its shape is {shape}, but that of its data {list(array.shape)}"
        )
    return array.reshape(shape)


def _read_strings(data: memoryview, port: Port) -> Array:
    """Each follows its length, in four bytes."""
    items, end = [], 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise InputError(f"input {port.name!r}: its last string is cut off")
        items.append(bytes(data[start:end]))
    return strings(items, [len(items)])


def _raw_input(body: bytes, servable: Servable) -> Array:
    """A body that is nothing but one row of the model's only input."""
    port, *others = servable.signature.inputs.values()
    if others or port.shape[1:].count(None) > 1:
        raise InputError("a body without JSON needs a model with one input, and at most one open size")
    if port.dtype == "string":
        return strings([body], [1] * len(port.shape))
    known = math.prod(filter(None, port.shape)) * np.dtype(port.dtype).itemsize
    return from_bytes(body, port, [1, *(size or len(body) // known for size in port.shape[1:])])


def _member(holder: dict[str, Any], key: str, kind: type, default: object = ...) -> Any:
    value = holder.get(key)
    if value is None and default is not ...:
        return default
    if type(value) is not kind:
        wanted = {str: "a string", int: "an integer", bool: "a boolean", list: "a list", dict: "an object"}
        raise InputError(f"{key!r} must be {wanted[kind]}")
    return value


def _objects(request: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = _member(request, key, list, [])
    if set(map(type, entries)) - {dict}:
        raise InputError(f"{key!r} must be a list of objects")
    return entries


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = _member(holder, "parameters", dict, {})
    for name in _OTHER_EXTENSIONS:
        if parameters.get(name):
            raise InputError(f"the parameter {name!r} belongs to an extension that this server lacks")
    return parameters


def write_reply(results: list[Array], request: Request, servable: Servable) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if tensors follow that."""
    ports = servable.signature.outputs
    by_name = dict(zip(ports, results, strict=True))
    entries, blobs = [], []
    for name, as_bytes in request.outputs.items():
        y = by_name[name]
        entry = {"name": name, "datatype": DTYPES[ports[name].dtype].open_inference, "shape": y.shape}
        entries.append(
            entry | ({"parameters": {"binary_data_size": y.nbytes}} if as_bytes else {"data": y.ravel()})
        )
        blobs += [y.tobytes()] if as_bytes else []
    reply = {"model_name": servable.name, "model_version": str(servable.version), "outputs": entries}
    text = to_json(reply if request.identity is None else {"id": request.identity, **reply})
    return b"".join([text, *blobs]), len(text) if blobs else None


def write_metadata(servable: Servable, versions: list[int]) -> bytes:
    def described(ports: dict[str, Port]) -> list[dict[str, object]]:
        return [
            {
                "name": name,
                "datatype": DTYPES[port.dtype].open_inference,
                "shape": [-1 if size is None else size for size in port.shape],
            }
            for name, port in ports.items()
        ]

    return to_json(
        {
            "name": servable.name,
            "versions": [str(version) for version in versions],
            "platform": "keras",
            "inputs": described(servable.signature.inputs),
            "outputs": described(servable.signature.outputs),
        }
    )
