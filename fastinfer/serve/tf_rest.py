"""The bodies of TensorFlow Serving's REST API."""

from __future__ import annotations

from typing import Any

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.serve.documents import LongList, parse_object
from fastinfer.serve.dtypes import DTYPES
from fastinfer.serve.repository import Status
from fastinfer.serve.servable import Servable
from fastinfer.serve.signature import Signature
from fastinfer.serve.tensors import from_json, is_base64, joined, to_json


def read_request(body: bytes, servable: Servable) -> tuple[list[Array], bool]:
    """Parses a predict request into its inputs, and whether they came in row format."""
    request, signature = parse_object(body), servable.signature
    if "signature_name" in request:
        signature.require_name(request["signature_name"])
    if "instances" not in request:
        if "inputs" not in request:
            raise InputError("Missing 'inputs' or 'instances' key")
        return _read_columns(request["inputs"], servable), False
    if "inputs" in request:
        raise InputError("Both 'inputs' and 'instances' keys exist: give only one")
    rows = request["instances"]
    if type(rows) is LongList:
        servable.require_rows(len(rows))
        columns = zip(*(_read_rows(piece, signature) for piece in rows.pieces()), strict=True)
        return list(map(joined, columns, signature.inputs.values())), True
    if type(rows) is not list or not rows:
        raise InputError("Expecting 'instances' to be a list with at least one row")
    servable.require_rows(len(rows))
    return _read_rows(rows, signature), True


def _read_rows(rows: list[Any], signature: Signature) -> list[Array]:
    if type(rows[0]) is not dict or is_base64(rows[0]):
        return _read_only_input(rows, signature)
    for row in rows:
        if type(row) is not dict:
            raise InputError("'instances' must not mix objects with other values")
        if row.keys() != signature.inputs.keys():
            signature.require_inputs(row)
    return [from_json([row[name] for row in rows], port) for name, port in signature.inputs.items()]


def _read_columns(columns: Any, servable: Servable) -> list[Array]:
    signature, is_named = servable.signature, type(columns) is dict and not is_base64(columns)
    for column in map(columns.get, signature.inputs) if is_named else [columns]:
        if isinstance(column, list | LongList):
            servable.require_rows(len(column))
    if type(columns) is list and columns and type(columns[0]) is dict and "datatype" in columns[0]:
        raise InputError("inputs with a 'datatype' belong to /v2/models/NAME/infer")
    if not is_named:
        return _read_only_input(columns, signature)
    if missing := [name for name in signature.inputs if name not in columns]:
        raise InputError(f"Missing named input: {missing[0]} in 'inputs' object")
    return [from_json(columns[name], port) for name, port in signature.inputs.items()]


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


def write_status(statuses: dict[int, Status]) -> bytes:
    entries = [
        {
            "version": str(version),
            "state": status.state.name,
            "status": {"error_code": "UNKNOWN" if status.error else "OK", "error_message": status.error},
        }
        for version, status in statuses.items()
    ]
    return to_json({"model_version_status": entries})


def write_metadata(servable: Servable) -> bytes:
    signature = servable.signature
    definition = signature.definition(_tensor_info) | {"defaults": {}}
    return to_json(
        {
            "model_spec": {"name": servable.name, "signature_name": "", "version": str(servable.version)},
            "metadata": {"signature_def": {"signature_def": dict.fromkeys(signature.names, definition)}},
        }
    )


def _tensor_info(port: Port) -> dict[str, object]:
    sizes = [{"size": str(-1 if size is None else size), "name": ""} for size in port.shape]
    return {
        "dtype": DTYPES[port.dtype].tensorflow,
        "tensor_shape": {"dim": sizes, "unknown_rank": False},
        "name": f"{port.name}:0",
    }
