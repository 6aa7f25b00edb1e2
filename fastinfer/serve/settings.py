"""The settings that each worker process starts with."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastinfer.loading.input_specs import InputSpec
from fastinfer.lowering.lower import Derivative

METRICS_PATH = "/monitoring/prometheus/metrics"


@dataclass(frozen=True)
class Loading:
    """How each version of a model is loaded. The fields are those of `ModelSpec`."""

    weights: Path | None = None
    signature: str | None = None
    custom_objects: tuple[str, ...] = ()
    input_specs: tuple[InputSpec, ...] = ()
    derivatives: tuple[Derivative, ...] = ()


DEFAULT_LOADING = Loading()


@dataclass(frozen=True)
class ModelSource:
    name: str
    path: Path  # a folder of numbered versions, or one model, which counts as version 1
    newest: int | None = 1  # how many versions to serve; None for all
    specific: frozenset[int] | None = None
    labels: dict[str, int] = field(default_factory=dict)
    loading: Loading = DEFAULT_LOADING


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 32 << 20
    rows: int = 100_000
    request_seconds: float = 30
    queue_seconds: float = 2

    @property
    def held_bytes(self) -> int:
        """The memory limit for each of: all bodies under way, a model's queue, and a request's results."""
        return 8 * self.body_bytes


@dataclass(frozen=True)
class Batching:
    rows: int = 1000
    queued_batches: int = 10
    wait_seconds: float = 0


@dataclass(frozen=True)
class Tls:
    """The TLS key and certificates, as the contents of their PEM files."""

    key: bytes = field(repr=False)
    certificate: bytes
    client_authority: bytes | None  # if clients must show a certificate


@dataclass(frozen=True)
class Http:
    host: str = "127.0.0.1"  # an address, not a name
    port: int = 0  # for none
    certificate: Path | None = None
    key: Path | None = None
    client_authority: Path | None = None


@dataclass(frozen=True)
class Grpc:
    addresses: tuple[str, ...] = ()
    tls: Tls | None = None
    arguments: dict[str, int | str] = field(default_factory=dict)
    raw_replies: bool = False


@dataclass(frozen=True)
class Settings:
    models: tuple[ModelSource, ...]
    load_options: dict[str, Any] = field(default_factory=dict)
    renames: dict[str, str] = field(default_factory=dict)  # by "tensor" or "model:tensor"
    poll_seconds: float = 1  # here and below, 0 means only once
    config_file: Path | None = None
    config_poll_seconds: float = 0
    limits: Limits = Limits()
    batching: Batching = Batching()
    grpc: Grpc = field(default_factory=Grpc)
    allows_any_origin: bool = False
    metrics_path: str | None = METRICS_PATH
    calibration: Path | None = None  # a file of sample rows
    loading: Loading = DEFAULT_LOADING  # for what a model's entry in the config file does not say
    http: Http = Http()
    replays_warm_up: bool = True
