"""Serve models over TensorFlow Serving's API and the Open Inference Protocol."""

from __future__ import annotations

import argparse
import math
import sys
from importlib.util import find_spec
from pathlib import Path

from fastinfer import __version__
from fastinfer.cli.arguments import add_loading, positive_int, running_options
from fastinfer.errors import InputError, UnsupportedError
from fastinfer.lowering.lower import Derivative
from fastinfer.runtime.cores import usable_cores
from fastinfer.runtime.options import Options
from fastinfer.serve.settings import (
    METRICS_PATH,
    Batching,
    Grpc,
    Http,
    Limits,
    Loading,
    ModelSource,
    Settings,
    Tls,
)
from fastinfer.serve.status import log, start_logging

_PACKAGES = ("grpc", "httptools", "orjson", "prometheus_client", "uvloop")

# TensorFlow Serving's flags that have no meaning here.
_IGNORED = """
    allow_version_labels_for_unavailable_models skip_initialize_tpu
    enable_per_model_batching_parameters enable_profiler enable_signature_method_name_check
    flush_filesystem_caches grpc_max_threads load_retry_interval_micros max_num_load_retries mixed_precision
    num_load_threads num_request_iterations_for_warmup num_tflite_interpreters_per_pool num_tflite_pools
    num_unload_threads per_process_gpu_memory_fraction platform_config_file prefer_tflite_model
    remove_unused_fields_from_bundle_metagraph rest_api_num_threads saved_model_tags
    tensorflow_inter_op_parallelism tensorflow_session_config_file
    thread_pool_factory_config_file xla_cpu_compilation_enabled xla_gpu_compilation_enabled
"""


def _derivative(text: str) -> Derivative:
    kind, _, names = text.partition(":")
    if kind not in ("jacobian", "gradient"):
        raise argparse.ArgumentTypeError(f"{kind!r} is neither jacobian nor gradient")
    return Derivative(kind, tuple(names.split(",")) if names else None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="one model, or a folder of numbered versions")
    add("--model_dir", metavar="FOLDER", help="as in KServe: numbered versions, or the files of one model")
    add_loading(parser)
    derive = "serve the model's jacobian or gradient, by all its inputs or by NAMES; may be repeated"
    add("--derivative", action="append", default=[], type=_derivative, metavar="KIND[:NAMES]", help=derive)
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--workers", type=positive_int, default=1, metavar="N", help="processes (default: 1)")
    add("--threads", type=positive_int, metavar="N", help="for each worker (default: its share of the cores)")
    add("--rename", action="append", default=[], type=_pair, metavar="[MODEL:]OLD=NEW", help="of a tensor")

    add = parser.add_argument_group("limits and TLS").add_argument
    add("--max_body_bytes", type=positive_int, default=Limits.body_bytes, metavar="N", help="default: 32 MiB")
    add("--max_rows", type=positive_int, default=Limits.rows, metavar="N", help="default: %(default)s")
    wait = "refuse a request that would wait longer (default: %(default)s)"
    add(
        "--max_queue_ms",
        type=positive_int,
        default=round(Limits.queue_seconds * 1000),
        metavar="N",
        help=wait,
    )
    add("--tls_cert", type=Path, metavar="PEM", help="for both ports")
    add("--tls_key", type=Path, metavar="PEM")
    add("--tls_client_ca", type=Path, metavar="PEM", help="admit only clients with a certificate from it")

    add = parser.add_argument_group("as in TensorFlow Serving").add_argument
    add("--model_name", metavar="NAME", help="default: the name of MODEL, or else 'default'")
    add("--model_base_path", metavar="FOLDER")
    add(
        "--port",
        "--grpc_port",
        type=_port,
        default=8500,
        metavar="N",
        help="of gRPC; 0 for none (default: 8500)",
    )
    add(
        "--rest_api_port",
        "--http_port",
        type=_port,
        default=8501,
        metavar="N",
        help="0 for none (default: 8501)",
    )
    add("--rest_api_timeout_in_ms", type=_timeout, default=30_000, metavar="N")
    add("--file_system_poll_wait_seconds", type=_period, default=1, metavar="SECONDS")
    add("--model_config_file_poll_wait_seconds", type=_period, default=0, metavar="SECONDS")
    threads = "--tensorflow_intra_op_parallelism", "--tensorflow_session_parallelism"
    add(*threads, type=int, default=0, metavar="N", help="the same as --threads")
    add("--grpc_socket_path", metavar="FILE")
    add("--grpc_channel_arguments", default="", metavar="KEY=VALUE,...")
    for name in ("model_config", "batching_parameters", "monitoring_config", "ssl_config"):
        add(f"--{name}_file", type=lambda text: Path(text) if text else None, metavar="FILE")
    for name in ("enable_batching", "rest_api_enable_cors_support", "enable_serialization_as_tensor_content"):
        add(f"--{name}", nargs="?", type=_boolean, const=True, default=False, metavar="BOOL")
    add("--enable_model_warmup", nargs="?", type=_boolean, const=True, default=True, metavar="BOOL")
    add("--version", action="version", version=f"fastinfer {__version__}")
    for name in ("use_alts_credentials", "enable_grpc_healthcheck_service"):  # that service is always on
        add(f"--{name}", nargs="?", type=_boolean, const=True, help=argparse.SUPPRESS)
    for name in _IGNORED.split():
        add(f"--{name}", nargs="?", const="true", help=argparse.SUPPRESS)


def _pair(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise argparse.ArgumentTypeError(f"{text!r} is not OLD=NEW")
    return old, new


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port number")
    return int(text)


def _timeout(text: str) -> int:
    """To TensorFlow Serving, 0 means none."""
    return milliseconds if (milliseconds := int(text)) > 0 else 86_400_000


def _period(text: str) -> float:
    if not math.isfinite(seconds := float(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return max(seconds, 0)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def run(options: argparse.Namespace) -> None:
    if sys.platform == "win32":
        raise UnsupportedError(
            "the server does not run on Windows, which lacks uvloop, the SO_REUSEPORT by which workers share "
            "a port, and the signals by which they are stopped and replaced. Run it in WSL or a container"
        )
    if not all(map(find_spec, _PACKAGES)):
        raise UnsupportedError("serving needs more packages: pip install 'fastinfer[serve]'")
    from fastinfer.serve import launch, ports

    start_logging()
    for name in _IGNORED.split():
        if getattr(options, name) is not None:
            log.warning("--%s has no meaning here, and is ignored", name)
    host = ports.resolve(options.host)
    settings = _settings(options, host)
    if options.port == options.rest_api_port and (options.port or not options.grpc_socket_path):
        raise InputError("--port and --rest_api_port must differ")
    for protocol, port in (("gRPC", options.port), ("REST", options.rest_api_port)):
        if port:
            ports.require_free(host, port)
            log.info("%s will be on port %d of %s", protocol, port, host)
    launch.serve(settings, lambda: _settings(options, host), options.workers)


def _settings(options: argparse.Namespace, host: str) -> Settings:
    from fastinfer.serve import config_files

    if options.batching_parameters_file and not options.enable_batching:
        raise InputError("--batching_parameters_file needs --enable_batching")
    Options.checked(options.device, "auto", options.threads, options.precision, None, options.calibration)
    threads = options.threads or max(options.tensorflow_intra_op_parallelism, 0) or None
    if options.device == "cpu":
        threads = threads or max(usable_cores() // options.workers, 1)
    batching, monitoring = options.batching_parameters_file, options.monitoring_config_file
    seconds = options.rest_api_timeout_in_ms / 1000, options.max_queue_ms / 1000
    modules, specs = tuple(options.custom_objects), tuple(options.input_spec)
    loading = Loading(options.weights, options.signature, modules, specs, tuple(options.derivative))
    return Settings(
        _models(options, loading),
        running_options(options) | {"threads": threads},
        dict(options.rename),
        options.file_system_poll_wait_seconds,
        options.model_config_file,
        options.model_config_file_poll_wait_seconds,
        Limits(options.max_body_bytes, options.max_rows, *seconds),
        config_files.read_batching(batching) if batching else Batching(),
        _grpc(options, f"[{host}]" if ":" in host else host),
        options.rest_api_enable_cors_support,
        config_files.read_metrics_path(monitoring) if monitoring else METRICS_PATH,
        options.calibration,
        loading,
        Http(host, options.rest_api_port, options.tls_cert, options.tls_key, options.tls_client_ca),
        options.enable_model_warmup,
    )


def _models(options: argparse.Namespace, loading: Loading) -> tuple[ModelSource, ...]:
    from fastinfer.serve import config_files, folders

    if options.model_dir:
        if options.model or options.model_base_path or options.model_config_file:
            raise InputError(
                "--model_dir takes the place of MODEL, --model_base_path and --model_config_file"
            )
        folder = config_files.local_path(options.model_dir)
        path = folder if folders.find_versions(folder) else folders.model_in(folder)
        return (ModelSource(options.model_name or "model", path, loading=loading),)
    if options.weights and not (options.model and Path(options.model).is_file()):
        raise InputError("--weights needs one file as MODEL")
    if options.model_config_file and not options.model:  # it wins over the base path that a container passes
        return config_files.read_models(options.model_config_file, loading)
    if bool(options.model) == bool(options.model_base_path or options.model_config_file):
        raise InputError("name one of MODEL, --model_base_path and --model_config_file")
    path = config_files.local_path(options.model or options.model_base_path)
    if options.model:
        path.stat()  # a base path may appear later, but this is more likely a typing error
    name = options.model_name or (_name_of(path) if options.model else "default")
    return (ModelSource(name, path, loading=loading),)


def _name_of(path: Path) -> str:
    if path.name in ("saved_model.pb", "model.json"):  # every such model has that name
        return path.parent.name
    return path.stem if path.is_file() else path.name


def _grpc(options: argparse.Namespace, host: str) -> Grpc:
    from fastinfer.serve import config_files

    if bool(options.tls_cert) != bool(options.tls_key) or (options.tls_client_ca and not options.tls_cert):
        raise InputError("TLS needs both --tls_cert and --tls_key")
    if options.use_alts_credentials or (options.ssl_config_file and options.tls_cert):
        raise InputError("for gRPC, give either --ssl_config_file or the --tls flags. ALTS is not offered")
    tls = config_files.read_tls(options.ssl_config_file) if options.ssl_config_file else None
    if tls is None and options.tls_cert:
        authority = options.tls_client_ca.read_bytes() if options.tls_client_ca else None
        tls = Tls(options.tls_key.read_bytes(), options.tls_cert.read_bytes(), authority)
    addresses = [f"{host}:{options.port}"] if options.port else []
    if options.grpc_socket_path:
        if options.workers > 1:
            raise InputError("workers cannot share --grpc_socket_path: use --port")
        addresses.append(f"unix:{options.grpc_socket_path}")
    pairs = [item.partition("=")[::2] for item in options.grpc_channel_arguments.split(",") if item]
    arguments = {key: int(value) if value.removeprefix("-").isdecimal() else value for key, value in pairs}
    return Grpc(tuple(addresses), tls, arguments, options.enable_serialization_as_tensor_content)
