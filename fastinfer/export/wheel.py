"""A model as a wheel that needs only NumPy.

Its package has `__init__.py`, whose `predict` asks the library first; the library, with the model's code and
weights; a pickle of an `api.standalone.Standalone`, for the calls that the library declines; and in
`_fastinfer/`, the part of fastinfer's source that these need.
"""

from __future__ import annotations

import base64
import hashlib
import keyword
import re
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fastinfer import __version__
from fastinfer.compiler import Build
from fastinfer.cpu.llvm import build_object
from fastinfer.errors import DeviceError, InputError
from fastinfer.export.bundle import Bundle
from fastinfer.export.front import IMPORTS, Description, front
from fastinfer.export.linking import CSRC, GET_ZIG, Compiler
from fastinfer.export.portable import Source, portable_source
from fastinfer.export.request import Export
from fastinfer.runtime.compiled import Array, Compiled

_SOURCES = ("export/wheel.c", "batch.c", "convert.c", "pool.c")
_FLAGS = {"linux": ["-s", "-pthread"], "macos": ["-mmacosx-version-min=11.0"], "windows": ["-s"]}
_TAKEN_NAMES = {*sys.stdlib_module_names, "numpy", "fastinfer"}
_NUMBER = r"(0|[1-9]\d*)"
_VERSION = rf"{_NUMBER}(\.{_NUMBER})*((a|b|rc){_NUMBER})?(\.post{_NUMBER})?(\.dev{_NUMBER})?(\+[a-z0-9]+)?"
_WHEEL = "Wheel-Version: 1.0\nGenerator: fastinfer\nRoot-Is-Purelib: false\nTag: {tag}\n"
_METADATA = """\
Metadata-Version: 2.1
Name: {name}
Version: {version}
Summary: A Keras model, compiled by fastinfer {own}
Requires-Python: >=3.11
Requires-Dist: numpy>=2.0,<3
"""


def write_wheel(
    export: Export,
    version: str | None,
    build: Build,
    weights: Sequence[Array],
    describe: Callable[[Compiled], Description],
) -> Path:
    name, system = export.name, export.system
    if keyword.iskeyword(name) or name.endswith("_") or name.lower() in _TAKEN_NAMES:
        raise InputError(f"a package cannot be called {name!r}: choose another name")
    if version is not None and not re.fullmatch(_VERSION, str(version), re.ASCII):
        raise InputError(f"the version must be one such as 1.2 or 2.0rc1, not {version!r}")
    if not (compiler := export.compiler or Compiler.zig(system) or Compiler.installed(system)):
        raise DeviceError(f"a wheel needs a C compiler for {system.name}: {GET_ZIG}")
    # What another compiler links may need this machine's release of the C library.
    tag = system.wheel_tag if compiler.is_zig or system.kernel != "linux" else f"linux_{system.architecture}"

    plans = export.plans(build, weights)
    source, best = portable_source(plans, weights), plans[0]
    signature = best.graph.signature(best.block_rows is not None)
    in_library: Any = None  # the code and the weights
    compiled = Compiled(
        signature, in_library, in_library, best.symbols, best.block_rows or 1, source.failures
    )
    description, library = describe(compiled), system.shared_library(name)
    files = _python_files(description)
    files["__init__.py"] = front(description, compiled, build.options, library).encode()
    with export.drafts() as drafts:
        files[library] = _library(source, compiler, drafts, name)
        project = re.sub("_+", "_", name.lower())
        # pip does not install a wheel of the version that it has, so other weights must make another version.
        numbered = version or f"0+m{hashlib.sha256(b''.join(files.values())).hexdigest()[:10]}"
        draft = drafts / f"{project}-{numbered}-py3-none-{tag}.whl"
        _pack(draft, {f"{name}/{path}": data for path, data in files.items()})
        path = draft.replace(export.folder / draft.name)
    if not version:
        for earlier in {*export.folder.glob(f"{project}-0+m{'[0-9a-f]' * 10}-py3-none-{tag}.whl")} - {path}:
            earlier.unlink()
    return path


def _python_files(description: Description) -> dict[str, bytes]:
    bundle = Bundle()
    for module, names in IMPORTS.items():
        for name in names:
            bundle.add(f"fastinfer.{module}", name)
    files = {"model.pickle": bundle.pickled(description.standalone), "py.typed": b""}
    return files | {f"_fastinfer/{path}": text.encode() for path, text in sorted(bundle.files().items())}


def _library(source: Source, compiler: Compiler, folder: Path, name: str) -> bytes:
    module, system = source.module, compiler.system
    code = build_object(str(module), source.libraries, module.target, ["ready", "sizes", "run"], hidden=True)
    (folder / system.object_file(name)).write_bytes(code)
    flags = ["-O3", "-g0", "-fPIC", "-fvisibility=hidden", *_FLAGS[system.kernel]]
    compiler.link_shared(folder, name, *flags, *(CSRC / each for each in _SOURCES))
    return (folder / system.shared_library(name)).read_bytes()


def _pack(path: Path, files: dict[str, bytes]) -> None:
    project, version, tag = path.stem.split("-", 2)
    info = f"{project}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": _METADATA.format(name=project, version=version, own=__version__).encode(),
        f"{info}/WHEEL": _WHEEL.format(tag=tag).encode(),
    }
    digests = {name: base64.urlsafe_b64encode(hashlib.sha256(data).digest()) for name, data in files.items()}
    record = [f"{name},sha256={digests[name].decode().rstrip('=')},{len(files[name])}\n" for name in files]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)  # dated 1980, so that equal models make equal wheels
            member.external_attr = 0o100644 << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
