"""Every kind of kernel against the oracle, at sizes around those of vectors and tiles."""

import numpy as np
import pytest
from native import Sketch, every_backend, every_isa

from fastinfer.cpu import work
from fastinfer.graph import dims, ops

ROWS = [{"n": n} for n in (1, 2, 3, 5, 7, 13, 17, 63, 401)]


@pytest.fixture(autouse=True)
def share_every_kernel(monkeypatch):
    """Small kernels too are then cut into parts, so that small tests cover the cutting."""
    monkeypatch.setattr(work, "PARALLEL_THRESHOLD", 0)
    monkeypatch.setenv("FASTINFER_CACHE_DIR", "")


@every_backend
@pytest.mark.parametrize("depth", [1, 17, 130])
def test_dense(backend, depth):
    s = Sketch()
    x = s.input(depth)
    widths = (1, 5, 15, 16, 17, 63, 75, 130)
    # Errors count against the largest result. A floor of 0 could leave only a sum that cancels.
    outputs = [ops.maximum(ops.matmul(x, s.weight(depth, n)) + s.weight(n), -0.5) for n in widths]
    s.check(backend, outputs, *ROWS)


@every_backend
def test_products_of_large_computed_operands(backend):
    """Those are copied first: into panels on the right, and out of a transposition on the left."""
    s = Sketch()
    tall, wide, square = s.input(35, 67), s.input(515, 67), s.input(515, 521)
    outputs = [ops.matmul(tall, ops.move_axis(wide, 1, 2)), ops.matmul(ops.move_axis(square, 1, 2), wide)]
    s.check(backend, outputs, {"n": 2})


@every_backend
def test_dense_chain_with_residual_and_long_formula(backend):
    s = Sketch()
    x = s.input(3, 37)
    hidden = ops.maximum(ops.matmul(x, s.weight(37, 300)), 0)
    hidden = ops.maximum(ops.matmul(hidden, s.weight(300, 200)), 0)
    y = ops.tanh(ops.matmul(hidden, s.weight(200, 37)) + x) * x
    first = ops.maximum(ops.matmul(ops.index(x, [slice(None), 0]), s.weight(37, 300)), 0)
    s.check(backend, [y, y > 0.1, ops.matmul(first, s.weight(300, 150))], *ROWS)


@every_backend
@pytest.mark.parametrize("steps", [20, "t"])
def test_products_of_computed_operands(backend, steps):
    s = Sketch()
    a, b = s.input(steps, 3, 10), s.input(steps, 3, 10)
    scores = ops.softmax(ops.einsum("bqhd,bkhd->bhqk", a, b))
    mixed = ops.reshape(ops.einsum("bhqk,bkhd->bqhd", scores, b), (dims.BATCH, -1, 30))
    shared = ops.matmul(s.weight(4, 3), a)
    s.check(backend, [mixed, shared], *({"n": n, "t": t} for n, t in [(1, 1), (2, 5), (3, 16), (1, 70)]))


@every_backend
def test_other_dtypes_in_products(backend):
    s = Sketch()
    x, k = s.input(19, dtype="float64"), s.input(19, dtype="int32")
    outputs = [
        ops.tanh(ops.matmul(x, s.weight(19, 21, dtype="float64"))),
        ops.matmul(k, ops.transpose(k, (1, 0))),
    ]
    s.check(backend, outputs, {"n": 1}, {"n": 19}, tolerance=1e-13)


CONVOLUTIONS = [  # window, channels, filters, strides, dilations, padding, groups
    ((3, 3), 3, 17, (1, 1), (1, 1), "same", 1),
    ((3, 2), 5, 70, (2, 3), (1, 1), "same", 1),
    ((1, 1), 20, 8, (2, 2), (1, 1), "valid", 1),
    ((2, 3), 6, 9, (1, 1), (2, 1), "valid", 3),
    ((3, 3), 19, 19, (1, 1), (1, 1), "same", 19),
    ((3, 3), 32, 32, (2, 2), (1, 1), "same", 32),
    ((1, 9), 3, 6, (1, 1), (1, 2), "same", 3),
    ((3, 3), 40, 50, (1, 1), (1, 1), "same", 1),
    ((3, 3), 32, 32, (1, 1), (1, 1), "valid", 1),
]


@every_backend
@pytest.mark.parametrize("size", [(9, 14), ("h", "w")])
def test_convolutions(backend, size):
    s = Sketch()
    x, outputs = s.input(*size, 40), []
    for window, channels, filters, strides, dilations, padding, groups in CONVOLUTIONS:
        kernel = s.weight(*window, channels // groups, filters)
        y = ops.conv(ops.slice_axis(x, -1, 0, channels), kernel, strides, dilations, padding, groups)
        outputs.append(ops.maximum(y + s.weight(filters), 0))
    s.check(backend, outputs, {"n": 1, "h": 3, "w": 3}, {"n": 2, "h": 8, "w": 19})


@every_backend
def test_convolutions_in_one_and_three_dimensions(backend):
    s = Sketch()
    line, cube = s.input("t", 6), s.input(4, 5, 6, 2)
    outputs = [
        ops.conv(line, s.weight(3, 6, 20), [1], [4], "causal"),
        ops.sigmoid(ops.conv(line, s.weight(5, 1, 6), [2], [1], "same", groups=6)),
        ops.conv(ops.slice_axis(line, 1, 1, -1), s.weight(1, 1, 12), [1], [1], groups=6),
        ops.conv(cube, s.weight(2, 3, 2, 2, 7), [1, 2, 1], [1, 1, 1], "same"),
    ]
    s.check(backend, outputs, {"n": 1, "t": 3}, {"n": 3, "t": 21})


@every_backend
def test_wide_convolutions_in_one_and_three_dimensions(backend):
    """These have enough channels for Winograd's method."""
    s = Sketch()
    line, cube = s.input(30, 35), s.input(3, 6, 7, 21)
    outputs = [
        ops.conv(line, s.weight(3, 35, 35), [1], [2], "causal") + line,
        ops.conv(line, s.weight(4, 35, 33), [1], [1], "same"),
        ops.conv(cube, s.weight(3, 3, 3, 21, 19), [1, 1, 1], [1, 1, 1], "same"),
    ]
    s.check(backend, outputs, {"n": 1}, {"n": 3})


@every_backend
@pytest.mark.parametrize("size", [(11, 12), ("h", "w")])
def test_pooling(backend, size):
    s = Sketch()
    x = s.input(*size, 70)
    convolved = [ops.conv(x, s.weight(3, k, 70, n), (1, 1), (1, 1)) for k, n in [(3, 20), (2, 64), (1, 5)]]
    outputs = [
        ops.pool("max", x, (3, 3), (2, 2), "same"),
        ops.pool("mean", x, (2, 3), (1, 2), "same"),
        ops.mean(x, (1, 2)),
        *(ops.pool("max", ops.maximum(y, 0), (2, 2), (2, 2), "valid") * 2 for y in convolved),
    ]
    s.check(backend, outputs, {"n": 1, "h": 4, "w": 4}, {"n": 3, "h": 9, "w": 20})


@every_backend
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_reductions(backend, dtype):
    s = Sketch()
    x = s.input("t", 21, dtype=dtype)
    axes = [(1,), (2,), (1, 2), (0, 1, 2)]
    outputs = [ops.reduce(kind, x, each) for kind in ("sum", "max") for each in axes]
    outputs += [ops.reduce("min", x, [1]), ops.reduce("prod", ops.slice_axis(x, 2, 0, 5), [2])]
    outputs += [ops.reduce("argmax", x, [2]), ops.reduce("argmin", x, [1]), ops.reduce("max", x > 2, [2])]
    s.check(backend, outputs, {"n": 1, "t": 1}, {"n": 3, "t": 37})


@every_isa
@pytest.mark.parametrize("length", [203, "t"])
def test_reductions_of_long_rows(backend, length):
    s = Sketch()
    x = s.input(length)
    outputs = [ops.reduce(kind, x, [1]) for kind in ("sum", "max", "min")] + [ops.reduce("max", x > 2, [1])]
    [with_nan] = s.random_inputs(n=250, t=203)
    np.fill_diagonal(with_nan, np.nan)
    s.check(backend, outputs, {"n": 9, "t": 3}, {"n": 9, "t": 128}, [with_nan])


@every_backend
@pytest.mark.parametrize("length", [1, 5, 17, 64, 150, "t"])
def test_softmax_and_standardize(backend, length):
    s = Sketch()
    x = s.input(3, length)
    outputs = [ops.softmax(x * 30), ops.softmax(x, [1]), ops.softmax(x) > 0.3]
    outputs += [ops.standardize(x + 5, [-1], 1e-3) * x, ops.standardize(x, [1, 2], 1e-6, centred=False)]
    s.check(backend, outputs, {"n": 1, "t": 1}, {"n": 5, "t": 41})


@every_backend
def test_gathers_stay_in_their_table(backend):
    s = Sketch()
    ids, x = s.input("t", dtype="int32"), s.input(7, 19)
    outputs = [ops.gather(s.weight(6, 19), ids) + 1, ops.gather(s.weight(6), ids)]
    outputs += [ops.take_along(x, ops.expand_dims(ids, 1), 2), ops.take_along(x, ops.expand_dims(ids, 2), 1)]
    s.check(backend, outputs, {"n": 1, "t": 1}, {"n": 4, "t": 23})


@pytest.mark.parametrize("backend", ["auto", "numba"])
def test_sorting_and_searching(backend):
    s = Sketch()
    x = s.input("t")
    outputs = [
        ops.argsort_descending(x),
        ops.cumsum(x, 1),
        ops.search(ops.constant([-1, 0, 0.5], "float32"), x),
    ]
    outputs += [
        ops.cast(ops.argsort_descending(x), "int32"),
        ops.reduce("argmax", x, [1]),
        ops.reduce("argmin", x, [1]),
    ]
    awkward = np.array([[0, 2, np.nan, 2, -np.inf, np.nan, 0.5, np.inf]], "float32")
    s.check(backend, outputs, {"n": 1, "t": 1}, {"n": 3, "t": 50}, [awkward])


@every_backend
def test_layouts(backend):
    s = Sketch()
    x = s.input("t", 18)
    y = ops.exp(x)
    outputs = [
        x,
        ops.transpose(y, (0, 2, 1)),
        ops.concat([y, x, y, ops.flip(x, 2)], 2),
        ops.reshape(ops.pad(y * 2, [(0, 0), (1, 2), (3, 0)], 7), (dims.BATCH, -1)),
        ops.slice_axis(y, 1, 1, None, 2) + 1,
        ops.stack([y, -y], -1),
        ops.reshape(
            ops.transpose(ops.reshape(x + 1, (dims.BATCH, -1, 3, 6)), (0, 2, 1, 3)), (dims.BATCH, 3, -1)
        ),
        ops.cast(ops.expand_dims(ops.arange(x.shape[1], 2), -1), "float32") * x / x.shape[1],
    ]
    s.check(backend, outputs, {"n": 1, "t": 1}, {"n": 4, "t": 19})


@every_backend
@pytest.mark.parametrize("steps", [1, 9, "t"])
def test_scan(backend, steps):
    s = Sketch()
    x, first = s.input(steps, 5), s.input(20)
    recurrent, projected = s.weight(20, 40), ops.matmul(x, s.weight(5, 40)) + s.weight(40)

    def step(current, carries):
        h, previous, fixed = carries
        gates = ops.matmul(h, recurrent) + current[0]
        return (
            ops.tanh(ops.slice_axis(gates, 1, 0, 20)) * ops.sigmoid(ops.slice_axis(gates, 1, 20, 40))
            + previous,
            h,
            fixed,
        )

    histories = ops.scan(
        step, [ops.flip(projected, 1)], [ops.full(first.shape, 0, "float32"), first, first * 2]
    )
    s.check(backend, histories, {"n": 1, "t": 1}, {"n": 14, "t": 6})
    s.check(backend, [ops.final(each) for each in histories], {"n": 1, "t": 1}, {"n": 14, "t": 6})


@every_isa
@pytest.mark.parametrize("backwards", [False, True])
def test_batches_project_their_input_step_by_step(backend, backwards):
    s = Sketch()
    projected = ops.matmul(s.input("t", 7), s.weight(7, 75)) + s.weight(75)
    recurrent = s.weight(75, 75)
    [history] = ops.scan(
        lambda now, last: [ops.tanh(ops.matmul(last[0], recurrent) + now[0])],
        [ops.flip(projected, 1) if backwards else projected],
        [s.input(75)],
    )
    plan = s.compile(backend, history).plan
    assert len(plan.variants) == 2 and len(plan.constants) == len(plan.general.program.constants)
    s.check(backend, [history], *({"n": n, "t": 5} for n in (1, 5, 6, 13, 197)))


@every_backend
def test_noise(backend):
    s = Sketch()
    x = s.input(37)
    s.check(backend, [ops.uniform(x.shape, 0), ops.uniform(x.shape, 1)], {"n": 3})


@every_isa
def test_nan_stays_in_its_row_and_passes_relu_and_pooling(backend):
    s = Sketch()
    x = s.input(8, 8, 32)
    y = ops.maximum(ops.conv(x, s.weight(3, 3, 32, 32), (1, 1), (1, 1), "same"), 0)
    y = ops.reshape(ops.pool("max", y, (2, 2), (2, 2), "valid"), (dims.BATCH, -1))
    y = ops.softmax(ops.matmul(ops.maximum(ops.matmul(y, s.weight(512, 200)), 0), s.weight(200, 130)))
    compiled = s.compile(backend, y)
    (clean,) = s.random_inputs(n=15)
    for rows, poisoned in [(15, 0), (15, 7), (15, 14), (1, 0)]:
        dirty = clean[:rows].copy()
        dirty[poisoned, 3, 4, 5] = np.nan
        (want,), (got,) = compiled.run([clean[:rows]]), compiled.run([dirty])
        assert np.isnan(got[poisoned]).all()
        np.testing.assert_array_equal(np.delete(got, poisoned, 0), np.delete(want, poisoned, 0))


@every_isa
def test_narrow_networks_run_batches_across_rows(backend):
    s = Sketch()
    a, b = s.input(13), s.input(2)
    hidden = ops.maximum(ops.matmul(a, s.weight(13, 21)) + s.weight(21), 0) * s.weight(21)
    hidden = ops.concat([hidden, ops.slice_axis(a, 1, None, 3, -2), ops.exp(b)], 1)
    hidden = ops.tanh(ops.matmul(hidden, s.weight(28, 13)) + a)
    heads = [ops.sigmoid(ops.matmul(hidden, s.weight(13, n)) + s.weight(n)) for n in (1, 2)]
    outputs = [
        *heads,
        ops.softmax(ops.matmul(hidden, s.weight(13, 5))) * heads[0],
        ops.matmul(b, s.weight(2, 1)),
    ]
    assert len(s.compile(backend, *outputs).plan.variants) == 2
    s.check(backend, outputs, *({"n": n} for n in (1, 63, 64, 65, 128, 601)))


@every_isa
@pytest.mark.parametrize(
    ("first", "wide", "window", "stride", "padding"),
    [
        (1, 96, (3, 3), 1, "same"),
        (1, 80, (3, 3), 2, "same"),
        (3, 32, (5, 4), 1, "valid"),
        (1, 16, (2, 1), 2, "same"),
    ],
)
def test_widening_and_depthwise_convolutions_are_one_kernel(backend, first, wide, window, stride, padding):
    s = Sketch()
    y = ops.conv(s.input(11, 13, 5), s.weight(first, first, 5, wide), (1, 1), (1, 1)) + s.weight(wide)
    y = ops.conv(ops.clip(y, 0, 6), s.weight(*window, 1, wide), (stride, stride), (1, 1), padding, wide)
    y = ops.sigmoid(y + s.weight(wide)) * s.input(*y.shape[1:])
    assert len(s.compile(backend, y).plan.launches()) == 1
    s.check(backend, [y], {"n": 1}, {"n": 3})


@every_isa
def test_lines_of_any_width_fill_their_tiles(backend):
    s = Sketch()
    outputs = []
    for width in (5, 7, 9, 11, 14, 17, 23):
        wide = ops.conv(s.input(2, width, 5), s.weight(1, 1, 5, 48), (1, 1), (1, 1))
        outputs.append(ops.conv(wide, s.weight(2, 2, 1, 48), (1, 1), (1, 1), "same", 48))
    s.check(backend, outputs, {"n": 2})
