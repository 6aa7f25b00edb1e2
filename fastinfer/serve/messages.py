"""The protocol buffers of the gRPC services, as far as they are used here. An enum may travel as an int32."""

from __future__ import annotations

from typing import Any

from google.protobuf.message import DecodeError

from fastinfer.errors import InputError
from fastinfer.formats.tensorflow.messages import DATA_TYPES
from fastinfer.formats.tensorflow.protobuf import message_classes

_TENSORFLOW_SERVING = {
    "Any": "type_url=1:string value=2:bytes",
    "Int64Value": "value=1:int64",
    "Dim": "size=1:int64 name=2:string",
    "Shape": "dim=2:Dim* unknown_rank=3:bool",
    "Tensor": """dtype=1:DataType tensor_shape=2:Shape tensor_content=4:bytes float_val=5:float*
        double_val=6:double* int_val=7:int32* string_val=8:bytes* int64_val=10:int64* bool_val=11:bool*
        half_val=13:int32* uint32_val=16:uint32*""",
    # On the wire, a packed list of floats is their bytes. So a reply need not make an object of each.
    "ReplyTensor": """dtype=1:int32 tensor_shape=2:Shape tensor_content=4:bytes float_val=5:bytes
        double_val=6:bytes int_val=7:int32* int64_val=10:int64* bool_val=11:bool* half_val=13:int32*
        uint32_val=16:uint32*""",
    "ModelSpec": "name=1:string version=2:Int64Value signature_name=3:string version_label=4:string",
    "PredictRequest": "model_spec=1:ModelSpec inputs=2:Tensor{} output_filter=3:string*",
    # The same request without its values, which may take 16 times their room once they are parsed.
    "TensorOutline": "tensor_shape=2:Shape",
    "PredictOutline": "model_spec=1:ModelSpec inputs=2:TensorOutline{}",
    "PredictResponse": "outputs=1:ReplyTensor{} model_spec=2:ModelSpec",
    "TensorInfo": "name=1:string dtype=2:DataType tensor_shape=3:Shape",
    "SignatureDef": "inputs=1:TensorInfo{} outputs=2:TensorInfo{} method_name=3:string defaults=4:Tensor{}",
    "SignatureDefMap": "signature_def=1:SignatureDef{}",
    "MetadataRequest": "model_spec=1:ModelSpec metadata_field=2:string*",
    "MetadataResponse": "model_spec=1:ModelSpec metadata=2:Any{}",
    "StatusRequest": "model_spec=1:ModelSpec",
    "Status": "error_code=1:int32 error_message=2:string",
    "VersionStatus": "version=1:int64 state=2:int32 status=3:Status",
    "StatusResponse": "model_version_status=1:VersionStatus*",
    "PredictLog": "request=1:PredictRequest",
    "PredictionLog": "predict_log=6:PredictLog",
}
_OPEN_INFERENCE = {
    "Answer": "yes=1:bool",  # to each question whether something is live or ready
    "ModelRequest": "name=1:string version=2:string",
    "ServerMetadata": "name=1:string version=2:string extensions=3:string*",
    "TensorMetadata": "name=1:string datatype=2:string shape=3:int64*",
    "ModelMetadata": """name=1:string versions=2:string* platform=3:string inputs=4:TensorMetadata*
        outputs=5:TensorMetadata*""",
    "Parameter": "| bool_param=1:bool int64_param=2:int64 string_param=3:string",
    "Contents": """bool_contents=1:bool* int_contents=2:int32* int64_contents=3:int64* uint_contents=4:uint32*
        fp32_contents=6:float* fp64_contents=7:double* bytes_contents=8:bytes*""",
    "Input": "name=1:string datatype=2:string shape=3:int64* parameters=4:Parameter{} contents=5:Contents",
    "Wanted": "name=1:string parameters=2:Parameter{}",
    "InferRequest": """model_name=1:string model_version=2:string id=3:string inputs=5:Input*
        outputs=6:Wanted* raw_input_contents=7:bytes*""",
    "InferOutline": "model_name=1:string model_version=2:string inputs=5:TensorMetadata*",
    "InferResponse": """model_name=1:string model_version=2:string id=3:string outputs=5:TensorMetadata*
        raw_output_contents=6:bytes*""",
}
_HEALTH = {"HealthRequest": "service=1:string", "HealthResponse": "status=1:int32"}

_DATA_TYPES = {"DataType": {name: number for number, (name, _) in DATA_TYPES.items()}}
MESSAGES = (
    message_classes("tensorflow.serving", _TENSORFLOW_SERVING, _DATA_TYPES)
    | message_classes("inference", _OPEN_INFERENCE)
    | message_classes("grpc.health.v1", _HEALTH)
)


def parsed(message: str, data: bytes) -> Any:
    try:
        return MESSAGES[message].FromString(data)
    except DecodeError:
        raise InputError("the request is not a protocol buffer of this method") from None
