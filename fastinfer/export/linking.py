"""Makes libraries of an object file, with the system's C compiler or with Zig's."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from fastinfer.errors import DeviceError
from fastinfer.export.targets import System, host_system
from fastinfer.util.record import Record

GET_ZIG = "pip install 'fastinfer[export]' brings one for every target"
_HERE = Path(__file__).resolve().parent
CSRC = _HERE / "csrc" if (_HERE / "csrc").is_dir() else _HERE.parents[1] / "csrc"  # the latter in a checkout
_ZIG = (sys.executable, "-m", "ziglang")


class Compiler(Record):
    system: System
    command: Sequence[str]

    @staticmethod
    def named(system: System, cc: str | Path) -> Compiler:
        """Text may have flags, but a path is only a path, also if it has spaces."""
        if not isinstance(cc, str) or Path(cc).is_file():
            return Compiler(system, [str(cc)])
        with suppress(ValueError):
            if words := shlex.split(cc.replace(os.sep, "/")):
                return Compiler(system, words)
        raise DeviceError(f"cc must be a command, not {cc!r}")

    @staticmethod
    def installed(system: System) -> Compiler | None:
        across = {"windows": "x86_64-w64-mingw32"}.get(system.kernel, system.name)
        names = ["cc", "gcc", "clang"] if system == host_system() else []
        found = next(filter(shutil.which, [*names * (system.kernel != "windows"), f"{across}-gcc"]), None)
        return Compiler(system, [found]) if found else None

    @staticmethod
    def zig(system: System) -> Compiler | None:
        if not ((package := find_spec("ziglang")) and package.origin):
            return None
        command = [*_ZIG, "cc", "-target", system.name + system.oldest, "-O3", "-g0"]
        if system.kernel == "windows":  # without MinGW's libraries, which Zig would first have to compile
            headers = Path(package.origin).with_name("lib") / "libc/include/any-windows-any"
            command += ["-nostdlib", "-D_UCRT", "-isystem", str(headers), str(CSRC / "export/dll_start.c")]
            command += ["-lkernel32", "-lucrtbase"]
        return Compiler(system, command)

    @property
    def is_zig(self) -> bool:
        return tuple(self.command[: len(_ZIG)]) == _ZIG

    def link_shared(self, folder: Path, name: str, *more: str | Path) -> None:
        """Links the object file `name` in `folder`, and any sources among `more`."""
        library, code = self.system.shared_library(name), folder / self.system.object_file(name)
        flags = {"linux": ["-lm"], "macos": [f"-Wl,-install_name,@rpath/{library}"], "windows": []}
        _run(*self.command, "-shared", "-o", folder / library, code, *more, *flags[self.system.kernel])

    def link_libraries(self, folder: Path, name: str) -> None:
        archive = folder / self.system.archive(name)
        if self.system.kernel == "windows":
            self.link_shared(folder, name, "-s", "-Xlinker", "--out-implib", "-Xlinker", archive)
            return
        self.link_shared(folder, name)
        if self.is_zig:
            archiver = [*_ZIG, "ar", f"--format={'darwin' if self.system.kernel == 'macos' else 'gnu'}"]
        else:
            archiver = [_run(*self.command, "-print-prog-name=ar").strip()]
        _run(*archiver, "rcs", archive, folder / self.system.object_file(name))


def _run(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise DeviceError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise DeviceError(f"{command[0]} could not make the libraries: {done.stderr.strip()[-500:]}")
    return done.stdout
