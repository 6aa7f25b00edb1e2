"""The bodies of TensorFlow Serving's REST API."""

from __future__ import annotations

from typing import Any

from google.protobuf import json_format

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.serve.documents import LongList, parse_object
from fastinfer.serve.repository import Status
from fastinfer.serve.servable import Servable
from fastinfer.serve.signature import Signature
from fastinfer.serve.tensors import from_json, is_base64, joined, to_json
from fastinfer.serve.version import Version


def read_request(body: bytes, version: Version) -> tuple[Servable, list[Array], bool]:
    """Parses a predict request into its inputs, and whether they came in row format."""
    request = parse_object(body)
    servable = version.choose(request.get("signature_name", ""))
    signature = servable.signature
    if "instances" not in request:
        if "inputs" not in request:
            raise InputError("Missing 'inputs' or 'instances' key")
        return servable, _read_columns(request["inputs"], servable), False
    if "inputs" in request:
        raise InputError("Both 'inputs' and 'instances' keys exist: give only one")
    rows = request["instances"]
    if type(rows) is LongList:
        servable.require_rows(len(rows))
        columns = zip(*(_read_rows(piece, signature) for piece in rows.pieces()), strict=True)
        return servable, list(map(joined, columns, signature.inputs.values())), True
    if type(rows) is not list or not rows:
        raise InputError("Expecting 'instances' to be a list with at least one row")
    servable.require_rows(len(rows))
    return servable, _read_rows(rows, signature), True


def _read_rows(rows: list[Any], signature: Signature) -> list[Array]:
    if type(rows[0]) is not dict or is_base64(rows[0]):
        return _read_only_input(rows, signature)
    keys = signature.keys_in(rows[0])
    for row in rows:
        if type(row) is not dict:
            raise InputError("'instances' must not mix objects with other values")
        if row.keys() != rows[0].keys():
            raise InputError(f"the model takes the inputs {list(keys)}, but got {list(row)[:20]}")
    pairs = zip(keys, signature.inputs.values(), strict=True)
    return [from_json([row[key] for row in rows], port) for key, port in pairs]


def _read_columns(columns: Any, servable: Servable) -> list[Array]:
    signature, is_named = servable.signature, type(columns) is dict and not is_base64(columns)
    chosen = [columns[key] for key in signature.keys_in(columns, True)] if is_named else [columns]
    for column in chosen:
        if isinstance(column, list | LongList):
            servable.require_rows(len(column))
    if type(columns) is list and columns and type(columns[0]) is dict and "datatype" in columns[0]:
        raise InputError("inputs with a 'datatype' belong to /v2/models/NAME/infer")
    if not is_named:
        return _read_only_input(columns, signature)
    return list(map(from_json, chosen, signature.inputs.values()))


def _read_only_input(value: Any, signature: Signature) -> list[Array]:
    if len(signature.inputs) > 1:
        raise InputError(f"the model takes the inputs {list(signature.inputs)}, so each must be named")
    (port,) = signature.inputs.values()
    return [from_json(value, port)]


def write_reply(results: list[Array], signature: Signature, by_rows: bool) -> bytes:
    names = signature.outputs
    if len(results) == 1:
        return to_json({"predictions" if by_rows else "outputs": results[0][()]})
    if not by_rows:
        return to_json({"outputs": {name: y[()] for name, y in zip(names, results, strict=True)}})
    first = results[0].shape[:1]
    rows: list[dict[str, Any]] = []
    for y in results:
        if y.shape[:1] != first or not first:
            raise InputError("the outputs differ in their number of rows: ask with 'inputs' instead")
    for i in range(first[0]):  # plain loops are the quickest way for one row
        rows.append(row := {})
        for name, y in zip(names, results):  # noqa: B905
            row[name] = y[i]
    return to_json({"predictions": rows})


def status(statuses: dict[int, Status]) -> dict[str, object]:
    entries = [
        {
            "version": str(version),
            "state": status.state.name,
            "status": {"error_code": "UNKNOWN" if status.error else "OK", "error_message": status.error},
        }
        for version, status in statuses.items()
    ]
    return {"model_version_status": entries}


def metadata(version: Version) -> dict[str, object]:
    definitions = json_format.MessageToDict(
        version.definitions, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return {
        "model_spec": {"name": version.name, "signature_name": "", "version": str(version.number)},
        "metadata": {"signature_def": definitions},
    }
