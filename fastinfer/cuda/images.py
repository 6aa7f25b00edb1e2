"""A kernel's machine code, from the disk cache if it is there."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path

from fastinfer.cpu.cache import cached
from fastinfer.cuda.source import KernelSource
from fastinfer.errors import DeviceError
from fastinfer.util import debug

_PACKAGES = (
    "numba-cuda",
    "numba-cuda-mlir",
    "cuda-bindings",
    "nvidia-nvvm",
    "nvidia-nvjitlink",
    "nvidia-cuda-nvcc-cu12",
    "nvidia-nvjitlink-cu12",
)


@lru_cache(maxsize=256)
def image_of(source: KernelSource, capability: tuple[int, int]) -> tuple[str, bytes]:
    """The kernel's name, and its code."""

    def build() -> bytes:
        from fastinfer.cuda.codegen import compiled

        try:
            name, image = compiled(source, capability)
        except DeviceError:
            raise
        except Exception as error:  # Numba, NVVM and the linker each have errors of their own
            raise DeviceError(f"a kernel could not be compiled for the GPU: {error}") from error
        return name.encode() + b"\n" + image

    is_watched = debug.wants("ir") or debug.wants("asm")
    entry = build() if is_watched else cached(repr((_compiler(), capability, source)), build)
    name, _, image = entry.partition(b"\n")
    return name.decode(), image


@cache
def _compiler() -> tuple[str, dict[str, str]]:
    """What the cache does not know of the compiler: this folder's source, and NVIDIA's packages."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return hashlib.sha256(code).hexdigest(), versions
