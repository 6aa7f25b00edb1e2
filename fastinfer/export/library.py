"""A model as a C header, an object file and two libraries, which need no Python."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from fastinfer.compiler import Build
from fastinfer.cpu.plan import Plan
from fastinfer.errors import InputError, UnsupportedError
from fastinfer.export.header import header
from fastinfer.export.interface import Interface
from fastinfer.export.linking import default_compiler, link
from fastinfer.export.targets import export_target
from fastinfer.export.wrapper import object_code
from fastinfer.lowering.lower import Lowered
from fastinfer.runtime.compiled import Array


def export(
    lowered: Lowered,
    build: Build,
    weights: Sequence[Array],
    folder: Path,
    name: str,
    target: str | None,
    cpu: str | None,
    compiler: str | None,
) -> list[Path]:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name)):
        raise InputError(f"the name must be an identifier of C that starts with a letter, not {name!r}")
    if lowered.prepare:
        raise UnsupportedError("the model reads text or hashes its inputs, which only Python does")
    machine = export_target(target, cpu)
    plan = Build.of(build.graph, weights, build.options, build.samples, machine).plan
    assert isinstance(plan, Plan)
    interface = Interface.of(name, plan, lowered)

    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as drafts:  # so that a failure leaves an earlier export whole
        Path(drafts, f"{name}.h").write_text(header(interface, machine), encoding="ascii")
        Path(drafts, f"{name}.o").write_bytes(object_code(interface, plan.packed_weights(weights)))
        if compiler := compiler or default_compiler(machine):
            link(compiler, Path(drafts), name)
        else:
            warnings.warn("no C compiler for this target was found, so there are no libraries", stacklevel=3)
            for stale in (f"lib{name}.a", f"lib{name}.so"):
                (folder / stale).unlink(missing_ok=True)
        return [path.replace(folder / path.name) for path in sorted(Path(drafts).iterdir())]
