"""Only the step that is picked from a sequence is computed."""

import pytest
from native import Sketch

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p


def block(s, x):
    steps = ops.arange(x.shape[1])
    q, k, v = (
        ops.transpose(ops.reshape(ops.matmul(x, s.weight(8, 8)), (dims.BATCH, -1, 2, 4)), (0, 2, 1, 3))
        for _ in "qkv"
    )
    scores = ops.where(ops.expand_dims(steps, 1) >= steps, ops.matmul(q, ops.move_axis(k, -1, -2)), -1e9)
    mixed = ops.reshape(ops.transpose(ops.matmul(ops.softmax(scores), v), (0, 2, 1, 3)), x.shape)
    x = ops.standardize(x + mixed, [-1], 1e-3)
    return x + ops.matmul(ops.tanh(ops.matmul(x, s.weight(8, 20))), s.weight(20, 8))


def widened_rows(graph):
    return [x.shape[1] for x in graph.tensors() if isinstance(x.op, p.Fused) and x.shape[2:] == (20,)]


@pytest.mark.parametrize("position", [0, 2, -1])
def test_the_last_block_is_done_for_one_token(position):
    s = Sketch()
    x = s.input("length", 8)
    y = ops.index(block(s, block(s, x)), [slice(None), position])
    s.check(None, [y], {"n": 2, "length": 3}, {"n": 1, "length": 40})
    assert widened_rows(s.optimized(y)) == [x.shape[1], 1]
    scratch = s.compile(None, y).plan.general.memory.total
    assert dims.evaluate(scratch, {"n": 1, "length": 2000}) <= 2 * dims.evaluate(
        scratch, {"n": 1, "length": 1000}
    )


def test_two_picks_and_a_whole_reader_keep_all_steps():
    s = Sketch()
    y = block(s, s.input(5, 8))
    first, second = (ops.index(y, [slice(None), i]) for i in (0, 1))
    for outputs in ([first, second], [first, y]):
        s.check(None, outputs, {"n": 2})
        assert widened_rows(s.optimized(*outputs)) == [5]


def test_a_tensor_that_is_both_operands_of_a_product():
    s = Sketch()
    x = ops.tanh(s.input(4, 4))
    s.check(None, [ops.index(ops.matmul(x, x) + s.weight(4, 4), [slice(None), 1])], {"n": 2})
