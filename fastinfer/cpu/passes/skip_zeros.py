"""Which products look for zeros in their input, to skip the weights that those would multiply."""

from __future__ import annotations

import math
from dataclasses import replace

from fastinfer.cpu.target import Target
from fastinfer.cpu.tuned.matmul import Tiled
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.formula import Formula
from fastinfer.graph.tensor import Tensor
from fastinfer.passes import Guards
from fastinfer.util import debug

_MIN_CHANNELS = 32
_DEEPEST_LIST = 16384  # one row lists its positions on the stack
_MIN_COLUMNS = 48  # with fewer, a step costs no more than finding out that it can be skipped
_MIN_COLUMNS_FOR_MANY = 64  # with fewer, each step of a row waits for the one before
_LARGE = 1 << 16  # weights; with fewer, it does not pay to look for zeros in the model's inputs


def with_zero_skipping(core: Tiled, x: Tensor, weights: Tensor, guards: Guards, target: Target) -> Tiled:
    """`core` multiplies `x` by these weights of a dense layer or a convolution."""
    if debug.skips("skip_zeros") or core.batch_axes or not (weights.is_static and weights.is_float):
        return core
    *window, channels, columns = map(dims.fixed, weights.shape)
    source = _origin(x).op
    is_rectified = isinstance(source, p.Fused) and _rectifies(source.formula)
    is_large_input = isinstance(source, p.Input) and math.prod(window) * channels * columns >= _LARGE
    if channels < _MIN_CHANNELS or columns < _MIN_COLUMNS or not (is_rectified or is_large_input):
        return core
    in_one = x.shape[:-1] == (dims.BATCH,) and channels <= _DEEPEST_LIST
    # The blocks fit AVX2's vectors to a cache of 32 KB. With AVX-512's, tiles are as quick.
    in_many = target.isa == "avx2" and x.dtype == "float32" and columns >= _MIN_COLUMNS_FOR_MANY
    # Zero times infinity is NaN, so only finite weights may be skipped.
    if not ((in_one or in_many) and guards.assume(abs(weights) < math.inf)):
        return core
    return replace(core, one_row_skips_zeros=in_one, many_rows_skip_zeros=in_many)


def _origin(x: Tensor) -> Tensor:
    """What `x` is made of, ahead of layouts, rounding and max-pooling, which keep many of its zeros."""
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
    """Whether it ends in a ReLU, with a ceiling or without."""
    last = formula.terms[-1]
    if last.function == "minimum":
        last = formula.terms[last.arguments[0]]
    if last.function != "maximum":
        return False
    bound = formula.terms[last.arguments[1]]
    return (bound.function, bound.value) == ("constant", 0)
