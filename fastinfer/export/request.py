"""What a caller asks of an export, whatever its format."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import rmtree

from fastinfer.compiler import Build
from fastinfer.cpu.plan import Plan
from fastinfer.errors import InputError
from fastinfer.export.linking import Compiler
from fastinfer.export.targets import System, export_targets, host_system, system_named
from fastinfer.runtime.compiled import Array
from fastinfer.util.record import Record


class Export(Record):
    folder: Path
    name: str
    system: System
    cpu: str | None
    compiler: Compiler | None  # if the caller named one

    @staticmethod
    def checked(
        folder: Path, name: str, target: str | None, cpu: str | None, cc: str | Path | None
    ) -> Export:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name)):
            raise InputError(f"the name must be an identifier of C that starts with a letter, not {name!r}")
        system = host_system() if target is None else system_named(target)
        return Export(folder, name, system, cpu, Compiler.named(system, cc) if cc else None)

    def plans(self, build: Build, weights: Sequence[Array]) -> list[Plan]:
        """A plan for each instruction set to carry, the best first."""
        targets = export_targets(self.system, self.cpu, build.options.precision)
        builds = (Build.of(build.graph, weights, build.options, build.samples, each) for each in targets)
        return [each.plan for each in builds if isinstance(each.plan, Plan)]

    @contextmanager
    def drafts(self) -> Iterator[Path]:
        """A folder to write into first, so that a failure leaves an earlier export whole."""
        # On Windows, the files of a `TemporaryDirectory` would stay unreadable to other users.
        drafts = self.folder.absolute() / f".{self.name}-{os.urandom(4).hex()}"
        drafts.mkdir(parents=True)
        try:
            yield drafts
        finally:
            with suppress(OSError):
                rmtree(drafts)
