"""Each dtype's names in the serving protocols."""

from __future__ import annotations

from typing import NamedTuple


class Names(NamedTuple):
    open_inference: str
    tensorflow: str
    number: int  # in TensorFlow's enum
    field: str  # of a TensorProto, that lists such values
    contents: str  # the same in the Open Inference Protocol, if it has one


DTYPES = {
    "float32": Names("FP32", "DT_FLOAT", 1, "float_val", "fp32_contents"),
    "float64": Names("FP64", "DT_DOUBLE", 2, "double_val", "fp64_contents"),
    "float16": Names("FP16", "DT_HALF", 19, "half_val", ""),  # which lists their bits
    "int64": Names("INT64", "DT_INT64", 9, "int64_val", "int64_contents"),
    "int32": Names("INT32", "DT_INT32", 3, "int_val", "int_contents"),
    "int16": Names("INT16", "DT_INT16", 5, "int_val", "int_contents"),
    "int8": Names("INT8", "DT_INT8", 6, "int_val", "int_contents"),
    "uint32": Names("UINT32", "DT_UINT32", 22, "uint32_val", "uint_contents"),
    "uint16": Names("UINT16", "DT_UINT16", 17, "int_val", "uint_contents"),
    "uint8": Names("UINT8", "DT_UINT8", 4, "int_val", "uint_contents"),
    "bool": Names("BOOL", "DT_BOOL", 10, "bool_val", "bool_contents"),
    "string": Names("BYTES", "DT_STRING", 7, "string_val", "bytes_contents"),
}
