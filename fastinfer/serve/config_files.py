"""Reads TensorFlow Serving's configuration files, which are protocol buffers as text."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from fastinfer.errors import InputError
from fastinfer.formats.tensorflow.protobuf import message_classes
from fastinfer.loading.input_specs import InputSpec
from fastinfer.serve.settings import DEFAULT_LOADING, METRICS_PATH, Batching, Loading, ModelSource, Tls
from fastinfer.serve.status import log

# The files are text, so only the names matter. The last three fields of ModelConfig are fastinfer's own.
_SCHEMA = {
    "Latest": "num_versions=1:uint32",
    "All": "",
    "Specific": "versions=1:int64*",
    "Policy": "latest=1:Latest all=2:All specific=3:Specific",
    "ModelConfig": """name=1:string base_path=2:string model_platform=3:string model_version_policy=4:Policy
        version_labels=5:int64{} model_type=6:ModelType custom_objects=7:string* signature=8:string
        input_spec=9:string*""",
    "ModelConfigList": "config=1:ModelConfig*",
    "ServerConfig": "model_config_list=1:ModelConfigList",
    "BoolValue": "value=1:bool",
    "Int64Value": "value=1:int64",
    "StringValue": "value=1:string",
    "BatchingParameters": """max_batch_size=1:Int64Value batch_timeout_micros=2:Int64Value
        max_enqueued_batches=3:Int64Value num_batch_threads=4:Int64Value thread_pool_name=5:StringValue
        allowed_batch_sizes=6:int64* pad_variable_length_inputs=7:bool
        enable_large_batch_splitting=8:BoolValue max_execution_batch_size=9:Int64Value""",
    "PrometheusConfig": "enable=1:bool path=2:string",
    "MonitoringConfig": "prometheus_config=1:PrometheusConfig",
    "SslConfig": "server_key=1:bytes server_cert=2:bytes custom_ca=3:bytes client_verify=4:bool",
}
_ENUMS = {"ModelType": {"MODEL_TYPE_UNSPECIFIED": 0, "TENSORFLOW": 1, "OTHER": 2}}
_MESSAGES = message_classes("tensorflow.serving", _SCHEMA, _ENUMS)


def read_models(path: Path, defaults: Loading = DEFAULT_LOADING) -> tuple[ModelSource, ...]:
    server = _parse(path, "ServerConfig")
    configs = server.model_config_list.config
    is_unique = len({config.name for config in configs}) == len(configs)
    if not (server.HasField("model_config_list") and is_unique) or not all(
        x.name and x.base_path for x in configs
    ):
        raise InputError(f"{path} must list models, each with a name of its own and a base_path")
    return tuple(_source(config, defaults) for config in configs)


def _source(config: Any, defaults: Loading) -> ModelSource:
    policy = config.model_version_policy
    specific = frozenset(policy.specific.versions) if policy.HasField("specific") else None
    newest = None if policy.HasField("all") or specific is not None else policy.latest.num_versions or 1
    loading = Loading(
        signature=config.signature or defaults.signature,
        custom_objects=tuple(config.custom_objects) or defaults.custom_objects,
        input_specs=tuple(map(InputSpec.parse, config.input_spec)) or defaults.input_specs,
        derivatives=defaults.derivatives,
    )
    path = local_path(config.base_path)
    return ModelSource(config.name, path, newest, specific, dict(config.version_labels), loading)


def local_path(text: str) -> Path:
    if "://" in (text := text.removeprefix("file://")):
        raise InputError(f"{text} is not a local path: copy or mount the folder")
    return Path(text).absolute()


def read_batching(path: Path) -> Batching:
    given = {field.name: value for field, value in _parse(path, "BatchingParameters").ListFields()}

    def take(name: str, default: int, least: int) -> int:
        value: int = given.pop(name).value if name in given else default
        if value < least:
            raise InputError(f"{path}: {name} must be at least {least}")
        return value

    batching = Batching(
        take("max_batch_size", Batching.rows, 1),
        take("max_enqueued_batches", Batching.queued_batches, 1),
        take("batch_timeout_micros", 0, 0) / 1e6,
    )
    for name in given:
        log.warning("%s: %s has no meaning here, and is ignored", path, name)
    return batching


def read_metrics_path(path: Path) -> str | None:
    config = _parse(path, "MonitoringConfig").prometheus_config
    return config.path or METRICS_PATH if config.enable else None


def read_tls(path: Path) -> Tls:
    config = _parse(path, "SslConfig")
    if not (config.server_key and config.server_cert and (config.custom_ca or not config.client_verify)):
        raise InputError(f"{path} needs a server_key, a server_cert, and for client_verify a custom_ca")
    return Tls(config.server_key, config.server_cert, config.custom_ca if config.client_verify else None)


def _parse(path: Path, message: str) -> Any:
    data = path.read_bytes()
    try:  # JSON's rule serves any text: a byte-order mark or zero bytes say which UTF it is
        return text_format.Parse(data.decode(json.detect_encoding(data)), _MESSAGES[message]())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: {error}") from None
