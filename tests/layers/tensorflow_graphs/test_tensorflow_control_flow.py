"""Branches and loops, against TensorFlow."""

from types import SimpleNamespace

import numpy as np
import pytest
from lowered_functions import Compiled, lower, lower_data
from reference import assert_close, normal, randomize

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats.tensorflow.concrete import read_concrete
from fastinfer.graph import ops
from fastinfer.lowering.feeds import Port
from fastinfer.schedule.program import ForLoop

tf = pytest.importorskip("tensorflow")


def loops_of(compiled):
    return [step for step in compiled.program.steps if isinstance(step, ForLoop)]


def kernels_per_step(compiled):
    return sum(len(loop.steps) for loop in loops_of(compiled))


def test_a_branch_that_is_not_taken_raises_nothing():
    table = tf.constant(normal(3))

    def risky(x):
        tf.debugging.assert_less(x, 3.5)
        return tf.gather(table, tf.cast(x, tf.int32)) + tf.sqrt(x)

    def function(x):
        index = tf.cast(x[0, 1], tf.int32)
        chosen = tf.switch_case(index, [lambda: x, lambda: x * 2, lambda: x * 3])
        return tf.cond(x[0, 0] >= 0, lambda: risky(x), lambda: -x), chosen

    batches = np.float32([[[1, 0]], [[0, 1]], [[2, 2]], [[-5, 9]], [[-1, -1]]])
    compiled = lower(function, (None, 2)).agrees(*batches, native=True)
    with pytest.raises(InputError, match="out of range"):
        compiled.interpret(np.float32([[0, 3]]))


def test_a_branch_on_an_open_size_is_refused_if_it_matters():
    def fitted(x):
        missing = 4 - tf.shape(x)[1]
        return tf.cond(missing > 0, lambda: tf.pad(x, [[0, 0], [0, missing]]), lambda: x[:, :4])

    with pytest.raises(UnsupportedError, match="branches on a size"):
        lower(fitted, (None, None))
    lower(fitted, (None, 3)).agrees(normal(2, 3))
    lower(lambda x: tf.cond(tf.shape(x)[1] > 2, lambda: x, lambda: -x), (None, None)).agrees(
        normal(1, 2), normal(1, 3)
    )


RECURRENT = {
    "lstm": lambda layers: layers.LSTM(3, return_state=True),
    "gru backwards": lambda layers: layers.GRU(3, return_sequences=True, go_backwards=True),
    "bidirectional": lambda layers: layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
    "cells": lambda layers: layers.RNN([layers.SimpleRNNCell(2), layers.GRUCell(3, dropout=0.5)]),
}


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("name", RECURRENT)
def test_masked_recurrent_layers(keras, name):
    layer, x = RECURRENT[name](keras.layers), normal(3, 5, 4)
    mask = np.array([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1], [0] * 5], bool)
    layer(tf.constant(x))
    randomize(layer)
    compiled = lower(
        lambda x, mask: layer(x, mask=mask, training=False),
        (None, None, 4),
        ((None, None), "bool"),
        drops_writes=True,
    )
    assert compiled.agrees(
        [x, mask], [x[:1, :1], mask[:1, :1]], native=name == "bidirectional"
    ).has_independent_rows
    if name == "cells":  # the built-in layer runs each cell in a loop of its own
        return
    source, given = keras.Input((None, 4)), keras.Input((None,), dtype="bool")
    built_in = Compiled.of_keras(keras.Model([source, given], layer(source, mask=given)))
    assert kernels_per_step(compiled) <= kernels_per_step(built_in)


def test_a_stateful_layer(keras):
    layer, x = keras.layers.LSTM(3, stateful=True), normal(2, 4, 2)
    layer(tf.constant(x))
    lower(layer, (2, None, 2), is_state=True).agrees(x, x[:, :2], native=True)


def test_scans_maps_and_autograph():
    kernel = tf.constant(normal(3, 3))

    def function(x):
        steps = tf.transpose(x, [1, 0, 2])
        total, seen = x[:, 0], tf.TensorArray(tf.float32, 0, dynamic_size=True)
        for t in tf.range(1, tf.shape(x)[1]):
            total = tf.tanh(total @ kernel + x[:, t] - x[:, t - 1] * tf.cast(t, tf.float32))
        for t in tf.range(tf.shape(x)[1]):
            seen = seen.write(t, steps[t] + total)
        results = [
            tf.scan(lambda a, b: tf.tanh(a + b @ kernel), steps, x[:, 0]),
            tf.scan(lambda a, b: a * 0.5 + b, steps, reverse=True),
            tf.map_fn(lambda step: step * step, steps),
            seen.stack(),
        ]
        return total, *(tf.transpose(y, [1, 0, 2]) for y in results)

    compiled = lower(function, (None, None, 3)).agrees(normal(2, 5, 3), normal(1, 1, 3), native=True)
    assert compiled.has_independent_rows


def test_a_branch_that_a_constant_rules_out_may_hold_anything(keras2):
    crop = keras2.layers.RandomCrop(2, 2)
    lower(lambda x: crop(x, training=False), (None, 4, 4, 1)).agrees(normal(2, 4, 4, 1))
    with pytest.raises(UnsupportedError, match="runs Python code"):
        lower(lambda x: tf.cond(x[0] > 0, lambda: tf.py_function(abs, [x], x.dtype), lambda: x), (None,))


def test_the_scan_and_the_maps_of_keras_over_an_open_length(keras3):
    def function(x):
        steps = tf.transpose(x, [1, 0, 2])
        last, every = keras3.ops.scan(lambda h, step: (tf.tanh(h + step),) * 2, x[:, 0], steps)
        joined = tf.TensorArray(tf.float32, tf.shape(x)[1]).unstack(every).concat()
        return last, every, joined, keras3.ops.vectorized_map(tf.math.cumsum, x), distributed(x)

    distributed = keras3.layers.TimeDistributed(keras3.layers.Dense(2))
    distributed(normal(2, 5, 3))
    lower(function, (None, None, 3)).agrees(normal(2, 5, 3), normal(1, 1, 3), native=True)


def test_variables_that_only_look_equal_stay_apart():
    def function(x):
        a = b = c = d = tf.zeros_like(x[:, 0])
        count, seen = 0.0, tf.TensorArray(tf.float32, tf.shape(x)[1] + 2)
        for t in tf.range(tf.shape(x)[1] - 1, 0, -1):
            a, b, c, d = b, c, c + x[:, t], d + x[:, t]
            count, seen = count + 1, seen.write(t, x[:, t - 1])
        for t in tf.range(0, tf.shape(x)[1], 2):
            d = d * 0.5 + (x[:, t - 1] if t > 0 else x[:, t])
        return a, b, c * count, d, tf.transpose(seen.stack())

    lower(function, (None, None)).agrees(normal(2, 5), normal(3, 2), native=True)


def test_a_map_over_the_rows():
    def function(x):
        return tf.map_fn(lambda row: row / tf.reduce_sum(row), x), tf.foldl(tf.add, x) + x

    lower(function, (None, 3)).agrees(normal(4, 3), normal(1, 3), native=True)


def test_nested_and_growing_loops_are_unrolled():
    def function(x):
        inside = outside = x[:, 0]
        for t in tf.range(tf.shape(x)[1]):
            for _ in tf.range(2):
                inside = tf.sin(inside + x[:, t])
        for _ in tf.range(2):
            for t in tf.range(tf.shape(x)[1]):
                outside = tf.sin(outside + x[:, t])
        grown = x
        for t in tf.range(3):
            tf.autograph.experimental.set_loop_options(
                shape_invariants=[(grown, tf.TensorShape([None, None]))]
            )
            grown = tf.concat([grown, grown[:, t : t + 1] * 2], 1)
        return inside, outside, grown

    lower(function, (None, None)).agrees(normal(2, 3), normal(1, 4))


def test_the_loops_of_tensorflow_1():
    kernel = normal(3, 3)

    def function(x):
        def step(state, now):
            twice = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.sin(y)), (0, state))[1]
            return tf.tanh(twice @ kernel + now)

        return tf.transpose(tf.scan(step, tf.transpose(x, [1, 0, 2]), x[:, 0]), [1, 0, 2])

    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            source = tf.compat.v1.placeholder(tf.float32, (None, None, 3))
            result = function(source)
    finally:
        tf.compat.v1.enable_control_flow_v2()
    assert {"Enter", "TensorArrayV3"} <= {op.type for op in graph.get_operations()}
    ends = {"inputs": [source], "outputs": [result], "control_outputs": [], "name": "main"}
    data = read_concrete(SimpleNamespace(graph=SimpleNamespace(get_operations=graph.get_operations, **ends)))
    compiled, x = lower_data(*data, [Port("x", (None, None, 3), "float32")]), normal(2, 4, 3)
    assert_close(compiled.interpret(x), [function(tf.constant(x)).numpy()])
    assert compiled.has_independent_rows


def test_values_stop_a_loop():
    table = tf.constant(normal(4))

    def function(x, most=30):
        def step(i, y, seen):
            tf.debugging.assert_less(i, 4)
            return i + 1, y * 0.5 + 0.01 * table[i], seen.write(i, y)

        first = (0, x, tf.TensorArray(tf.float32, 30, element_shape=x.shape))
        i, y, _ = tf.while_loop(lambda _, y, __: tf.reduce_max(y) > 1, step, first, maximum_iterations=most)
        return y * tf.cast(i + 1, tf.float32)

    x = np.float32([[0.5, 0.9], [0.1, 0.2]])
    compiled = lower(function, (None, 2)).agrees(x, x * 3, x * 12, native=True)
    assert len(loops_of(compiled)) == 1
    with pytest.raises(InputError):
        compiled.interpret(x * 1000)
    lower(lambda x: function(x, 2), (None, 2)).agrees(x * 1000)
    with pytest.raises(UnsupportedError, match=r"Pass maximum_iterations.*'while'"):
        lower(lambda x: function(x, None), (None, 2))


def test_values_stop_a_loop_that_fills_an_array():
    def function(x):
        first = (0, x, tf.TensorArray(tf.float32, 6, element_shape=x.shape))
        _, _, seen = tf.while_loop(
            lambda i, y, _: (i < 6) & (tf.reduce_max(y) < 10),
            lambda i, y, seen: (i + 1, y * 3, seen.write(i, y)),
            first,
        )
        return tf.transpose(seen.stack(), [1, 0, 2])

    x = abs(normal(2, 3))
    lower(function, (None, 3)).agrees(x, x / 1000, native=True)


def test_noise_in_a_loop_is_new_in_each_step():
    def function(x):
        steps = tf.map_fn(lambda step: step + tf.random.uniform(tf.shape(step)), tf.transpose(x))
        return tf.transpose(steps)

    [y] = lower(function, (None, 3)).interpret(np.zeros((2, 3), "float32"))
    assert len(np.unique(y)) == 6
    with pytest.raises(UnsupportedError, match="draws random numbers"):
        lower(function, (None, None))


def test_hooks_serve_loop_bodies_and_branches():
    def function(x):
        total = x[:, 0]
        for t in tf.range(tf.shape(x)[1]):
            total += tf.math.lgamma(x[:, t]) if t > 0 else x[:, t]
        return total

    hooks = {"Lgamma": lambda node, operands: [ops.maximum(operands[0], 10)]}
    [y] = lower(function, (None, None), hooks=hooks).interpret(np.float32([[1, 2, 30]]))
    assert y.tolist() == [42]
