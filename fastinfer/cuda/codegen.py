"""From a kernel's source to its machine code. A load from the cache never imports this."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from fastinfer.cuda import rowwise, tiled
from fastinfer.cuda.device import is_simulated
from fastinfer.cuda.dialect import cuda, device_function, ptx_of, strided
from fastinfer.cuda.formulas import with_exact_remainders
from fastinfer.cuda.source import FunctionKind, KernelSource
from fastinfer.errors import DeviceError
from fastinfer.graph import primitives as p
from fastinfer.kernels import assemble, toolkit
from fastinfer.kernels.bodies import unraveller
from fastinfer.kernels.epilogue import epilogue_function
from fastinfer.util import debug

_BY_BLOCK: dict[type, Callable[..., Any]] = {p.Softmax: rowwise.softmax, p.Standardize: rowwise.standardize}


def python_function(source: KernelSource) -> Callable[..., None]:
    debug.dump("ir", "cuda kernel", source.text)
    namespace: dict[str, Any] = {"cuda": cuda, "np": np, "strided": strided, "__name__": __name__}
    namespace |= {f"function{i}": _function(*each) for i, each in enumerate(source.template.functions)}
    exec(source.text, namespace)
    kernel: Callable[..., None] = namespace["kernel"]
    return kernel


@lru_cache(maxsize=1024)  # so that Numba compiles it once for all kernels
def _function(kind: FunctionKind, settings: tuple[Any, ...]) -> Any:
    """The text among the settings is only a key: unlike the formula, it tells -0.0 from 0.0."""
    match kind, settings:
        case "unravel", (rank,):
            return unraveller(device_function, rank)
        case "plain", (op, arrays, _):
            return device_function(assemble(op, toolkit(_exact(op), arrays, device_function)))
        case "rowwise", (op, arrays, _, threads):
            return _BY_BLOCK[type(op.core)](op.core, toolkit(_exact(op), arrays, device_function), threads)
        case "tiled", (op, text, dtype, *sizes):
            return tiled.product(_epilogue(op, text), np.dtype(dtype).type, *sizes)
    raise NotImplementedError(kind)


@lru_cache(maxsize=1024)
def _epilogue(op: p.Fused, text: str) -> Any:
    return device_function(epilogue_function(_exact(op)))


def _exact(op: p.Fused) -> p.Fused:
    return op if is_simulated() else replace(op, formula=with_exact_remainders(op.formula))


def compiled(source: KernelSource, capability: tuple[int, int]) -> tuple[str, bytes]:
    """The kernel's name, and an image for `cuModuleLoadData`. Numba needs a current context for it."""
    known = _known_capabilities()
    if capability < known[0]:
        raise DeviceError(
            "this GPU has compute capability {}.{}, and the installed CUDA compiler needs at least {}.{}. "
            "The one of 'fastinfer[cuda12]' takes older GPUs than that of 'fastinfer[cuda13]'".format(
                *capability, *known[0]
            )
        )
    name, ptx = to_ptx(source, max(x for x in known if x <= capability))
    # A driver cannot read PTX from a newer compiler. But that of a GPU which the compiler does not know can.
    return name, _assembled(ptx, capability) if capability in known else ptx.encode() + b"\0"


def to_ptx(source: KernelSource, capability: tuple[int, int]) -> tuple[str, str]:
    ptx = ptx_of(python_function(source), source.template.dtypes, len(source.arguments), capability)
    debug.dump("asm", "cuda kernel", ptx)
    ((name, parameters),) = re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", ptx)
    # The driver reads as many arguments as the code declares, whatever it has been given.
    if re.findall(r"\.param\s+\.[a-z](\d+)", parameters) != ["64"] * len(source.parameters):
        raise DeviceError(f"this version of the compiler passes arguments in an unknown way: {parameters}")
    return name, ptx


def _known_capabilities() -> list[tuple[int, int]]:
    from cuda.bindings import nvrtc

    return sorted(divmod(number, 10) for number in nvrtc.nvrtcGetSupportedArchs()[1])


def _assembled(ptx: str, capability: tuple[int, int]) -> bytes:
    from cuda.bindings import nvjitlink

    linker, text = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)]), ptx.encode()
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        image = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, image)
    finally:
        nvjitlink.destroy(linker)
    return bytes(image)
