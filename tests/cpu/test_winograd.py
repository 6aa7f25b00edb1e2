"""Extreme pixels leave the results outside their windows as exact as a direct convolution does."""

import itertools

import numpy as np
import pytest
from native import Sketch, assert_equal_within, every_isa

from fastinfer.cpu.primitives import OutputTransform
from fastinfer.graph import ops, oracle

LOWEST = float(np.finfo("float32").min)
NO_DATA = (-999, -9999, 1e6, 1e20, LOWEST, np.inf, np.nan)


def convolution(backend, sizes, channels, filters, units=1.0, bias=0.1, window=(3, 3), dilation=1):
    """The compiled layer, its exact result for an input, and the size of its tiles."""
    s = Sketch()
    kernel = s.rng.normal(0, (np.prod(window) * channels) ** -0.5, (*window, channels, filters))
    kernel, ones = kernel / np.reshape(units, (-1, 1)), (1,) * len(window)
    y = ops.conv(
        s.input(*sizes, channels), s.weight(*kernel.shape, value=kernel), ones, (dilation, *ones[1:]), "same"
    )
    y = y + s.weight(filters, value=s.rng.normal(0, bias, filters)) if bias else y
    compiled = s.compile(backend, y)
    (size,) = [
        x.kernel.op.core.tile
        for x in compiled.plan.launches()
        if isinstance(x.kernel.op.core, OutputTransform)
    ]
    return compiled, lambda x: oracle.run(s.graph(y), s.weights, [x])[0], size


@every_isa
@pytest.mark.parametrize(
    ("sizes", "shape", "channels", "tile"), [(("h", "w"), (22, 17), 37, 4), ((6, 6), (6, 6), 96, 2)]
)
def test_no_data_stays_within_its_windows(backend, sizes, shape, channels, tile):
    units = np.where(np.arange(channels) == 1, 3000.0, 1.0)  # as of an elevation among reflectances
    compiled, direct, size = convolution(backend, sizes, channels, channels + 2, units)
    assert size == (tile, tile)
    clean = (np.random.default_rng(0).random((3, *shape, channels)) * units).astype("float32")
    clean[:, -3:, :] = 0
    (unharmed,) = compiled.run([clean])
    for value in NO_DATA:
        for place in (np.s_[1, 2:4, 1:4], np.s_[1, 3, 3, 5], np.s_[1, -1, -1, 0]):
            x = clean.copy()
            x[place] = value
            (got,), want = compiled.run([x]), direct(x)
            outside = (want == direct(clean)).all(-1)
            np.testing.assert_allclose(got[outside], want[outside], rtol=0, atol=1e-5)
            if value != LOWEST:  # whether a sum overflows depends on its order
                assert_equal_within(got[~outside], want[~outside], 1e-5)
            np.testing.assert_array_equal(got[[0, 2]], unharmed[[0, 2]])
            np.testing.assert_array_equal(compiled.run([x], parts=3)[0], got)


@every_isa
@pytest.mark.parametrize(
    ("sizes", "shape", "window", "dilation"),
    [
        (("t",), (3,), (3,), 1),
        (("t",), (41,), (4,), 1),
        ((30,), (30,), (5,), 1),
        ((31,), (31,), (7,), 1),
        ((42,), (42,), (3,), 6),
        ((64,), (64,), (2,), 4),
        (("h", "w"), (7, 10), (5, 5), 1),
        (("h", "w"), (1, 2), (2, 2), 1),
        ((9, 12), (9, 12), (4, 2), 1),
        (("h", "w"), (3, 9), (1, 6), 1),
        ((20, 3), (20, 3), (3, 1), 1),
        (("d", "h", "w"), (5, 9, 14), (3, 3, 3), 1),
        ((4, 8, 8), (4, 8, 8), (2, 3, 3), 1),
        ((3, 7, 8), (3, 7, 8), (1, 5, 3), 1),
    ],
)
def test_other_ranks_and_windows(backend, sizes, shape, window, dilation):
    compiled, direct, _ = convolution(backend, sizes, 67, 69, window=window, dilation=dilation)
    clean = np.random.default_rng(0).random((2, *shape, 67), "float32")
    assert_equal_within(compiled.run([clean], parts=3)[0], direct(clean), 1e-5)
    for value, place in itertools.product((-9999, 1e20, np.nan), (1, -1)):
        x = clean.copy()
        x[1].reshape(-1, 67)[place] = value
        (got,), want = compiled.run([x]), direct(x)
        outside = (want == direct(clean)).all(-1)
        np.testing.assert_allclose(got[outside], want[outside], rtol=0, atol=1e-5)
        assert_equal_within(got[~outside], want[~outside], 1e-5)


@every_isa
def test_ordinary_images_of_any_scale_keep_to_the_fast_way(backend):
    compiled, direct, _ = convolution(backend, (24, 24), 32, 32, bias=0)
    x = np.maximum(np.random.default_rng(0).normal(-1, 1, (1, 24, 24, 32)), 0).astype("float32")
    x[:, :9], x[:, :, 14:] = 0, 0
    (got,) = compiled.run([x])
    assert not got[:, :8].any() and not got[:, :, 15:].any()
    for scale in (2.0**-110, 2.0**-60, 2.0**60):
        np.testing.assert_allclose(compiled.run([x * scale])[0] / scale, direct(x), rtol=0, atol=1e-5)
    # Only the direct way reads the filters as they are, so it would now give NaN.
    constants, offsets = compiled.plan.constants, compiled.plan.offsets("weights")
    (filters,) = [i for i, each in enumerate(constants) if each.shape == (3, 3, 32, 32)]
    compiled.weights[offsets[filters] : offsets[filters + 1]] = 0xFF
    np.testing.assert_array_equal(compiled.run([x])[0], got)
    x[0, 12, 5] = -9999
    assert 0 < np.isnan(compiled.run([x])[0]).mean() < 0.1
