"""Shapes that would leave most lanes idle: few filters, images one pixel wide, and inner axes."""

import numpy as np
import pytest
from native import Sketch, every_isa

from fastinfer.cpu.primitives import Tiled
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import Tensor


def conv(s, x, window, filters, groups=1, strides=(1, 1)):
    kernel = s.weight(*window, x.shape[-1] // groups, filters, dtype=x.dtype)
    sizes = [(n - w) // step + 1 for n, w, step in zip(x.shape[1:3], window, strides, strict=True)]
    x = ops.require(x, x.shape[1], ">=", window[0], "too small")
    y = Tensor(p.Conv(strides, (1, 1), groups), (x, kernel), (dims.BATCH, *sizes, filters), x.dtype)
    return y + s.weight(filters, dtype=x.dtype)


def cores(s, backend, y):
    return [launch.kernel.op.core for launch in s.compile(backend, y).plan.launches()]


@every_isa
@pytest.mark.parametrize(
    ("channels", "window", "filters", "dtype"),
    [
        (32, (8, 8), 1, "float32"),
        (24, (5, 5), 3, "float32"),
        (1, (2, 32), 2, "float32"),
        (8, (4, 4), 1, "float64"),
    ],
)
def test_few_filters(backend, channels, window, filters, dtype):
    s = Sketch()
    y = ops.tanh(conv(s, s.input("height", 37, channels, dtype=dtype), window, filters, strides=(2, 1)))
    s.check(backend, [y], {"n": 1, "height": 8}, {"n": 2, "height": 13})
    assert any(isinstance(x, Tiled) and x.fold > 1 for x in cores(s, backend, y))


@every_isa
@pytest.mark.parametrize("columns", [1, 6, 8, 10, 24, 36, 100])
def test_columns_that_fill_no_whole_vectors(backend, columns):
    s = Sketch()
    y = (
        ops.matmul(s.input("steps", 256), s.weight(256, columns))
        + s.weight(columns)
        + s.input("steps", columns)
    )
    s.check(backend, [y], {"n": 1, "steps": 1}, {"n": 3, "steps": 29})


@every_isa
@pytest.mark.parametrize(("depth", "units"), [(64, 1), (36, 1), (200, 2)])
def test_the_narrow_head_of_a_dense_network(backend, depth, units):
    s = Sketch()
    y = ops.sigmoid(ops.matmul(ops.maximum(s.input(depth), 0), s.weight(depth, units)) + s.weight(units))
    s.check(backend, [y], {"n": 1}, {"n": 2}, {"n": 31}, {"n": 70})
    assert any(isinstance(x, Tiled) and x.fold > 1 for x in cores(s, backend, y))


def test_nan_stays_in_its_windows():
    s = Sketch()
    y = conv(s, s.input(9, 9, 16), (4, 4), 1)
    [x] = s.random_inputs(n=1)
    x[0, 0, 5, 3] = np.nan
    s.check(None, [y], [x])


@every_isa
def test_separable_blocks_on_an_image_one_pixel_wide(backend):
    s = Sketch()
    wide = ops.maximum(conv(s, s.input(45, 1, 24), (1, 1), 48), 0)
    s.check(backend, [conv(s, wide, (9, 1), 48, groups=48, strides=(2, 1))], {"n": 2})


@every_isa
def test_softmax_and_normalization_along_an_inner_axis(backend):
    s = Sketch()
    x = s.input("steps", 19)
    y = ops.softmax(ops.standardize(x + 100, [1], 1e-3) * s.weight(19), [1])
    s.check(backend, [y], {"n": 2, "steps": 40}, tolerance=3e-5)
    assert not any(isinstance(core, p.RowWise) for core in cores(s, backend, y))
