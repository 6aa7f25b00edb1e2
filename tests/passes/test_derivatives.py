"""Each rule against finite differences in float64, in both modes, and then the compiled code."""

import numpy as np
import pytest
from native import Sketch, assert_equal_within, every_isa

from fastinfer import UnsupportedError
from fastinfer.graph import dims, ops, oracle
from fastinfer.graph import primitives as p
from fastinfer.graph.formula import COMPARISONS, FUNCTIONS
from fastinfer.graph.ops.annotations import annotating
from fastinfer.graph.ops.layout import view
from fastinfer.graph.rows import rows_are_independent
from fastinfer.graph.tensor import Tensor
from fastinfer.graph.verify import verify
from fastinfer.passes.derivatives import graphs, watching, with_gradients, with_jacobians, without_annotations
from fastinfer.passes.derivatives.scalars import PARTIALS
from fastinfer.passes.simplify import lift_requirements

SIZES = {"n": 2, "h": 7, "w": 6}
ALL = slice(None)


def conv(window, strides, dilations=(1, 1), padding="valid", groups=1, filters=6):
    def build(x, weight):
        kernel = weight(*window, x.shape[-1] // groups, filters)
        return ops.conv(x, kernel, strides, dilations, padding, groups)

    return build


def pool(kind, window, strides, padding):
    return lambda x, _: ops.pool(kind, x, window, strides, padding)


sine = ops.slopes(lambda y, x: ops.cos(x))(ops.sin)


def block(convolve, pooled):
    """With a slope and a scale in between, which are applied to each phase."""

    def build(x, weight):
        return pooled(sine(convolve(sine(x * weight(2)), weight)), weight)

    return build


def masked_cell(x, weight):
    """It also reads a tensor from outside the loop, and starts from one."""
    context, recurrent = ops.mean(x, [1]), weight(3, 6)

    def step(current, carries):
        gates = ops.matmul(carries[0], recurrent)
        memory = carries[1] * ops.sigmoid(ops.slice_axis(gates, 1, 0, 3)) + current[0] * context
        output = ops.tanh(memory + ops.slice_axis(gates, 1, 3, 6)) * ops.reduce("sum", context, [1], True)
        return [ops.where(current[1], output, carries[0]), memory]

    mask = ops.slice_axis(x, 2, 0, 1) > -0.5
    outputs, memories = ops.scan(step, [x, mask], [context, ops.full(context.shape, 0, x.dtype)])
    return outputs + ops.expand_dims(ops.final(memories), 1)


def swapping_loop(x, _):
    """Only from the second step on does the first carry depend on the input."""
    zeros = ops.full((x.shape[0], 3), 0, x.dtype)
    first, _ = ops.scan(lambda now, kept: [kept[1], ops.sin(kept[0] + now[0])], [x], [zeros, zeros])
    return ops.final(first)


def own_kernel(x, _):
    kernel = ops.reshape(ops.mean(ops.index(x, [ALL, slice(2), slice(2)]), [0]), (2, 2, 1, 2))
    return ops.conv(x, kernel, [2, 1], [1, 2], groups=2)


IMAGE, OPEN_IMAGE, SEQUENCE, VECTOR = (7, 6, 2), ("h", "w", 2), ("h", 3), (5,)
CASES = {
    "dense": (VECTOR, lambda x, weight: ops.softmax(ops.tanh(ops.matmul(x, weight(5, 3)) + weight(3)))),
    "attention": (SEQUENCE, lambda x, _: ops.matmul(ops.softmax(ops.matmul(x, ops.move_axis(x, 1, 2))), x)),
    "weights first": (SEQUENCE, lambda x, weight: ops.matmul(weight(2, 3), ops.move_axis(x, 1, 2))),
    "standardize": (
        SEQUENCE,
        lambda x, _: ops.standardize(x, [2], 0.1) * ops.standardize(x, [1], 0.2, False),
    ),
    "reductions": (
        SEQUENCE,
        lambda x, _: (
            ops.reduce("max", x, [1], True) * ops.reduce("prod", x, [1], True)
            + ops.reduce("min", x, [1, 2], True)
        ),
    ),
    "cumsum": (SEQUENCE, lambda x, _: ops.cumsum(x * x, 1)),
    "sort": (SEQUENCE, lambda x, _: ops.take_along(x, ops.argsort_descending(x, 1), 1)),
    "gather": (IMAGE, lambda x, _: ops.gather(x, ops.constant([[0, 9], [2, 2]], "int32"), 2)),
    "slices": (SEQUENCE, lambda x, _: ops.index(x, [ALL, slice(5, None, -2), slice(0, 3, 2)])),
    "empty slice": (SEQUENCE, lambda x, _: ops.concat([ops.index(x, [ALL, slice(9, None, 2)]), x], 1)),
    "overlapping slices": (VECTOR, lambda x, _: ops.slice_axis(x, 1, 0, 3) * ops.slice_axis(x, 1, 2, 5)),
    "slices with a gap": (VECTOR, lambda x, _: ops.slice_axis(x, 1, 1, 2) * ops.slice_axis(x, 1, 3, 5)),
    "padding": (SEQUENCE, lambda x, _: ops.pad(ops.mirror_pad(x, 1, 2, 1), [(0, 0), (1, 0), (0, 2)], 3)),
    "broadcast": (VECTOR, lambda x, _: ops.broadcast_to(ops.expand_dims(x, 1), (dims.BATCH, 3, 5))),
    "frames": (SEQUENCE, lambda x, _: ops.frames(x, 1, 3, 2)),
    "patches": (OPEN_IMAGE, lambda x, _: ops.patches(x, [2, 3], [3, 1], [2, 2], "same")),
    "three moves": (
        (9,),
        lambda x, _: view(x, [0, 2], [(0, 1, dims.BATCH), (1, 4, 2), (1, -2, 2), (1, 1, 3)]),
    ),
    "folded time": (SEQUENCE, lambda x, _: ops.reshape(ops.softmax(ops.reshape(x, (-1, 3))), x.shape)),
    "conv": (IMAGE, conv((3, 3), (1, 1), padding="same")),
    "conv, strides": (IMAGE, conv((3, 2), (2, 3), padding="same", filters=3)),
    "conv, strides beyond the window": (IMAGE, conv((1, 2), (2, 3))),
    "conv, strides and dilations": (IMAGE, conv((3, 2), (2, 3), (2, 2), "same")),
    "conv, groups": (IMAGE, conv((2, 3), (1, 2), (2, 1), "causal", groups=2)),
    "conv, open sizes": (OPEN_IMAGE, conv((3, 3), (2, 1), padding="same")),
    "conv, computed kernel": (IMAGE, own_kernel),
    "max pool": (IMAGE, pool("max", (2, 2), (2, 2), "valid")),
    "max pool, overlapping": (OPEN_IMAGE, pool("max", (3, 2), (2, 3), "same")),
    "max pool, large": (IMAGE, pool("max", (6, 5), (1, 1), "same")),
    "mean pool": (OPEN_IMAGE, pool("mean", (3, 3), (2, 1), "same")),
    "block": (IMAGE, block(conv((3, 2), (1, 1)), pool("max", (2, 2), (2, 2), "valid"))),
    "block, strides": (
        (8, 6, 2),
        block(conv((3, 1), (2, 2), padding="same"), pool("max", (3, 2), (3, 2), "valid")),
    ),
    "block, open sizes": (OPEN_IMAGE, block(conv((2, 2), (2, 2)), pool("mean", (2, 2), (2, 2), "same"))),
    "loop": (SEQUENCE, masked_cell),
    "loop, swapping": (SEQUENCE, swapping_loop),
    "across rows": (VECTOR, lambda x, _: x * ops.softmax(ops.mean(x, [0]), [0]) / ops.mean(x * x, [0, 1])),
}
MIX_ROWS = ("conv, computed kernel", "across rows")


def sketched(shape, build, dtype="float64"):
    s = Sketch()
    x = s.input(*shape, dtype=dtype)
    with annotating():
        y = build(x, lambda *shape: s.weight(*shape, dtype=dtype))
    return s, x, watching(s.graph(y), [])[0]


def with_seed(s, graph, x):
    [y] = graph.outputs
    seed = s.input(*(n if isinstance(n, int) else f"v{i}" for i, n in enumerate(y.shape[1:])), dtype=y.dtype)
    return with_gradients(s.graph(y), [x], [seed])


def last_output(s, graph, *inputs):
    graph = without_annotations(graph)
    verify(graph)
    return oracle.run(graph, s.weights, inputs)[-1]


def differences(s, graph, x):
    """[*y, *x]: the derivative of each element of the last output by each element of the input."""
    graph, steps = without_annotations(graph), np.eye(x.size).reshape(-1, *x.shape) * 1e-6
    columns = [
        oracle.run(graph, s.weights, [x + d])[-1] - oracle.run(graph, s.weights, [x - d])[-1] for d in steps
    ]
    return np.stack(columns, -1).reshape(*columns[0].shape, *x.shape) / 2e-6


def by_rows(whole, rank):
    """As `batch_jacobian` has it: summed over the rows of y, and with those of x first."""
    return np.moveaxis(whole.sum(0), whole.ndim - rank - 1, 0)


@pytest.mark.parametrize("name", CASES)
def test_both_modes_agree_with_finite_differences(name):
    s, x, graph = sketched(*CASES[name])
    [value], [y] = s.random_inputs(**SIZES), graph.outputs
    whole = differences(s, graph, value)
    modes = [
        graphs._by_reverse_mode(y, [x]),
        *([] if name in MIX_ROWS else [graphs._by_forward_mode([y], x)]),
    ]
    for [jacobian] in modes:
        assert_equal_within(last_output(s, s.graph(y, jacobian), value), by_rows(whole, x.rank), 1e-7)
    assert_equal_within(last_output(s, with_jacobians(graph, [x]), value), by_rows(whole, x.rank), 1e-7)
    seed = s.rng.normal(size=whole.shape[: y.rank])
    gradient = last_output(s, with_seed(s, graph, x), value, seed)
    assert_equal_within(gradient, np.tensordot(seed, whole, y.rank), 1e-7)


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_agree_with_finite_differences(name):
    shape, build = CASES[name]

    def scalar(x, weight):
        y = build(x, weight)
        return ops.reduce("sum", ops.sin(y), range(1, y.rank))

    s, x, graph = sketched(shape, scalar)
    [value], first = s.random_inputs(**SIZES), with_jacobians(graph, [x])
    direction = s.rng.normal(size=value.shape[1:])
    ahead, behind = (last_output(s, first, value + step * direction) for step in (1e-6, -1e-6))
    got, want = (
        np.tensordot(last_output(s, with_jacobians(first, [x]), value), direction, x.rank - 1),
        (ahead - behind) / 2e-6,
    )
    assert_equal_within(*((got.sum(0), want.sum(0)) if name in MIX_ROWS else (got, want)), 1e-6)


@pytest.mark.parametrize("function", sorted(PARTIALS.keys() - {"cast", "where"}))
def test_scalar_function(function):
    def build(x, _):
        operands = [
            ops.slice_axis(ops.sigmoid(x), 1, 3 * i, 3 * i + 3) for i in range(len(PARTIALS[function]))
        ]
        return ops.elementwise(function, *operands)

    s, x, graph = sketched((6,), build)
    [value] = s.random_inputs(n=3)
    want = by_rows(differences(s, graph, value), 2)
    assert_equal_within(last_output(s, with_jacobians(graph, [x]), value), want, 1e-7)


def test_each_scalar_function_of_floats_has_its_derivative():
    assert FUNCTIONS.keys() - PARTIALS.keys() - COMPARISONS == {
        "and",
        "or",
        "xor",
        "shift_right",
        "floor_divide",
    }


def test_an_infinite_slope_on_the_side_not_taken_does_no_harm():
    s, x, graph = sketched((2,), lambda x, _: ops.where(x > 0, ops.sqrt(x), 3 * x))
    assert last_output(s, with_jacobians(graph, [x]), np.array([[0.0, 4]])).tolist() == [[[3, 0], [0, 0.25]]]


def test_a_source_that_is_padding_gets_its_border_too():
    s = Sketch()
    padded = ops.pad(s.input(2, 1, dtype="float64"), [(0, 0), (1, 1), (0, 0)])
    y = ops.conv(padded, s.weight(4, 1, 1, dtype="float64"), [1], [1])
    jacobian = last_output(s, with_jacobians(*watching(s.graph(y), [padded])), np.ones((1, 2, 1)))
    np.testing.assert_array_equal(jacobian.ravel(), s.weights[0].ravel())


def test_what_has_no_derivative_is_refused_only_on_the_path():
    class Unknown(p.Core):
        pass

    s = Sketch()
    x, other = s.input(3), s.input(3)
    graph = s.graph(x * Tensor(Unknown(), (ops.floor(other),), other.shape, "float32", ("odd",)))
    assert len(with_jacobians(graph, [x]).outputs) == 2
    with pytest.raises(UnsupportedError, match=r"layer 'odd': .* no derivative for the primitive Unknown"):
        with_jacobians(graph, [other])


@pytest.mark.parametrize("name", ["dense", "attention", "conv, strides", "max pool", "loop"])
def test_rows_stay_independent(name):
    s, x, graph = sketched(*CASES[name])
    for derived in (with_jacobians(graph, [x]), with_seed(s, graph, x)):
        assert rows_are_independent(lift_requirements(without_annotations(derived)))


def check_compiled(backend, name):
    s, x, graph = sketched(*CASES[name], dtype="float32")
    [value], [y] = s.random_inputs(**SIZES), graph.outputs
    seed = np.cos(last_output(s, graph, value))
    jacobians = [*graphs._by_reverse_mode(y, [x]), *graphs._by_forward_mode([y], x)]
    outputs = without_annotations(s.graph(*with_seed(s, graph, x).outputs, *jacobians)).outputs
    s.check(backend, outputs, [value, seed], tolerance=2e-5)


@every_isa
def test_compiled_derivatives(backend):
    check_compiled(backend, "conv, strides")


@pytest.mark.slow
@every_isa
@pytest.mark.parametrize("name", CASES)
def test_all_compiled_derivatives(backend, name):
    check_compiled(backend, name)
