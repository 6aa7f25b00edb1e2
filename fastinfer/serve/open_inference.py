"""The bodies of the Open Inference Protocol (v2), with Triton's extension for binary tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastinfer import __version__
from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.serve.documents import LongList, parse_object
from fastinfer.serve.dtypes import DTYPES
from fastinfer.serve.servable import Servable
from fastinfer.serve.tensors import checked_size, from_bytes, from_json, strings, to_json

JSON_LENGTH_HEADER = "inference-header-content-length"
SERVER_METADATA = to_json({"name": "fastinfer", "version": __version__, "extensions": ["binary_tensor_data"]})

_OTHER_EXTENSIONS = ("classification", "shared_memory_region")  # they would change the meaning of a tensor
_KNOWN_FORMS, _FORM_BYTES = 256, 4096  # how many are kept for each version, and the longest


@dataclass(slots=True)
class Form:
    """What a request's JSON says. With binary tensors it repeats, and reading it is most of the work."""

    outputs: dict[str, bool]  # whether each is wanted as bytes
    identity: str | None = None
    body_bytes: int = 0
    places: list[tuple[tuple[int, ...], np.dtype[Any], slice]] = field(default_factory=list)  # of the inputs
    # If all outputs are bytes: the shapes of the last results, their JSON, and which of them follow it.
    reply: tuple[list[tuple[int, ...]], bytes, list[int]] | None = None


def read_request(body: bytes, json_length: str | None, servable: Servable) -> tuple[list[Array], Form]:
    length = len(body)
    if json_length is not None:
        if not (
            json_length.isdecimal() and len(json_length) < 20 and (length := int(json_length)) <= len(body)
        ):
            raise InputError("Inference-Header-Content-Length must be a number of bytes within the body")
        if length == 0:
            return [_raw_input(body, servable)], Form(dict.fromkeys(servable.signature.outputs, True))
    text = body[:length]
    form = servable.forms.get(text) if length <= _FORM_BYTES else None
    if form is not None and form.body_bytes == len(body):
        return [np.ndarray(shape, dtype, body[place]) for shape, dtype, place in form.places], form
    arrays, form = _read_anew(text, memoryview(body)[length:], servable)
    if len(form.places) == len(arrays) and form.identity is None and length <= _FORM_BYTES:
        if len(servable.forms) == _KNOWN_FORMS:
            servable.forms.clear()
        servable.forms[text] = form
    return arrays, form


def _read_anew(text: bytes, binary: memoryview, servable: Servable) -> tuple[list[Array], Form]:
    signature, request, body_bytes = servable.signature, parse_object(text), len(text) + len(binary)
    if "instances" in request and "inputs" not in request:
        raise InputError("'instances' belongs to /v1/models/NAME:predict. This route takes 'inputs'")
    entries = _objects(request, "inputs", len(signature.inputs))
    names = [_member(entry, "name", str) for entry in entries]
    signature.require_inputs(names)
    for entry in entries:
        match entry:
            case {"shape": [int(rows), *_]}:
                servable.require_rows(rows)
    arrays, places = {}, {}
    for name, entry in zip(names, entries, strict=True):
        size = _member(_parameters(entry), "binary_data_size", int, None)
        if size is not None and not 0 <= size <= len(binary):
            raise InputError(
                f"input {name!r}: its binary_data_size is {size}, but {len(binary)} bytes are left after "
                "the JSON, whose length the header Inference-Header-Content-Length must give"
            )
        start = body_bytes - len(binary)
        data, binary = (None, binary) if size is None else (binary[:size], binary[size:])
        x = arrays[name] = _read_input(entry, data, signature.inputs[name], servable.limits.held_bytes)
        if size is not None and x.dtype.kind in "fiu":  # strings and booleans are more than their bytes
            places[name] = x.shape, x.dtype, slice(start, start + size)
    if len(binary):
        raise InputError(f"the body has {len(binary)} more bytes than its inputs")

    all_binary = _member(_parameters(request), "binary_data_output", bool, False)
    outputs = dict.fromkeys(signature.outputs, all_binary)
    if request.get("outputs"):
        wanted = _objects(request, "outputs", len(signature.outputs))
        signature.require_outputs([_member(entry, "name", str) for entry in wanted])
        outputs = {x["name"]: _member(_parameters(x), "binary_data", bool, all_binary) for x in wanted}
    identity = _member(request, "id", str, None)
    if identity is not None:
        identity = identity.encode(errors="replace").decode()
    form = Form(outputs, identity, body_bytes, [places[name] for name in signature.inputs if name in places])
    return [arrays[name] for name in signature.inputs], form


def _read_input(entry: dict[str, Any], data: memoryview | None, port: Port, most_bytes: int) -> Array:
    for key in ("datatype", "shape") if data is not None else ("datatype", "shape", "data"):
        if key not in entry:
            raise InputError(f"input {port.name!r} has no {key!r}")
    datatype, shape = _member(entry, "datatype", str), _member(entry, "shape", list)
    if datatype != DTYPES[port.dtype].open_inference:
        raise InputError(f"input {port.name!r} must be {DTYPES[port.dtype].open_inference}, not {datatype}")
    size = checked_size(shape, port, most_bytes)
    if data is not None and port.dtype != "string":
        return from_bytes(data, port, shape)
    if data is not None:
        array = _read_strings(data, port, size)
    else:
        listed = entry["data"] if type(entry["data"]) is LongList else _member(entry, "data", list)
        if type(listed) is LongList and len(listed) not in (size, *shape[:1]):
            raise InputError(f"input {port.name!r}: its shape is {shape}, but it has {len(listed)} items")
        array = from_json(listed, port)
    if array.shape not in ((size,), tuple(shape)):
        raise InputError(
            f"input {port.name!r}: its shape is {shape}, but that of its data {list(array.shape)}"
        )
    return array.reshape(shape)


def _read_strings(data: memoryview, port: Port, most: int) -> Array:
    """Each follows its length, in four bytes."""
    items, end = list[bytes](), 0
    while end < len(data):
        if len(items) == most:
            raise InputError(f"input {port.name!r}: its data has more than the {most} strings of its shape")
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


def _objects(request: dict[str, Any], key: str, most: int) -> list[dict[str, Any]]:
    entries = [] if request.get(key) is None else request[key]
    if type(entries) is LongList:
        if len(entries) > most:
            raise InputError(f"the request has {len(entries)} {key}, and the model {most}")
        entries = list(entries)
    if type(entries) is not list or set(map(type, entries)) - {dict}:
        members = "'name', 'datatype', 'shape' and 'data'" if key == "inputs" else "'name'"
        raise InputError(f"{key!r} must be a list of objects, each with {members}")
    return entries


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = _member(holder, "parameters", dict, {})
    for name in _OTHER_EXTENSIONS:
        if parameters.get(name):
            raise InputError(f"the parameter {name!r} belongs to an extension that this server lacks")
    return parameters


def write_reply(results: list[Array], form: Form, servable: Servable) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if tensors follow that."""
    shapes = [y.shape for y in results]
    if form.reply is not None and form.reply[0] == shapes:
        _, text, chosen = form.reply
        return b"".join([text, *[results[i].tobytes() for i in chosen]]), len(text)
    ports = servable.signature.outputs
    by_name = dict(zip(ports, results, strict=True))
    entries, blobs = [], []
    for name, as_bytes in form.outputs.items():
        y = by_name[name]
        entry = {"name": name, "datatype": DTYPES[ports[name].dtype].open_inference, "shape": y.shape}
        entries.append(
            entry | ({"parameters": {"binary_data_size": y.nbytes}} if as_bytes else {"data": y.ravel()})
        )
        blobs += [y.tobytes()] if as_bytes else []
    reply = {"model_name": servable.name, "model_version": str(servable.version), "outputs": entries}
    text = to_json(reply if form.identity is None else {"id": form.identity, **reply})
    if len(blobs) == len(entries):
        form.reply = shapes, text, [*map(list(ports).index, form.outputs)]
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
