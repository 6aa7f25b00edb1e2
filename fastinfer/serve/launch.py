"""Checks what can be checked before any worker runs, and starts the workers."""

from __future__ import annotations

import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from fastinfer.errors import FastInferError
from fastinfer.loading.user_modules import require_present
from fastinfer.serve.folders import is_one_model, stamp_of
from fastinfer.serve.loader import load_version
from fastinfer.serve.ports import tls_context
from fastinfer.serve.settings import Settings
from fastinfer.serve.status import log
from fastinfer.serve.supervisor import Supervisor
from fastinfer.serve.tracer import Tracer
from fastinfer.serve.worker import work


def serve(settings: Settings, read_again: Callable[[], Settings], workers: int) -> None:
    """Runs the server until SIGTERM or Ctrl-C. On SIGHUP, the settings are those of `read_again`."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the supervisor takes it
    _check(settings)
    with TemporaryDirectory(prefix="fastinfer-") as name:
        folder, tracer = Path(name), Tracer(Path(name))
        for source in settings.models:  # a folder may yet get a good version, but a bad file is just an error
            if is_one_model(source.path):
                stamp = stamp_of(source.path, source.loading.weights)
                load_version(source, 1, source.path, stamp, settings, tracer)

        def reload() -> Settings | None:
            try:
                _check(fresh := read_again())
            except (FastInferError, OSError) as error:
                log.error("SIGHUP: all stays as it is: %s", error)
                return None
            log.info("SIGHUP: reading the models' folders and the configuration again")
            tracer.forget_failures()
            return fresh

        Supervisor(partial(work, folder), settings, workers).run(reload)


def _check(settings: Settings) -> None:
    tls_context(settings.http)
    for name in (name for source in settings.models for name in source.loading.custom_objects):
        require_present(name)
