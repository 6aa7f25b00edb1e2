"""Has products look for zeros in their input, and skip the weights that those would multiply."""

from __future__ import annotations

import math
from dataclasses import replace

from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.primitives import Tiled
from fastinfer.cpu.target import Target
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.formula import Formula
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.passes import Guards

_MIN_CHANNELS = 32
_DEEPEST_LIST = 16384  # one row lists its positions on the stack
_MIN_COLUMNS = 48  # with fewer, a step costs no more than finding out that it can be skipped
_MIN_VECTORS = 8  # of a row among many; with fewer, each step waits for the one before
_LARGE = 1 << 16  # weights; with fewer, it does not pay to look for zeros in the model's inputs


def skip_zeros(graph: Graph, guards: Guards, cpu: CpuOptions) -> Graph:
    def rule(y: Tensor, _: Tensor) -> Tensor | None:
        if not (isinstance(y.op, p.Fused) and isinstance(y.op.core, Tiled)):
            return None
        return replace(y, op=replace(y.op, core=_skipping(y, y.op.core, guards, cpu.target)))

    return graph.rebuild(rule)


def _skipping(y: Tensor, core: Tiled, guards: Guards, target: Target) -> Tiled:
    x, panels = y.inputs[:2]
    if (
        core.batch_axes
        or core.fold > 1
        or not panels.is_static
        or not (panels.is_float or core.words == "bfloat16")
    ):
        return core
    *window, channels, columns = map(dims.fixed, (*x.shape[-core.depth_axes :], y.shape[-1]))
    source = _origin(x).op
    is_rectified = isinstance(source, p.Fused) and _rectifies(source.formula)
    is_large_input = isinstance(source, p.Input) and math.prod(window) * channels * columns >= _LARGE
    if channels < _MIN_CHANNELS or columns < _MIN_COLUMNS or not (is_rectified or is_large_input):
        return core
    in_one = x.shape[:-1] == (dims.BATCH,) and channels <= _DEEPEST_LIST
    is_wide = columns >= _MIN_VECTORS * target.lanes("float32")
    # With AVX-512, the many kernels of an image network would gain 6% and take half as long again to compile.
    suits_cpu = target.isa == "avx2" or (target.isa == "avx512" and y.rank < 4)
    in_many = suits_cpu and x.dtype == "float32" and is_wide
    # Zero times infinity is NaN, so only finite weights may be skipped.
    if not ((in_one or in_many) and all(guards.assume(abs(w) < math.inf) for w in _sources(panels))):
        return core
    return replace(core, one_row_skips_zeros=in_one, many_rows_skip_zeros=in_many)


def _sources(x: Tensor) -> list[Tensor]:
    """The arrays that packing has rearranged into `x`. They are quicker to test than to pack."""
    is_rearranged = isinstance(x.op, p.View | p.Reshape | p.Concat) or not x.is_float  # bfloat16 is in words
    if is_rearranged or (isinstance(x.op, p.Pad) and x.op.value == 0):
        return [source for y in x.inputs for source in _sources(y)]
    return [x]


def _origin(x: Tensor) -> Tensor:
    """The tensor behind `x`, ahead of layouts, rounding and max-pooling, which keep many of its zeros."""
    while True:
        match x.op:
            case p.Fused(p.Reduce("max"), _, formula) if formula.is_identity:
                x = x.inputs[0]
            case p.Fused(None, _, formula) if formula.terms[-1].function == "to_bfloat16":
                x = x.inputs[0]
            case p.Reshape() | p.View() | p.Pad() | p.Concat():
                x = x.inputs[0]
            case _:
                return x


def _rectifies(formula: Formula) -> bool:
    """Whether it ends in a ReLU, with a ceiling or without, or in a choice of zero, as its gradient does."""
    last = formula.terms[-1]
    if last.function == "minimum":
        last = formula.terms[last.arguments[0]]
    if last.function not in ("maximum", "where"):
        return False
    bound = formula.terms[last.arguments[-1]]
    return (bound.function, bound.value) == ("constant", 0)
