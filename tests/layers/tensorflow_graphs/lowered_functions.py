"""Traces a function with TensorFlow, lowers it, and runs it both ways."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from reference import assert_close

import fastinfer
from fastinfer.compiler import Build, optimize
from fastinfer.formats import Layer, Writer
from fastinfer.formats.tensorflow.concrete import read_concrete
from fastinfer.graph import ops, oracle
from fastinfer.graph.graph import Graph
from fastinfer.graph.rows import rows_are_independent
from fastinfer.layers.tensorflow import Table, Variable, lower_function
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.feeds import Port
from fastinfer.lowering.walker import Walker
from fastinfer.passes import Guards
from fastinfer.passes.recognize import recognize
from fastinfer.passes.simplify import lift_requirements
from fastinfer.runtime.options import Options
from fastinfer.schedule.scheduler import schedule
from fastinfer.util.nest import flatten


@dataclass
class Compiled:
    graph: Graph
    prepare: object
    concrete: object = None
    weights: tuple = ()

    @staticmethod
    def of_keras(model):
        """By the lowerings of Keras's own layers."""
        pipeline = fastinfer.from_keras(model)._pipeline
        return Compiled(pipeline.lowered.graph, None, weights=pipeline.weights_for(pipeline.lowered))

    def interpret(self, *inputs):
        return oracle.run(self.graph, [], self.fed(inputs))[: len(self.graph.outputs)]

    def native(self):
        engine = Build.of(self.graph, [], Options()).engine([])
        return lambda *inputs: engine.run(self.fed(inputs), None)

    def fed(self, inputs):
        return self.prepare(inputs) if self.prepare else list(inputs)

    def agrees(self, *batches, native=False):
        import tensorflow as tf

        run = self.native() if native else self.interpret
        for inputs in batches:
            inputs = flatten(inputs)
            want = [np.asarray(y) for y in tf.nest.flatten(self.concrete(*map(tf.constant, inputs)))]
            assert_close([np.asarray(y) for y in run(*inputs)], want)
        return self

    @property
    def has_independent_rows(self):
        return rows_are_independent(optimize(self.graph, Guards([])))

    @property
    def program(self):
        return schedule(optimize(self.graph, Guards(self.weights)))


def lower_data(function, library, ports, captured=(), hooks=None):
    # Under Keras 3's rules, which the lowering must not follow.
    walker = Walker(SimpleNamespace(writer=Writer((3, 16, 0))), {})
    call = LayerCall(walker, Layer("traced", "Traced", {}))
    inputs = [walker.feeds.connect(port, i).value for i, port in enumerate(ports)]
    results = lower_function(call, function, library, [*inputs, *captured], hooks or {})
    graph = Graph(tuple(walker.feeds.tensors), tuple(results), tuple(walker.updates.values()))
    return Compiled(recognize(lift_requirements(graph), Guards([])), walker.feeds.prepare())


def trace(function, *specs):
    """A spec is a shape for float32, or a shape and a dtype."""
    import tensorflow as tf

    pairs = [spec if isinstance(spec[-1], str) else (spec, "float32") for spec in specs]
    concrete = tf.function(function).get_concrete_function(*(tf.TensorSpec(*pair) for pair in pairs))
    return concrete, [Port(f"x{i}", *pair) for i, pair in enumerate(pairs)]


def lower(function, *specs, tables=(), hooks=None, **switches):
    """`switches` are those of every `Variable`."""
    concrete, ports = trace(function, *specs)
    handles = {id(x.handle): Variable(_constant(x), **switches) for x in concrete.variables}
    for table in tables:
        handles[id(table.resource_handle)] = Table(*(x.numpy() for x in table.export()))
    captured = [handles.get(id(x)) or _constant(x) for x, _ in concrete.graph.captures]
    compiled = lower_data(*read_concrete(concrete), ports, captured, hooks)
    compiled.concrete = concrete
    return compiled


def _constant(x):
    if x.dtype.name == "string":
        return np.array(x.numpy(), object)
    return ops.constant(x.numpy(), x.dtype.name)
