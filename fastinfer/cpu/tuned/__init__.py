"""The tuned CPU kernels. Each is a Python function that emits its loop nest in the vector language."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fastinfer.cpu.primitives import (
    Attend,
    CountNonFinite,
    Depthwise,
    Energies,
    ExpandDepthwise,
    Hadamard,
    InputTransform,
    OutputTransform,
    Sparse,
    Tiled,
    ToTiles,
)
from fastinfer.cpu.tuned.attention import attend
from fastinfer.cpu.tuned.context import KernelContext
from fastinfer.cpu.tuned.depthwise import depthwise
from fastinfer.cpu.tuned.elementwise import arange, elementwise, gather
from fastinfer.cpu.tuned.expand_depthwise import expand_depthwise
from fastinfer.cpu.tuned.hadamard import hadamard
from fastinfer.cpu.tuned.matmul import tiled
from fastinfer.cpu.tuned.reduce import reduce
from fastinfer.cpu.tuned.rowwise import softmax, standardize
from fastinfer.cpu.tuned.sparse import count_non_finite, sparse, to_tiles
from fastinfer.cpu.tuned.winograd import input_transform, output_transform
from fastinfer.cpu.tuned.winograd_repair import energies
from fastinfer.graph import primitives as p

# By the type of the kernel's core. Any other runs as its plain Numba kernel.
EMITTERS: dict[type, Callable[[KernelContext, Any], None]] = {
    type(None): lambda ctx, _: elementwise(ctx),
    p.Arange: arange,
    p.Gather: gather,
    p.Reduce: reduce,
    p.Softmax: softmax,
    p.Standardize: standardize,
    Tiled: tiled,
    Attend: attend,
    Hadamard: hadamard,
    ToTiles: to_tiles,
    CountNonFinite: count_non_finite,
    Sparse: sparse,
    Depthwise: depthwise,
    ExpandDepthwise: expand_depthwise,
    Energies: energies,
    InputTransform: input_transform,
    OutputTransform: output_transform,
}
