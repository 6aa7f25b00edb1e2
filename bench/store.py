"""The folder in which built models and their conversions are kept from one run to the next."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from bench.catalog import Entry
from bench.machine import versions
from fastinfer.compare import convert
from fastinfer.compare.case import Case
from fastinfer.compare.process import environment

PROJECT = Path(__file__).parent.parent


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastinfer-bench"


def keep_bytecode() -> None:
    """Let child processes store bytecode. Some installers write none, which doubles every import time."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(root() / "bytecode")


@cache
def _key() -> str:
    """Changes with anything that would change a stored file."""
    makers = [versions().get(name) for name in ("keras", "tf-keras", "tensorflow", "tf2onnx")]
    recipe = (Path(__file__).parent / "networks.py").read_text()
    return hashlib.sha256(repr((makers, recipe, convert.REVISION)).encode()).hexdigest()[:12]


def _folder(entry: Entry) -> Path:
    return root() / _key() / (entry.network or entry.name)


def build_missing(entries: Iterable[Entry]) -> None:
    """All in one process, since importing Keras takes longer than building most of them."""
    missing = {str(folder) for folder in map(_folder, entries) if not (folder / "operations.txt").exists()}
    if missing:
        command = [sys.executable, "-m", "bench.networks", *sorted(missing)]
        built = subprocess.run(command, cwd=PROJECT, env=environment(1), capture_output=True, text=True)
        if built.returncode:
            sys.exit(f"Keras could not build the models:\n{built.stderr}")


def case(entry: Entry, batch: int) -> Case:
    build_missing([entry])
    folder = _folder(entry)
    return Case.of(folder / "model.keras", batch, folder, entry.fed_as)


def operations_per_row(entry: Entry) -> int:
    build_missing([entry])
    return int((_folder(entry) / "operations.txt").read_text())
