"""Runs what the readers give: a `Program` node by node in TensorFlow, and a config with its weights."""

import inspect
import json
import os
import random
from contextlib import ExitStack

import numpy as np
from fuzz.targets import Choices

from fastinfer.errors import FastInferError
from fastinfer.formats import ModelFile
from fastinfer.formats.keras.config import read_network
from fastinfer.formats.keras.releases import identify_writer
from fastinfer.formats.tensorflow.program import Table, Variable
from fastinfer.lowering.lower import lower


def network_of(config, version=None):
    writer = identify_writer(config, version, None, "tensorflow")
    return read_network(config, writer), writer


def weights_of(config, store_for, version=None):
    """What `get_weights()` would give, once the lowering has said what each layer needs."""
    network, writer = network_of(config, version)
    saved = ModelFile(json.dumps(config), network, writer, store_for(network), {}, ExitStack())
    return list(saved.read_weights(lower(saved).needs).values())


def randomize(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(0.1, 1, np.shape(x)).astype(x.dtype) for x in model.get_weights()])
    return model


def assert_same_arrays(actual, expected):
    assert [np.shape(x) for x in actual] == [np.shape(x) for x in expected]
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def varied_model(keras, shares=True):
    """Nested, wrapped, shared, frozen, recurrent and attention layers."""
    layers = keras.layers
    shared = layers.Dense(4)
    inner_input = keras.Input((3, 4))
    inner = keras.Model(
        inner_input, layers.BatchNormalization()((shared if shares else layers.Dense(4))(inner_input))
    )
    frozen = keras.Sequential([keras.Input((3, 4)), layers.Dense(4), layers.Dropout(0.5), layers.Dense(4)])
    frozen.trainable = False
    first = x = keras.Input((3, 4))
    for layer in (
        shared,
        inner,
        frozen,
        layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
        layers.RNN(layers.GRUCell(4), return_sequences=True),
        layers.TimeDistributed(layers.Dense(4)),
        layers.Dense(4, activation=layers.PReLU()),
        layers.DepthwiseConv1D(1),
        layers.SeparableConv1D(4, 1),
        layers.Normalization(),
        layers.LayerNormalization(),
    ):
        x = layer(x)
    x = layers.MultiHeadAttention(2, 2)(x, x * 2)
    x = layers.AdditiveAttention()([x, x])
    model = keras.Model(first, x)
    model(np.ones((1, 3, 4), "float32"))  # only a call builds an activation
    return randomize(model)


def run(program, *inputs):
    import tensorflow as tf

    def captured(capture):
        if isinstance(capture, Variable):
            return tf.Variable(capture.array.read())
        if isinstance(capture, Table):
            columns = [x.tolist() if x.dtype == object else x for x in (capture.keys, capture.values)]
            return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*columns), columns[1][0])
        return tf.constant(capture)

    alive = [captured(capture) for capture in program.captures]
    handles = [getattr(x, "handle", getattr(x, "resource_handle", x)) for x in alive]
    results = _call(program.function, program.library, [*map(tf.constant, inputs), *handles])
    return [result.numpy() for result in results]


def _call(function, library, arguments):
    values = {name: [value] for name, value in zip(function.parameters, arguments, strict=True)}

    def value(edge):
        if edge.node not in values:
            node = function.nodes[edge.node]
            values[edge.node] = _apply(node, library, [value(source) for source in node.inputs])
        return values[edge.node][edge.position]

    return [value(edge) for edge in function.results]


def _apply(node, library, inputs):
    import tensorflow as tf
    from tensorflow.python.framework import op_def_registry

    attributes = dict(node.attributes)
    if node.op == "Const":
        return [tf.constant(attributes["value"], attributes["dtype"])]
    if node.op.endswith("PartitionedCall"):
        return _call(library[attributes["f"]], library, inputs)
    if node.op.endswith("While"):
        while _call(library[attributes["cond"]], library, inputs)[0]:
            inputs = _call(library[attributes["body"]], library, inputs)
        return inputs
    if node.op.endswith("If"):
        return _call(library[attributes["then_branch" if inputs[0] else "else_branch"]], library, inputs[1:])
    operation, arguments = getattr(tf.raw_ops, node.op), {}
    names = inspect.signature(operation).parameters  # Python renames some
    for name, argument in zip(names, op_def_registry.get(node.op).input_arg, strict=False):
        if argument.number_attr or argument.type_list_attr:
            count = node.attributes.get(argument.number_attr) or len(attributes[argument.type_list_attr])
            arguments[name], inputs = inputs[:count], inputs[count:]
        else:
            arguments[name], *inputs = inputs
        for inferred in (argument.type_attr, argument.number_attr, argument.type_list_attr):
            attributes.pop(inferred, None)
    if "squeeze_dims" in attributes:
        attributes["axis"] = attributes.pop("squeeze_dims")
    for name in attributes.keys() & {"shape", "element_shape"}:
        attributes[name] = tf.TensorShape(attributes[name])
    return tf.nest.flatten(operation(**arguments, **attributes))


def fuzz(target, count):
    """Calls `target` with seeded choices. FUZZ_FACTOR in the environment multiplies how often."""
    rng, outcomes = random.Random(0), set()
    for _ in range(count * int(os.environ.get("FUZZ_FACTOR", 1))):
        data = rng.randbytes(64)
        try:
            target(Choices(data))
            outcomes.add(True)
        except FastInferError:
            outcomes.add(False)
        except Exception as error:
            error.add_note(f"input {data.hex()}")
            raise
    assert outcomes == {True, False}
