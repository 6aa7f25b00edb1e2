"""The folder in which built models and their conversions are kept from one run to the next."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from bench.catalog import Entry
from bench.machine import versions
from fastinfer.compare import convert
from fastinfer.compare.case import Case
from fastinfer.compare.process import environment
from fastinfer.graph import dims
from fastinfer.graph.graph import Graph
from fastinfer.loading.spec import ModelSpec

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
    recipe = [x.read_bytes() for x in sorted(PROJECT.glob("bench/networks/*.py"))]
    return hashlib.sha256(repr((makers, recipe, convert.REVISION)).encode()).hexdigest()[:12]


def _folder(entry: Entry) -> Path:
    name = hashlib.sha256(entry.file.read_bytes()).hexdigest()[:16] if entry.file else entry.network
    return root() / _key() / (name or entry.name)


def build_missing(entries: Iterable[Entry]) -> None:
    """All in one process, since importing Keras takes longer than building most of them."""
    folders = {_folder(entry) for entry in entries if not entry.file}
    missing = {str(folder) for folder in folders if not (folder / "model.keras").exists()}
    if missing:
        command = [sys.executable, "-m", "bench.networks", *sorted(missing)]
        built = subprocess.run(command, cwd=PROJECT, env=environment(1), capture_output=True, text=True)
        if built.returncode:
            sys.exit(f"Keras could not build the models:\n{built.stderr}")


def case(entry: Entry, batch: int) -> Case:
    build_missing([entry])
    folder = _folder(entry)
    folder.mkdir(parents=True, exist_ok=True)
    if entry.group != "traced":
        return Case.of(entry.file or folder / "model.keras", batch, folder, entry.fed_as)
    spec = ModelSpec(folder / "model.keras", custom_objects=(str(PROJECT / "bench/networks/traced.py"),))
    return replace(Case.of_loaded(spec, spec.load(), batch), folder=folder)


def operations(case: Case) -> int:
    """Two for each multiply-add of the matrix products and convolutions of one call, as they are defined."""
    stored = case.file("operations.txt")
    if not stored.exists():
        stored.write_text(str(count_operations(case.load()._built.lowered.graph, case.shapes)))
    return int(stored.read_text())


def count_operations(graph: Graph, shapes: Sequence[Sequence[int]]) -> int:
    declared = (str(size) for x in graph.inputs for size in x.shape)
    sizes = dict(zip(declared, (size for shape in shapes for size in shape), strict=True))
    multiply_adds = sum(
        dims.size(x.shape)
        * x.op.depth(x.shape, [y.shape for y in x.inputs])
        * (x.loop.count if x.loop else 1)
        for x in graph.tensors()
        if not x.is_static
    )
    return 2 * int(dims.evaluate(multiply_adds, sizes))
