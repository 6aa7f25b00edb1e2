"""Tensors as TensorFlow's protocol buffers hold and describe them."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.serve.dtypes import DTYPES
from fastinfer.serve.signature import Signature
from fastinfer.serve.status import Code, Refusal
from fastinfer.serve.tensors import checked_size, from_bytes, from_list


def read_inputs(request: Any, signature: Signature, most_bytes: int) -> list[Array]:
    """The inputs of a PredictRequest, in the model's order."""
    tensors = request.inputs
    pairs = zip(signature.keys_in(tensors), signature.inputs.values(), strict=True)
    return [_read(tensors[key], port, most_bytes) for key, port in pairs]


def _read(tensor: Any, port: Port, most_bytes: int) -> Array:
    names = DTYPES[port.dtype]
    if tensor.dtype != names.number:
        given = next((x.tensorflow for x in DTYPES.values() if x.number == tensor.dtype), tensor.dtype)
        raise InputError(f"input {port.name!r} must be {names.tensorflow}, not {given}")
    shape, content = [dim.size for dim in tensor.tensor_shape.dim], tensor.tensor_content
    size = checked_size(shape, port, most_bytes)
    if content and port.dtype != "string":
        return from_bytes(content, port, shape)
    if len(shape) == len(port.shape) and any(
        b not in (None, a) for a, b in zip(shape, port.shape, strict=True)
    ):
        raise InputError(f"input {port.name!r}: expected shape {port.shape}, but got {tuple(shape)}")
    listed = getattr(tensor, names.field)
    if len(listed) > size or content:
        raise InputError(f"input {port.name!r}: its shape {shape} needs up to {size} values in {names.field}")
    # A short list stands for one that repeats its last value, and an empty one for zeros.
    if size and not listed:
        listed = [b""] if port.dtype == "string" else [0]
    if port.dtype == "string" and size and (size - len(listed)) * (len(listed[-1]) + 1) > most_bytes:
        raise Refusal(Code.TOO_LARGE, f"input {port.name!r} would exceed {most_bytes} bytes")
    values = from_list(listed, port)
    if len(values) < size:
        values = np.concatenate([values, values[-1:].repeat(size - len(values))])
    return values.reshape(shape)


def write(y: Array, dtype: str, tensor: Any, is_raw: bool) -> None:
    """Fills a ReplyTensor."""
    names = DTYPES[dtype]
    tensor.dtype = names.number
    tensor.tensor_shape.SetInParent()
    for size in y.shape:
        tensor.tensor_shape.dim.add(size=size)
    if is_raw or dtype in ("float32", "float64"):
        setattr(tensor, "tensor_content" if is_raw else names.field, y.tobytes())
    else:
        getattr(tensor, names.field).extend((y.view("uint16") if dtype == "float16" else y).ravel().tolist())


def definition_of(signature: Signature) -> dict[str, object]:
    """The fields of a SignatureDef, for a model that came without one."""
    return {
        "inputs": {name: _tensor_info(port) for name, port in signature.inputs.items()},
        "outputs": {name: _tensor_info(port) for name, port in signature.outputs.items()},
        "method_name": "tensorflow/serving/predict",
    }


def _tensor_info(port: Port) -> dict[str, object]:
    shape = {"dim": [{"size": -1 if size is None else size} for size in port.shape]}
    return {"name": f"{port.name}:0", "dtype": DTYPES[port.dtype].number, "tensor_shape": shape}
