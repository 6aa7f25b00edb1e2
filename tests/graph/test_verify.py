"""`verify` catches what a faulty pass could leave behind."""

from dataclasses import replace

import pytest
from native import Sketch

from fastinfer import compiler
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.formula import Formula, Term
from fastinfer.graph.tensor import Tensor
from fastinfer.graph.verify import MalformedGraph, verify

N = dims.BATCH


def looped(x):
    (history,) = ops.scan(lambda now, carries: [carries[0] + now[0]], [x], [ops.full((N, 4), 0, "float32")])
    return history


def with_short_carry(x):
    (scan,) = looped(x).inputs
    carry, following = scan.inputs
    scan = replace(scan, inputs=(carry, ops.slice_axis(following, 1, 0, 2)))
    return Tensor(p.Final(0), (scan,), carry.shape, "float32")


def fused(x, *terms):
    return Tensor(p.Fused(None, 0, Formula((Term("operand", "float32"), *terms))), (x,), x.shape, "float32")


BROKEN = [
    ("dtype is unknown", lambda x: replace(ops.cast(x, "int32"), dtype="float16")),
    ("negative", lambda x: Tensor(p.Arange(0), (), (-1,), "int64")),
    ("no input gives a value", lambda x: ops.arange(dims.symbol("stray"))),
    ("does not declare", lambda x: replace(x, op=p.Input(1))),
    ("does not declare", lambda x: replace(x, shape=(N, 3, 5))),
    ("does not declare", lambda x: Tensor(p.State(0), (), (2,), "float32")),
    ("shape does not follow", lambda x: Tensor(p.Reshape(), (x,), (N, 11), "float32")),
    ("shape does not follow", lambda x: replace(ops.slice_axis(x, 2, 2, 4), shape=(N, 3, 3))),
    ("shape does not follow", lambda x: replace(ops.concat([x, x], 1), shape=(N, 5, 4))),
    ("shape does not follow", lambda x: Tensor(p.Pad((0, 2, 0), 0), (x,), (N, 4, 4), "float32")),
    (
        "shape does not follow",
        lambda x: Tensor(p.MatMul(), (x, ops.full((5, 2), 1, "float32")), (N, 3, 2), "float32"),
    ),
    ("shape does not follow", lambda x: replace(ops.reduce("sum", x, [2]), shape=(N, 4))),
    ("shape does not follow", lambda x: replace(ops.softmax(x), shape=(N, 4, 3))),
    ("shape does not follow", lambda x: replace(x + x, shape=(N, 3, 2))),
    ("mixes dtypes", lambda x: replace(x + x, inputs=(x, ops.cast(x, "int32")))),
    ("changes the dtype", lambda x: replace(ops.flip(x, 1), dtype="int32")),
    ("load time", lambda x: Tensor(p.Precompute(abs), (x,), x.shape, "float32")),
    ("other operands", lambda x: fused(x, Term("operand", "float32", value=1))),
    ("before computing", lambda x: fused(x, Term("exp", "float32", (1,)))),
    ("another dtype", lambda x: fused(x, Term("cast", "int32", (0,)))),
    ("body of a loop", lambda x: looped(x).inputs[0].inputs[1]),
    ("another loop", lambda x: looped(x).inputs[0].inputs[1] + looped(x).inputs[0].inputs[1]),
    ("no such carry", lambda x: replace(looped(x), op=p.History(1))),
    ("carry changes", with_short_carry),
]


@pytest.mark.parametrize("problem, build", BROKEN)
def test_a_broken_graph(problem, build):
    s = Sketch()
    x = s.input(3, 4)
    verify(s.graph(looped(x), fused(x, Term("exp", "float32", (0,)))))
    with pytest.raises(MalformedGraph, match=problem):
        verify(s.graph(build(x)))


def test_it_runs_after_each_pass_and_names_the_faulty_one(monkeypatch):
    def join_heads(graph, guards):
        return replace(graph, inputs=())

    monkeypatch.setenv("FASTINFER_DEBUG", "verify")
    monkeypatch.setattr(compiler, "join_heads", join_heads)
    s = Sketch()
    with pytest.raises(MalformedGraph, match=r"^join_heads: Input"):
        s.optimized(-s.input(3))
