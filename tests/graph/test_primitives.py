"""A primitive's facts are true, and one that states none gets the safe answers."""

from dataclasses import replace

import numpy as np
import pytest
from native import Sketch

from fastinfer import UnsupportedError
from fastinfer.graph import dims, ops, oracle
from fastinfer.graph import primitives as p
from fastinfer.graph.rows import rows_are_independent
from fastinfer.graph.tensor import Tensor
from fastinfer.kernels.bodies import BODIES
from fastinfer.passes.derivatives.paths import OF_LOOPS
from fastinfer.passes.derivatives.rules import RULES
from fastinfer.passes.streaming import streamed


class Unknown(p.Core):
    pass


def examples(s, x):
    """Each core and layout along each axis of x. It is a cube, so that no size rules an axis out."""
    ids = ops.cast(abs(x) * 2, "int64")
    kernel, table = s.weight(1, 3, 3), ops.constant([-1, 0, 1], "float32")
    yield from (ops.softmax(x), ops.standardize(x, [-1], 1e-3), ops.cumsum(x, -1), ops.argsort_descending(x))
    yield from (
        ops.matmul(x, x),
        ops.matmul(x, s.weight(3, 3)),
        ops.search(table, x),
        ops.reduce("sum", x, [2]),
    )
    yield from (ops.conv(x, kernel, [1], [1]), ops.conv(x, s.weight(2, 3, 3), [1], [1]), x * x)
    for axis in range(3):
        yield from (ops.take_along(x, ids, axis), ops.flip(x, axis), ops.move_axis(x, axis, 0))
        yield from (ops.concat([x, x], axis), ops.pad(x, [(int(i == axis), 0) for i in range(3)]))


def cube():
    s = Sketch()
    s.inputs.append(Tensor(p.Input(0), (), (3, 3, 3), "float32"))
    return s, s.inputs[0]


def test_each_core_has_a_plain_kernel_and_an_example():
    cores = {x for x in vars(p).values() if isinstance(x, type) and issubclass(x, p.Core)} - {
        p.Core,
        p.RowWise,
    }
    assert cores == set(BODIES) - {type(None)}
    assert cores - {type(y.op) for y in examples(*cube())} == {p.Arange, p.UserKernel}


def test_each_primitive_has_a_derivative_or_says_that_it_has_none():
    kinds = {x for x in vars(p).values() if isinstance(x, type) and issubclass(x, p.Primitive)}
    bases = {p.Primitive, p.Core, p.RowWise, p.Annotation}
    assert {x for x in kinds - bases if x.has_derivative} == {*RULES, *OF_LOOPS}


def test_a_kept_axis_is_really_kept():
    """Whatever changes at other positions, the result at position 1 stays."""
    s, x = cube()
    before, noise = s.rng.normal(size=(2, 3, 3, 3)).astype("float32")
    kept = 0
    for y in examples(s, x):
        for axis in range(y.rank):
            if y.op.keeps_axis(axis, y.shape, [None if z.is_static else z.shape for z in y.inputs]):
                after, kept = noise.copy(), kept + 1
                after.swapaxes(0, axis)[1] = before.swapaxes(0, axis)[1]
                results = [
                    oracle.run(s.graph(y), s.weights, [each])[0].take(1, axis) for each in (before, after)
                ]
                np.testing.assert_array_equal(*results, err_msg=f"{y.op} along {axis}")
    assert kept > 40


def test_an_unknown_primitive_mixes_rows_and_looks_ahead():
    s = Sketch()
    known = ops.softmax(s.input("steps", 4))
    assert rows_are_independent(s.optimized(known)) and streamed(s.graph(known))
    unknown = replace(known, op=Unknown())
    assert not rows_are_independent(s.graph(unknown)) and not rows_are_independent(s.optimized(unknown))
    with pytest.raises(UnsupportedError, match="cannot be streamed"):
        streamed(s.graph(unknown))


def test_a_constant_that_is_padded_to_the_batch_ties_rows_to_their_places():
    s = Sketch()
    first_only = ops.pad(ops.constant([[1.0]], "float32"), [(0, dims.BATCH - 1), (0, 0)])
    assert not rows_are_independent(s.optimized(s.input(1) + first_only))
