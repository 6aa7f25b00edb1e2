"""Models made of operation nodes.

A row is a function from a library `o` (`keras.ops` or `tensorflow`) and the inputs `t` to a list of tensors.
"""

import tempfile

import numpy as np
import pytest
from reference import assert_close, assert_matches_keras, keras_result, normal, save

from fastinfer.formats import open_model
from fastinfer.graph import oracle
from fastinfer.lowering.lower import lower
from fastinfer.util.nest import flatten

MATRIX = normal(6, 3, seed=5)

# Each input's shape after the batch, and how its values are drawn. None is left open: 5 and then 8.
_INPUTS = {
    "x": ((None, 6), "normal"),
    "y": ((None, 6), "normal"),
    "v": ((6,), "normal"),
    "w": ((6,), "normal"),
    "square": ((3, 3), "normal"),
    "i": ((4,), "ids"),  # int32, from 0 to 5
    "j": ((4,), "ids"),
    "image": ((7, 6, 3), "fraction"),
    "pixels": ((7, 6, 3), "bytes"),
    "features": ((None, None, 4), "normal"),
    "volume": ((4, 5, 4, 2), "normal"),
    "wave": ((50,), "normal"),
    "long": ((1200,), "normal"),
}
_DTYPES = {"ids": "int32", "bytes": "uint8"}


class Inputs:
    """Makes each input when a row first asks for it."""

    def __init__(self, keras):
        self.keras, self.made = keras, {}

    def __getattr__(self, name):
        if name not in self.made:
            shape, kind = _INPUTS[name]
            self.made[name] = self.make(name, shape, _DTYPES.get(kind, "float32"))
        return self.made[name]

    def make(self, name, shape, dtype):
        return self.keras.Input(shape, dtype=dtype)

    def model(self, outputs):
        return self.keras.Model(list(self.made.values()), outputs)

    def samples(self):
        return [[_sample(name, batch, steps) for name in self.made] for batch, steps in ((3, 5), (2, 8))]


def _sample(name, batch, steps):
    rng, (shape, kind) = np.random.default_rng([batch, *name.encode()]), _INPUTS[name]
    shape = (batch, *(size or steps for size in shape))
    if kind in _DTYPES:
        return rng.integers(0, 6 if kind == "ids" else 256, shape).astype(_DTYPES[kind])
    return (rng.random if kind == "fraction" else rng.standard_normal)(shape).astype("float32")


def as_kernel_layers(row, inputs):
    """The row's results, with a TensorFlowOpLayer for each kernel, as TensorFlow up to 2.3 made them."""
    import tensorflow as tf
    from tf_keras.src.engine.base_layer import TensorFlowOpLayer

    stand_ins = Inputs(None)
    stand_ins.make = lambda name, shape, dtype: tf.compat.v1.placeholder(dtype, (None, *shape))
    with tf.Graph().as_default() as graph:
        results = flatten(row(tf, stand_ins))
    known = {x.name: getattr(inputs, name) for name, x in stand_ins.made.items()}
    for op in graph.get_operations():
        if op.outputs and (fed := [known[x.name] for x in op.inputs if x.name in known]):
            constants = {i: _constant(tf, x) for i, x in enumerate(op.inputs) if x.name not in known}
            node = op.node_def
            node.name = f"{op.type}_{inputs.keras.backend.get_uid('kernel')}"
            made = TensorFlowOpLayer(node.SerializeToString(), constants=constants, name=node.name)(fed)
            known.update(zip([y.name for y in op.outputs], tf.nest.flatten(made), strict=True))
    return [known[y.name] for y in results]


def _constant(tf, x):
    if (value := tf.get_static_value(x)) is not None:
        return value
    with tf.compat.v1.Session(graph=x.graph) as session:
        return session.run(x)


def build(spelling, rows):
    """The rows side by side in one model, and its inputs."""
    keras = pytest.importorskip("keras" if spelling == "keras.ops" else "tf_keras")
    library, inputs = (
        keras.ops if spelling == "keras.ops" else pytest.importorskip("tensorflow"),
        Inputs(keras),
    )
    results = [
        as_kernel_layers(row, inputs) if spelling == "kernels" else row(library, inputs) for row in rows
    ]
    return inputs, flatten(results)


def assert_graph_matches(inputs, outputs, file_format):
    """Compares the lowered graph, run by the oracle. That needs no compiler, and so is quick."""
    model = inputs.model(outputs)
    with tempfile.TemporaryDirectory() as folder, open_model(save(model, folder, file_format), None) as saved:
        graph = lower(saved).graph
    for x in inputs.samples():
        expected = flatten(keras_result(model, x))
        for output, got, want in zip(outputs, oracle.run(graph, [], x), expected, strict=True):
            try:
                assert_close(got, want)
            except AssertionError as error:
                raise AssertionError(f"{output._keras_history[0].name}: {error}") from error


def each_row(both=None, keras_ops=None, tensorflow=None, kernels=None, not_as_kernels=(), slow=()):
    """Runs a test on each row in each of its spellings: interpreted and, as a slow test, compiled."""
    both, keras_ops, tensorflow = both or {}, keras_ops or {}, tensorflow or {}
    kernels = both | tensorflow | (kernels or {})
    kernels = {name: row for name, row in kernels.items() if name not in not_as_kernels}
    rows = {"keras.ops": both | keras_ops, "tf": both | tensorflow, "kernels": kernels}
    return pytest.mark.parametrize(
        ("spelling", "row", "compiled"),
        [
            pytest.param(
                spelling,
                row,
                compiled,
                id=f"{spelling}-{name}{'-compiled' * compiled}",
                marks=[pytest.mark.slow] if compiled or f"{spelling}-{name}" in slow else [],
            )
            for compiled in (False, True)
            for spelling in rows
            for name, row in rows[spelling].items()
        ],
    )


def assert_row_matches(spelling, row, compiled):
    inputs, outputs = build(spelling, [row])
    if compiled:  # in the other format, for Keras 3
        assert_matches_keras(inputs.model(outputs), *inputs.samples(), formats=["h5"])
    else:
        assert_graph_matches(inputs, outputs, "keras" if spelling == "keras.ops" else "h5")
