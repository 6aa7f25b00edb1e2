"""TensorFlow Serving's protocol buffers, as far as they are used here.

They live in a pool of their own: in the default one, they would make a later `import tensorflow` fail.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A field is name=number:type. "*" makes it a list, and "{}" a map from strings.
# An enum travels as an int32.
_SCHEMA = {
    "Any": "type_url=1:string value=2:bytes",
    "Int64Value": "value=1:int64",
    "Dim": "size=1:int64",
    "Shape": "dim=2:Dim* unknown_rank=3:bool",
    "Tensor": """dtype=1:int32 tensor_shape=2:Shape tensor_content=4:bytes float_val=5:float*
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
    "TensorInfo": "name=1:string dtype=2:int32 tensor_shape=3:Shape",
    "SignatureDef": "inputs=1:TensorInfo{} outputs=2:TensorInfo{} method_name=3:string",
    "SignatureDefMap": "signature_def=1:SignatureDef{}",
    "MetadataRequest": "model_spec=1:ModelSpec metadata_field=2:string*",
    "MetadataResponse": "model_spec=1:ModelSpec metadata=2:Any{}",
    "StatusRequest": "model_spec=1:ModelSpec",
    "Status": "error_code=1:int32 error_message=2:string",
    "VersionStatus": "version=1:int64 state=2:int32 status=3:Status",
    "StatusResponse": "model_version_status=1:VersionStatus*",
    # Configuration files. They are text, so only the names matter.
    "Latest": "num_versions=1:uint32",
    "All": "",
    "Specific": "versions=1:int64*",
    "Policy": "latest=1:Latest all=2:All specific=3:Specific",
    "ModelConfig": """name=1:string base_path=2:string model_platform=3:string model_version_policy=4:Policy
        version_labels=5:int64{}""",
    "ModelConfigList": "config=1:ModelConfig*",
    "ServerConfig": "model_config_list=1:ModelConfigList",
    "BoolValue": "value=1:bool",
    "StringValue": "value=1:string",
    "BatchingParameters": """max_batch_size=1:Int64Value batch_timeout_micros=2:Int64Value
        max_enqueued_batches=3:Int64Value num_batch_threads=4:Int64Value thread_pool_name=5:StringValue
        allowed_batch_sizes=6:int64* pad_variable_length_inputs=7:bool
        enable_large_batch_splitting=8:BoolValue max_execution_batch_size=9:Int64Value""",
    "PrometheusConfig": "enable=1:bool path=2:string",
    "MonitoringConfig": "prometheus_config=1:PrometheusConfig",
    "SslConfig": "server_key=1:bytes server_cert=2:bytes custom_ca=3:bytes client_verify=4:bool",
}
_PACKAGE = "tensorflow.serving"
_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(message: Any, name: str, number: int, kind: str) -> None:
    is_list = kind.endswith(("*", "{}"))
    field = message.field.add(name=name, number=number)
    field.label = _Field.LABEL_REPEATED if is_list else _Field.LABEL_OPTIONAL
    if kind.endswith("{}"):
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(entry, "key", 1, "string")
        _add_field(entry, "value", 2, kind[:-2])
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{message.name}.{entry.name}"
    elif kind[0].isupper():
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{kind.rstrip('*')}"
    else:
        field.type = _Field.Type.Value(f"TYPE_{kind.rstrip('*').upper()}")


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="serving.proto", package=_PACKAGE, syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for field in fields.split():
            field_name, number, kind = field.replace("=", ":").split(":")
            _add_field(message, field_name, int(number), kind)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = {name: pool.FindMessageTypeByName(f"{_PACKAGE}.{name}") for name in _SCHEMA}
    return {name: message_factory.GetMessageClass(descriptor) for name, descriptor in found.items()}


MESSAGES = _classes()
