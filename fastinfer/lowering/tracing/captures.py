"""What a traced function takes from outside: weights, other variables, tables and constants."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from fastinfer.formats.keras.own_code import as_array, numeric_weights
from fastinfer.formats.tensorflow.graph import Function
from fastinfer.formats.traces import Capture
from fastinfer.lowering.tracing.hazards import Hazard
from fastinfer.util.nest import flatten

_SEEDS = ("seed_generator_state", "StateVar")  # the names of Keras 3's and of TensorFlow's


def captures_of(concrete: Any, functions: Sequence[Function], model: Any) -> tuple[Capture, ...]:
    variables = {id(x.handle): x for x in concrete.variables}
    weights = {_handle_id(x): i for i, x in enumerate(numeric_weights(model) if model else ())}
    kinds = {_handle_id(x): kind for x, kind in _special_variables(model)} if model else {}

    def capture(x: Any) -> Capture:
        if x.dtype != tf.resource:
            return Capture("constant", as_array(x))
        if (variable := variables.get(id(x))) is None:
            return Capture("table", _exported(x, functions))
        kind = "scratch" if any(name in variable.name for name in _SEEDS) else kinds.get(id(x))
        if kind is None and id(x) in weights:
            return Capture("weight", (weights[id(x)], tuple(variable.shape), variable.dtype.name))
        value = as_array(variable)
        return Capture(kind or "variable", np.zeros_like(value) if kind == "state" else value)

    return tuple(capture(x) for x, _ in concrete.graph.captures)


def _special_variables(model: Any) -> Iterator[tuple[Any, str]]:
    """Those that a call may assign, each with its kind of `Capture`."""
    for metric in model.metrics:
        yield from ((x, "scratch") for x in metric.variables)
    for layer in model._flatten_layers():
        if getattr(layer, "stateful", False) and hasattr(layer, "cell"):
            yield from ((x, "state") for x in flatten(layer.states) if x is not None)


def _handle_id(variable: Any) -> int:
    return id(getattr(variable, "_value", variable).handle)  # Keras 3 wraps TensorFlow's variables


def _exported(handle: Any, functions: Sequence[Function]) -> tuple[Any, Any]:
    """A table's keys and values. Its handle does not tell their dtypes, but the nodes that read tables do."""
    nodes = (node for function in functions for node in function.nodes.values())
    for dtypes in {(x.attributes["Tin"], x.attributes["Tout"]) for x in nodes if "LookupTableFind" in x.op}:
        with suppress(tf.errors.OpError):
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=dtypes[0], Tvalues=dtypes[1]
            )
            return as_array(keys), as_array(values)
    raise Hazard("it uses a resource of TensorFlow's that is neither a variable nor a table that it reads")
