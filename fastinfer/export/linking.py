"""Makes the libraries with the system's tools."""

from __future__ import annotations

import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from fastinfer.cpu.target import Target, host_target
from fastinfer.errors import DeviceError


def default_compiler(target: Target) -> str | None:
    is_native = (target.isa == "neon") == (host_target().isa == "neon")
    names = ["cc", "gcc", "clang"] if is_native else [f"{target.triple.replace('-unknown', '')}-gcc"]
    return next(filter(shutil.which, names), None)


def link(compiler: str | Path, folder: Path, name: str) -> None:
    command, code = _command(compiler), str(folder / f"{name}.o")
    _run([*command, "-shared", "-o", str(folder / f"lib{name}.so"), code, "-lm"])
    archiver = _run([*command, "-print-prog-name=ar"]).strip()
    _run([archiver, "rcs", str(folder / f"lib{name}.a"), code])


def _command(compiler: str | Path) -> list[str]:
    """The compiler's command line. Text may have flags, but a path is only a path, also if it has spaces."""
    with suppress(ValueError):
        if words := shlex.split(compiler) if isinstance(compiler, str) else [str(compiler)]:
            return words
    raise DeviceError(f"cc must be a command, not {compiler!r}")


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise DeviceError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise DeviceError(f"{command[0]} could not make the libraries: {done.stderr.strip()[-500:]}")
    return done.stdout
