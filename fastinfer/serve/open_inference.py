"""The bodies of the Open Inference Protocol (v2), with Triton's extension for binary tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastinfer import __version__
from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.serve.documents import LongList, parse_object
from fastinfer.serve.dtypes import DTYPES
from fastinfer.serve.repository import Repository
from fastinfer.serve.servable import Servable
from fastinfer.serve.tensors import checked_size, from_bytes, from_json, strings, to_json

SERVER_METADATA = {"name": "fastinfer", "version": __version__, "extensions": ["binary_tensor_data"]}

_OTHER_EXTENSIONS = ("classification", "shared_memory_region")  # they would change the meaning of a tensor
_CACHED_LAYOUTS, _LAYOUT_BYTES = 256, 4096  # how many are kept for each version, and the longest


@dataclass(slots=True)
class Layout:
    """The parsed JSON of a request. It is cached: with binary tensors it repeats, and is most of the work."""

    outputs: dict[str, bool]  # whether each is wanted as bytes
    id_text: str | None = None
    body_bytes: int = 0
    spans: list[tuple[tuple[int, ...], np.dtype[Any], slice]] = field(default_factory=list)  # of the inputs
    # If all outputs are bytes: the shapes of the last results, their JSON, and which of them follow it.
    reply: tuple[list[tuple[int, ...]], bytes, list[int]] | None = None


def read_request(body: bytes, json_length: bytes | None, servable: Servable) -> tuple[list[Array], Layout]:
    length = len(body)
    if json_length is not None:
        if not (
            json_length.isdigit() and len(json_length) < 20 and (length := int(json_length)) <= len(body)
        ):
            raise InputError("Inference-Header-Content-Length must be a number of bytes within the body")
        if length == 0:
            return [_raw_input(body, servable)], Layout(dict.fromkeys(servable.signature.outputs, True))
    text = body[:length]
    layout = servable.layouts.get(text) if length <= _LAYOUT_BYTES else None
    if layout is not None and layout.body_bytes == len(body):
        return [np.ndarray(shape, dtype, body[span]) for shape, dtype, span in layout.spans], layout
    arrays, layout = _parse_request(text, memoryview(body)[length:], servable)
    if len(layout.spans) == len(arrays) and layout.id_text is None and length <= _LAYOUT_BYTES:
        if len(servable.layouts) == _CACHED_LAYOUTS:
            servable.layouts.clear()
        servable.layouts[text] = layout
    return arrays, layout


def _parse_request(text: bytes, binary: memoryview, servable: Servable) -> tuple[list[Array], Layout]:
    signature, request, body_bytes = servable.signature, parse_object(text), len(text) + len(binary)
    if "instances" in request and "inputs" not in request:
        raise InputError("'instances' belongs to /v1/models/NAME:predict. This route takes 'inputs'")
    entries = _objects(request, "inputs", len(signature.inputs))
    names = [_member(entry, "name", str) for entry in entries]
    ports = dict(zip(signature.keys_in(names), signature.inputs.values(), strict=True))
    for entry in entries:
        match entry:
            case {"shape": [int(rows), *_]}:
                servable.require_rows(rows)
    arrays, spans = {}, {}
    for name, entry in zip(names, entries, strict=True):
        size = _member(_parameters(entry), "binary_data_size", int, None)
        if size is not None and not 0 <= size <= len(binary):
            raise InputError(
                f"input {name!r}: its binary_data_size is {size}, but {len(binary)} bytes are left after "
                "the JSON, whose length the header Inference-Header-Content-Length must give"
            )
        start = body_bytes - len(binary)
        data, binary = (None, binary) if size is None else (binary[:size], binary[size:])
        x = arrays[name] = _read_input(entry, data, ports[name], servable.limits.held_bytes)
        if size is not None and x.dtype.kind in "fiu":  # strings and booleans are more than their bytes
            spans[name] = x.shape, x.dtype, slice(start, start + size)
    if len(binary):
        raise InputError(f"the body has {len(binary)} more bytes than its inputs")

    all_binary = _member(_parameters(request), "binary_data_output", bool, False)
    outputs = dict.fromkeys(signature.outputs, all_binary)
    if request.get("outputs"):
        wanted = _objects(request, "outputs", len(signature.outputs))
        signature.require_outputs([_member(entry, "name", str) for entry in wanted])
        outputs = {x["name"]: _member(_parameters(x), "binary_data", bool, all_binary) for x in wanted}
    id_text = _member(request, "id", str, None)
    if id_text is not None:
        id_text = id_text.encode(errors="replace").decode()
    layout = Layout(outputs, id_text, body_bytes, [spans[name] for name in ports if name in spans])
    return [arrays[name] for name in ports], layout


def _read_input(entry: dict[str, Any], data: memoryview | None, port: Port, most_bytes: int) -> Array:
    for key in ("datatype", "shape") if data is not None else ("datatype", "shape", "data"):
        if key not in entry:
            raise InputError(f"input {port.name!r} has no {key!r}")
    shape = _member(entry, "shape", list)
    size = checked_input(_member(entry, "datatype", str), shape, port, most_bytes)
    if data is not None:
        return from_binary(data, port, shape, size)
    listed = entry["data"] if type(entry["data"]) is LongList else _member(entry, "data", list)
    if type(listed) is LongList and len(listed) not in (size, *shape[:1]):
        raise InputError(f"input {port.name!r}: its shape is {shape}, but it has {len(listed)} items")
    array = from_json(listed, port)
    if array.shape not in ((size,), tuple(shape)):
        raise InputError(
            f"input {port.name!r}: its shape is {shape}, but that of its data {list(array.shape)}"
        )
    return array.reshape(shape)


def checked_input(datatype: str, shape: list[Any], port: Port, most_bytes: int) -> int:
    """Validates what a client states of an input, and returns its number of elements."""
    if datatype != DTYPES[port.dtype].open_inference:
        raise InputError(f"input {port.name!r} must be {DTYPES[port.dtype].open_inference}, not {datatype}")
    return checked_size(shape, port, most_bytes)


def from_binary(data: memoryview, port: Port, shape: list[int], size: int) -> Array:
    """In a BYTES tensor, each string follows its four-byte length."""
    if port.dtype != "string":
        return from_bytes(data, port, shape)
    items, end = list[bytes](), 0
    while end < len(data) and len(items) < size:
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise InputError(f"input {port.name!r}: its last string is cut off")
        items.append(bytes(data[start:end]))
    if end < len(data) or len(items) < size:
        raise InputError(f"input {port.name!r}: its data does not hold the {size} strings of its shape")
    return strings(items, shape)


def _raw_input(body: bytes, servable: Servable) -> Array:
    """Reads a body without JSON, which is one row of the model's only input."""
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
    refuse_extensions(parameters)
    return parameters


def refuse_extensions(parameters: Mapping[str, object]) -> None:
    for name in _OTHER_EXTENSIONS:
        if parameters.get(name):
            raise InputError(f"the parameter {name!r} belongs to an extension that this server lacks")


def write_reply(results: list[Array], layout: Layout, servable: Servable) -> tuple[bytes, int | None]:
    """Returns the reply's body, and the length of its JSON if binary tensors follow that."""
    shapes = [y.shape for y in results]
    if layout.reply is not None and layout.reply[0] == shapes:
        _, text, chosen = layout.reply
        return b"".join([text, *[results[i].tobytes() for i in chosen]]), len(text)
    ports = servable.signature.outputs
    by_name = dict(zip(ports, results, strict=True))
    entries, blobs = [], []
    for name, as_bytes in layout.outputs.items():
        y = by_name[name]
        entry = {"name": name, "datatype": DTYPES[ports[name].dtype].open_inference, "shape": y.shape}
        entries.append(
            entry | ({"parameters": {"binary_data_size": y.nbytes}} if as_bytes else {"data": y.ravel()})
        )
        blobs += [y.tobytes()] if as_bytes else []
    reply = {"model_name": servable.name, "model_version": str(servable.version), "outputs": entries}
    text = to_json(reply if layout.id_text is None else {"id": layout.id_text, **reply})
    if len(blobs) == len(entries):
        layout.reply = shapes, text, [*map(list(ports).index, layout.outputs)]
    return b"".join([text, *blobs]), len(text) if blobs else None


def metadata(repository: Repository, model: str, number: int | None) -> dict[str, object]:
    def described(ports: dict[str, Port]) -> list[dict[str, object]]:
        return [
            {
                "name": name,
                "datatype": DTYPES[port.dtype].open_inference,
                "shape": [-1 if size is None else size for size in port.shape],
            }
            for name, port in ports.items()
        ]

    signature = repository.find(model, number).choose("").signature
    return {
        "name": model,
        "versions": [str(each) for each in repository.numbers_of(model)],
        "platform": "keras",
        "inputs": described(signature.inputs),
        "outputs": described(signature.outputs),
    }
