"""TensorFlow's protocol buffers, as far as they are read here. The library is imported on first use."""

from __future__ import annotations

from functools import cache
from typing import Any

from fastinfer.errors import ModelFileError
from fastinfer.formats.diagnosis import DOWNLOAD_AGAIN, not_a_model

# TensorFlow's number and name for each dtype, and ours.
DATA_TYPES = {
    0: ("DT_INVALID", "invalid"),
    1: ("DT_FLOAT", "float32"),
    2: ("DT_DOUBLE", "float64"),
    3: ("DT_INT32", "int32"),
    4: ("DT_UINT8", "uint8"),
    5: ("DT_INT16", "int16"),
    6: ("DT_INT8", "int8"),
    7: ("DT_STRING", "string"),
    8: ("DT_COMPLEX64", "complex64"),
    9: ("DT_INT64", "int64"),
    10: ("DT_BOOL", "bool"),
    14: ("DT_BFLOAT16", "bfloat16"),
    17: ("DT_UINT16", "uint16"),
    18: ("DT_COMPLEX128", "complex128"),
    19: ("DT_HALF", "float16"),
    20: ("DT_RESOURCE", "resource"),
    21: ("DT_VARIANT", "variant"),
    22: ("DT_UINT32", "uint32"),
    23: ("DT_UINT64", "uint64"),
}

_SCHEMA = {
    # Graphs. TensorFlow.js spells these in JSON, so their fields keep TensorFlow's names.
    "Dim": "size=1:int64",
    "Shape": "dim=2:Dim* unknown_rank=3:bool",
    "Tensor": """dtype=1:DataType tensor_shape=2:Shape tensor_content=4:bytes float_val=5:float*
        double_val=6:double* int_val=7:int32* string_val=8:bytes* scomplex_val=9:float* int64_val=10:int64*
        bool_val=11:bool* dcomplex_val=12:double* half_val=13:int32* uint32_val=16:uint32*
        uint64_val=17:uint64*""",
    "Named": "name=1:string",
    "AttrList": """s=2:bytes* i=3:int64* f=4:float* b=5:bool* type=6:DataType* shape=7:Shape*
        tensor=8:Tensor* func=9:Named*""",
    "AttrValue": """| list=1:AttrList s=2:bytes i=3:int64 f=4:float b=5:bool type=6:DataType shape=7:Shape
        tensor=8:Tensor func=10:Named""",
    "NodeDef": "name=1:string op=2:string input=3:string* attr=5:AttrValue{}",
    "ArgDef": "name=1:string type=3:DataType",
    "OpDef": "name=1:string input_arg=2:ArgDef* output_arg=3:ArgDef*",
    "FunctionDef": """signature=1:OpDef node_def=3:NodeDef* ret=4:string{} attr=5:AttrValue{}
        control_ret=6:string{}""",
    "FunctionLibrary": "function=1:FunctionDef*",
    "GraphDef": "node=1:NodeDef* library=2:FunctionLibrary",
    "TensorInfo": "name=1:string dtype=2:DataType tensor_shape=3:Shape",
    "SignatureDef": "inputs=1:TensorInfo{} outputs=2:TensorInfo{}",
    # saved_model.pb
    "SavedModel": "meta_graphs=2:MetaGraph*",
    "MetaGraph": """meta_info_def=1:MetaInfo graph_def=2:GraphDef collection_def=4:Collection{}
        signature_def=5:SignatureDef{} asset_file_def=6:AssetFile* object_graph_def=7:SavedObjectGraph""",
    "MetaInfo": "tags=4:string*",
    "Collection": "node_list=1:NodeList any_list=5:AnyList",
    "NodeList": "value=1:string*",
    "AnyList": "value=1:Packed*",
    "Packed": "value=2:bytes",
    "AssetFile": "tensor_info=1:TensorInfo filename=2:string",
    "SavedObjectGraph": "nodes=1:SavedObject* concrete_functions=2:ConcreteFunction{}",
    "Child": "node_id=1:int32 local_name=2:string",
    "SavedObject": """children=1:Child* | user_object=4:UserObject asset=5:Asset function=6:SavedFunction
        variable=7:Variable bare_concrete_function=8:Named constant=9:Named resource=10:Empty""",
    "Empty": "",
    "UserObject": "identifier=1:string metadata=3:string",
    "Asset": "asset_file_def_index=1:int32",
    "SavedFunction": "concrete_functions=1:string* function_spec=2:FunctionSpec",
    "FunctionSpec": "fullargspec=1:Structure is_method=2:bool",
    "Variable": "dtype=1:DataType shape=2:Shape name=6:string",
    "ConcreteFunction": "bound_inputs=2:int32* input_signature=3:Structure output_signature=4:Structure",
    "Structure": """| none=1:Empty float64=11:double int64=12:sint64 string=13:string bool=14:bool
        shape=31:Shape dtype=32:DataType tensor_spec=33:TensorSpec list=51:Items tuple=52:Items dict=53:Fields
        named_tuple=54:Pairs""",
    "TensorSpec": "name=1:string shape=2:Shape dtype=3:DataType",
    "Items": "values=1:Structure*",
    "Fields": "fields=1:Structure{}",
    "Pair": "key=1:string value=2:Structure",
    "Pairs": "values=2:Pair*",
    # keras_metadata.pb
    "KerasMetadata": "nodes=1:KerasObject*",
    "KerasObject": "node_path=3:string identifier=4:string metadata=5:string",
    # Checkpoints
    "CheckpointState": "model_checkpoint_path=1:string",
    "BundleHeader": "num_shards=1:int32 endianness=2:int32",
    "BundleEntry": """dtype=1:DataType shape=2:Shape shard_id=3:int32 offset=4:int64 size=5:int64
        crc32c=6:fixed32 slices=7:Slice*""",
    "Slice": "extent=1:Extent*",
    "Extent": "start=1:int64 | length=2:int64",
    "TrackableGraph": "nodes=1:TrackableObject*",
    "TrackableObject": "children=1:Child* attributes=2:SavedTensor*",
    "SavedTensor": "name=1:string checkpoint_key=3:string",
}


@cache
def _classes() -> dict[str, Any]:
    from fastinfer.formats.tensorflow.protobuf import message_classes

    numbers = {name: number for number, (name, _) in DATA_TYPES.items()}
    return message_classes("tensorflow", _SCHEMA, {"DataType": numbers})


def damaged(label: str, problem: str) -> ModelFileError:
    return ModelFileError(f"Cannot load {label}: it is cut off or damaged ({problem}). {DOWNLOAD_AGAIN}")


def refuse_stand_in(label: str, head: bytes) -> None:
    """Explains a file that a failed download or checkout has left in the place of the real one."""
    if not head or head.lstrip().lower().startswith((b"version https://git-lfs", b"<!doctype", b"<html")):
        raise not_a_model(label, head)


def parse(kind: str, data: bytes, label: str) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _classes()[kind].FromString(data)
    except DecodeError:
        refuse_stand_in(label, data[:256])
        raise damaged(label, "it is not a whole protocol buffer") from None


def parse_text(kind: str, data: bytes, label: str) -> Any:
    from google.protobuf import text_format

    try:
        return text_format.Parse(data.decode("utf-8-sig"), _classes()[kind](), allow_unknown_field=True)
    except (text_format.Error, ValueError, RecursionError) as error:
        raise damaged(label, str(error)[:200]) from None


def parse_dict(kind: str, document: Any, label: str) -> Any:
    from google.protobuf import json_format

    try:
        return json_format.ParseDict(document, _classes()[kind](), ignore_unknown_fields=True)
    # The library raises SystemError for a lone surrogate in the place of a dtype.
    except (json_format.Error, TypeError, ValueError, OverflowError, AttributeError, SystemError) as error:
        raise damaged(label, str(error)[:200]) from None
