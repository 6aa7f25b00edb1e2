"""Traces the user's code once for all workers, in a process that ends afterwards.

So neither the supervisor nor a worker imports TensorFlow. The first worker to need a version starts that
process, and the others wait for the pickle that it leaves in the server's private folder.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastinfer import pickling
from fastinfer.errors import FastInferError
from fastinfer.loading.spec import Loaded, ModelSpec
from fastinfer.serve.folders import Stamp
from fastinfer.serve.status import log

_FAILURE_SECONDS = 50  # for which one failure answers all workers. They try again after a minute
_TIMEOUT_SECONDS = 3600  # code that hangs would keep every later version from loading


class Tracer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, name: str, version: int, stamp: Stamp, spec: ModelSpec, options: dict[str, Any]) -> Loaded:
        self._require_private()
        result = self._folder / f"{_digest(name, version)}-{_digest(stamp, spec)}.pickle"
        outcome = _read(result)
        if outcome is None:
            with (self._folder / "tracer.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if (outcome := _read(result)) is None:
                    self.discard(name, version)
                    log.info("Tracing version %d of %r", version, name)
                    _trace_in_a_process(spec, options, result)
                    outcome = _read(result) or "its trace failed while the server was being reloaded"
        if isinstance(outcome, str):
            raise FastInferError(outcome)
        contents, specs, replacements = outcome
        if replacements:  # these run as the model is lowered, so they are needed here
            objects = spec.objects()
            contents["options"]["custom_objects"] |= {key: objects[key] for key in replacements}
        contents["options"] |= options
        return Loaded(pickling.restore(pickling.VERSION, contents), specs)

    def discard(self, name: str, version: int) -> None:
        for file in self._folder.glob(f"{_digest(name, version)}-*"):
            file.unlink(missing_ok=True)

    def forget_failures(self) -> None:
        for file in self._folder.glob("*.failure"):
            file.unlink(missing_ok=True)

    def _require_private(self) -> None:
        """A cleaner of temporary files may have removed the folder, and another user taken its name."""
        self._folder.mkdir(0o700, exist_ok=True)
        status = self._folder.lstat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise FastInferError(
                f"{self._folder} is no longer this user's alone, so no trace is read from it"
            )


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _read(result: Path) -> Any:
    """What `_trace` gave, or the message of a recent failure, or None."""
    with suppress(FileNotFoundError):
        return pickle.loads(result.read_bytes())
    with suppress(FileNotFoundError):
        failure = result.with_suffix(".failure")
        if time.time() - failure.stat().st_mtime < _FAILURE_SECONDS:
            return pickle.loads(failure.read_bytes())
    return None


def _write(result: Path, outcome: object) -> None:
    with (draft := result.with_name("draft")).open("wb") as file:
        pickle.dump(outcome, file, pickle.HIGHEST_PROTOCOL)
    draft.replace(result.with_suffix(".failure") if isinstance(outcome, str) else result)


def _trace_in_a_process(spec: ModelSpec, options: dict[str, Any], result: Path) -> None:
    on_cpu = {"device": "cpu", "threads": 1}  # the workers put their own back
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "-1"}
    command, job = [sys.executable, "-P", "-m", __name__], pickle.dumps((spec, options | on_cpu, result))
    try:
        status = subprocess.run(command, input=job, env=environment, timeout=_TIMEOUT_SECONDS).returncode
        problem = f"ended with status {status}"
    except subprocess.TimeoutExpired:
        problem = f"did not end in {_TIMEOUT_SECONDS} s"
    if not (result.exists() or result.with_suffix(".failure").exists()):
        _write(result, f"the process that traces the model's code {problem}")


def _trace(spec: ModelSpec, options: dict[str, Any]) -> object:
    """Data alone: the functions that stand in for layers go by their names."""
    try:
        loaded = spec.load(**options)
    except (FastInferError, OSError) as error:
        return str(error)
    contents = pickling.contents_of(loaded.model)
    functions = contents["options"]["custom_objects"]
    replacements = [name for name, function in functions.items() if function is not None]
    functions |= dict.fromkeys(replacements)
    return contents, loaded.specs, replacements


if __name__ == "__main__":
    job_spec, job_options, job_result = pickle.load(sys.stdin.buffer)
    _write(job_result, _trace(job_spec, job_options))
    sys.stderr.flush()
    os._exit(0)  # threads that the user's code started must not keep the workers waiting
