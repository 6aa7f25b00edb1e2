"""A model as a C header, an object file and two libraries, which need no Python."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

from fastinfer.compiler import Build
from fastinfer.errors import UnsupportedError
from fastinfer.export.header import header
from fastinfer.export.interface import Interface
from fastinfer.export.linking import GET_ZIG, Compiler
from fastinfer.export.portable import fixed_source, portable_source
from fastinfer.export.request import Export
from fastinfer.export.wrapper import object_code
from fastinfer.lowering.lower import Lowered
from fastinfer.runtime.compiled import Array


def write_library(export: Export, lowered: Lowered, build: Build, weights: Sequence[Array]) -> list[Path]:
    if lowered.prepare:
        raise UnsupportedError(
            "the model reads text or hashes its inputs, which only Python does: export it as a wheel"
        )
    name, system, plans = export.name, export.system, export.plans(build, weights)
    source = portable_source(plans, weights) if len(plans) > 1 else fixed_source(plans[0], weights)
    interface = Interface.of(name, plans, lowered)

    with export.drafts() as drafts:
        (drafts / f"{name}.h").write_text(header(interface, system, source.failures), encoding="ascii")
        (drafts / system.object_file(name)).write_bytes(object_code(interface, source))
        if compiler := export.compiler or Compiler.installed(system) or Compiler.zig(system):
            compiler.link_libraries(drafts, name)
        else:
            warnings.warn(f"there are no libraries, since no C compiler was found. {GET_ZIG}", stacklevel=4)
            for stale in (system.archive(name), system.shared_library(name)):
                (export.folder / stale).unlink(missing_ok=True)
        return [path.replace(export.folder / path.name) for path in sorted(drafts.iterdir())]
