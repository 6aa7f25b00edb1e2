"""Graphs as files hold them: written by hand, and some of them malformed."""

import numpy as np
import pytest
from lowered_functions import lower_data
from reference import normal

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats import limits
from fastinfer.formats.tensorflow.graph import Edge, Function, Node
from fastinfer.lowering.feeds import Port


def node(name, op, *inputs, **attributes):
    return Node(name, op, tuple(x if isinstance(x, Edge) else Edge(x) for x in inputs), attributes)


def function(*nodes, name="main"):
    every = [node("x", "Placeholder", dtype="float32", shape=None), *nodes]
    return Function(name, {each.name: each for each in every}, ("x",), (Edge(every[-1].name),))


def lower(*nodes, library=(), shape=(None, 3)):
    return lower_data(function(*nodes), {f.name: f for f in library}, [Port("x", shape, "float32")])


@pytest.mark.parametrize(
    ("op", "kernel_shape"),
    [("_FusedMatMul", (3, 3)), ("_FusedConv2D", (1, 1, 3, 3)), ("FusedDepthwiseConv2dNative", (1, 1, 3, 1))],
)
def test_fused_operations(op, kernel_shape):
    kernel, bias, slope = normal(*kernel_shape), normal(3, seed=1), normal(3, seed=2)
    x = normal(4, 3, seed=3) if "MatMul" in op else normal(4, 2, 2, 3, seed=3)
    y = (x * kernel.ravel() if "Depthwise" in op else x @ kernel.reshape(3, 3)) + bias
    constants = [
        node(name, "Const", value=value) for name, value in zip("wbs", (kernel, bias, slope), strict=True)
    ]
    space = {} if "MatMul" in op else {"strides": [1, 1, 1, 1], "padding": "SAME"}
    for last, extra, factor in [("Relu", "", 0), ("LeakyRelu", "", 0.2), ("Prelu", "s", slope)]:
        fused = node("y", op, "x", "w", "b", *extra, fused_ops=["BiasAdd", last], epsilon=0.0, **space)
        [got] = lower(*constants, fused, shape=(None, *x.shape[1:])).interpret(x)
        np.testing.assert_allclose(got, np.where(y < 0, y * factor, y), atol=1e-5)


def test_a_switch_on_the_learning_phase():
    compiled = lower(
        node("off", "Const", value=np.array(False)),
        node("phase", "PlaceholderWithDefault", "off"),
        node("switch", "Switch", "x", "phase"),
        node("training", "Exp", Edge("switch", 1)),
        node("inference", "Neg", "switch"),
        node("pivot", "Identity", Edge("switch", 1)),
        node("zero", "Const", value=np.float32(0))._replace(after=("pivot",)),
        node("y", "Merge", "training", "inference", "zero"),
    )
    np.testing.assert_array_equal(compiled.interpret(normal(2, 3))[0], -normal(2, 3))


def test_a_long_chain_does_not_recurse():
    chain = [node(f"n{i + 1}", "Identity", f"n{i}") for i in range(5000)]
    [y] = lower(node("n0", "Neg", "x"), *chain).interpret(normal(1, 3))
    np.testing.assert_array_equal(y, -normal(1, 3))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("y", "Neg", "gone")], "'y'.*'gone' does not exist"),
        ([node("a", "Neg", "y"), node("y", "Neg", "a")], "depends on its own result"),
        ([node("a", "Neg", "x"), node("y", "Neg", Edge("a", 3))], "'a'.*result 3"),
        ([node("y", "Const")], "'y'.*make no sense"),
        ([node("y", "MatMul", "x", "x", transpose_a=True, transpose_b=True), node("z", "Tile", "y")], "'z'"),
        ([node("y", "ReadVariableOp", "x")], "'y'.*make no sense"),
        ([node("y", "PartitionedCall", "x", f="gone")], "'y'.*lacks a function"),
        ([node("y", "PartitionedCall", "x", "x", f="again")], "'y'.*do not match"),
        ([node("y", "PartitionedCall", "x", f="again")], "'again' calls itself"),
        ([node("y", "Case", "x", branches=7)], "'y'"),
    ],
)
def test_malformed_nodes_are_named(nodes, message):
    again = function(node("y", "PartitionedCall", "x", f="again"), name="again")
    with pytest.raises(ModelFileError, match=message):
        lower(*nodes, library=[again])


def test_an_input_that_nothing_feeds_is_refused():
    with pytest.raises(UnsupportedError, match=r"nothing feeds it.*'other'"):
        lower(node("other", "Placeholder"), node("y", "Add", "x", "other"))


@pytest.mark.parametrize(("depth", "limit"), [(25, "MAX_NODES"), (2000, "MAX_NESTING")])
def test_calls_are_bounded(depth, limit, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 2000)
    library = [
        function(
            node("a", "PartitionedCall", "x", f=f"f{i + 1}"),
            node("b", "PartitionedCall", "a", f=f"f{i + 1}"),
            name=f"f{i}",
        )
        for i in range(depth)
    ]
    with pytest.raises(ModelFileError, match=limit):
        lower(node("y", "PartitionedCall", "x", f="f0"), library=[*library, function(name=f"f{depth}")])
