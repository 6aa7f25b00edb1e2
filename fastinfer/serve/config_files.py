"""Reads TensorFlow Serving's configuration files, which are protocol buffers as text."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from fastinfer.errors import InputError
from fastinfer.serve.messages import MESSAGES
from fastinfer.serve.settings import METRICS_PATH, Batching, ModelSource, Tls
from fastinfer.serve.status import log


def read_models(path: Path) -> tuple[ModelSource, ...]:
    configs = _parse(path, "ServerConfig").model_config_list.config
    names = [config.name for config in configs]
    if not names or len(set(names)) < len(names) or not all(x.name and x.base_path for x in configs):
        raise InputError(f"{path} must list models, each with a name of its own and a base_path")
    return tuple(map(_source, configs))


def _source(config: Any) -> ModelSource:
    policy = config.model_version_policy
    specific = frozenset(policy.specific.versions) if policy.HasField("specific") else None
    newest = None if policy.HasField("all") or specific is not None else policy.latest.num_versions or 1
    return ModelSource(
        config.name, local_path(config.base_path), newest, specific, dict(config.version_labels)
    )


def local_path(text: str) -> Path:
    if "://" in text:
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
        return text_format.Parse(data.decode(json.detect_encoding(data)), MESSAGES[message]())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: {error}") from None
