"""Runs a user's own code by its trace, which is made on the spot while the code is at hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastinfer.errors import UnsupportedError
from fastinfer.formats import Layer, Network, WeightSpec
from fastinfer.formats.tensorflow.graph import Node
from fastinfer.formats.traces import MASKED_TENSOR, PART, REMASKED, SAVED, TENSOR, Capture, Spec, Trace
from fastinfer.graph import dims, ops
from fastinfer.graph.graph import label
from fastinfer.graph.tensor import DTYPES, Tensor
from fastinfer.layers.code.saved_functions import saved_operands
from fastinfer.layers.tensorflow import Table, Variable, lower_function
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.dtypes import HALVES
from fastinfer.lowering.feeds import Text
from fastinfer.lowering.registry import TRACED, layer
from fastinfer.util.nest import flatten, map_dicts, map_structure

Recorder = Callable[[Any, Sequence[Spec]], Trace]  # of a `Trace`'s `arguments` and the specs of its tensors


@layer(TRACED)
def traced_layer(call: LayerCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    code = call.walker.saved.code

    def record(arguments: Any, specs: Sequence[Spec]) -> Trace:
        from fastinfer.lowering.tracing import trace_layer

        return trace_layer(call.layer, code, arguments, specs, call.walker.wanted)

    if any(trace.role == SAVED for trace in code.traces.get(call.layer, ())):
        return run_traced(call, SAVED, saved_operands(call, args, kwargs), None)
    operands = args, kwargs, call.training
    return run_traced(call, "call", operands, record if call.layer in code.live_layers else None)


def run_traced(call: LayerCall, role: str, operands: Any, record: Recorder | None) -> Any:
    """The results, each `Masked`, for `operands`: Python values and `Masked` ones in any structure."""
    given: list[Masked] = [x for x in flatten(operands) if isinstance(x, Masked)]
    values = [*(x.value for x in given), *(x.mask for x in given if x.mask is not None)]
    if not all(isinstance(x, Tensor | Text) for x in values):
        raise call.unsupported("it takes complex numbers, which a trace cannot")
    arguments = map_structure(_marker, operands)
    halves = [x.half for x in given] + [None] * (len(values) - len(given))
    traces = call.walker.saved.code.traces.setdefault(call.layer, [])
    # A trace keeps the results of those layers within it that were wanted when it was made.
    inside = set(call.walker.wanted)
    inside -= {each.name for each in call.walker.saved.network.walk()} if inside else set()

    def trace_for(tensors: Sequence[Any]) -> Trace:
        specs = [_spec(x, half) for x, half in zip(tensors, halves, strict=True)]
        serving = (each for each in traces if each.serves(role, arguments, specs))
        known = max(serving, key=lambda each: len(inside & each.results[1].keys()), default=None)
        if known and (record is None or role != "call" or inside <= known.results[1].keys()):
            return known
        if record is None:
            shown = ", ".join(f"{x.dtype}{list(x.shape)}" for x in specs)
            shown += " with training=True" * call.training
            raise call.unsupported(f"its code is not at hand, and was not traced for inputs of {shown}")
        traces.append(made := record(arguments, specs))
        return made

    earlier = len(traces)
    try:
        return _lower(call, trace_for(values), values, given)
    except UnsupportedError:
        del traces[earlier:]  # it would serve fixed sizes too, for which the code may give a simpler graph
        if not (rows := _declared_rows(call.walker.saved.network)):
            raise
    # The code may rely on the batch size that the model declares.
    results = _lower(call, trace_for(fixed := [_with_rows(x, rows) for x in values]), fixed, given)
    return map_structure(lambda y: y and _with_open_rows(y, rows), results)


def _marker(item: Any) -> Any:
    return item if not isinstance(item, Masked) else TENSOR if item.mask is None else MASKED_TENSOR


def _spec(x: Tensor | Text, half: str | None) -> Spec:
    shape = tuple(size if isinstance(size, int) else None for size in x.shape)
    return Spec(half or x.dtype if isinstance(x, Tensor) else "string", shape)


def _lower(call: LayerCall, trace: Trace, values: Sequence[Any], arguments: Sequence[Masked]) -> Any:
    def part(node: Node, operands: list[Any]) -> list[Any]:
        inner = call.layer.inner["parts"][node.attributes["index"]]
        given = [Masked(x) for x in operands]
        return [call.apply(inner, given if node.attributes["takes_list"] else given[0]).value]

    captured = [_captured(call, capture) for capture in trace.captures]
    made = lower_function(call, trace.function, trace.library, [*values, *captured], {PART: part})
    if not all(isinstance(y, Tensor | Text) for y in made):
        raise call.unsupported("one of its results is no tensor of real numbers or of strings")
    label([y for y in made if isinstance(y, Tensor)], (call.layer.name,))
    masks = dict(zip(trace.masked, made[len(made) - len(trace.masked) :], strict=True))
    remaining = enumerate(made)

    def result(dtype: str | None) -> Masked | None:
        if dtype is None:
            return None
        position, y = next(remaining)
        return Masked(y, masks.get(position), dtype if dtype in HALVES else None)

    results, of_inner_layers = map_structure(result, trace.results)
    if not call.writer.keeps_order_of_ordered_dicts:
        results = map_dicts(dict, results)
    for argument, after in zip(arguments, of_inner_layers.pop(REMASKED, ()), strict=False):
        argument.mask = after.mask if after else argument.mask
    for name, calls in of_inner_layers.items():
        call.walker.results[Layer(name, "Layer", {})] += calls
    return results


def _captured(call: LayerCall, capture: Capture) -> Any:
    kind, value = capture
    if kind == "weight":
        position, shape, dtype = value
        spec = WeightSpec(f"weight_{position}", tuple(shape), position=position)
        weight = call.walker.weight(call.layer, spec, _computed_as(call, dtype))
        return Variable(weight, drops_writes=call.training)  # such as those of moving statistics
    if kind == "table":
        return Table(*value)
    if value.dtype == object:
        return value
    if kind == "scratch":  # its dtype may be one that the graph lacks
        return Variable(ops.constant(np.zeros(value.shape), "float32"), drops_writes=True)
    if kind == "state" and call.walker.results.get(call.layer):
        raise call.unsupported("it is stateful, and called more than once")
    x = ops.constant(value, _computed_as(call, value.dtype.name))
    if kind == "state":
        return Variable(ops.constant(np.zeros_like(value), x.dtype), is_state=True, resumes=value)
    return x if kind == "constant" else Variable(x)


def _computed_as(call: LayerCall, dtype: str) -> str:
    if dtype not in (*DTYPES, *HALVES):
        raise call.unsupported(f"it holds an array of {dtype}, which is not implemented")
    return "float32" if dtype in HALVES else dtype


def _declared_rows(network: Network) -> int | None:
    shapes = (source.call.layer.config["batch_shape"] for source in flatten(network.inputs))
    return next((shape[0] for shape in shapes if shape and shape[0]), None)


def _with_rows(x: Any, rows: int) -> Any:
    if not isinstance(x, Tensor) or x.shape[:1] != (dims.BATCH,):
        return x
    x = ops.require(x, dims.BATCH, "==", rows, f"its code needs batches of {rows} rows")
    return ops.reshape(x, (rows, *x.shape[1:]))


def _with_open_rows(y: Masked, rows: int) -> Masked:
    value, mask = (
        ops.reshape(x, (dims.BATCH, *x.shape[1:])) if isinstance(x, Tensor) and x.shape[:1] == (rows,) else x
        for x in (y.value, y.mask)
    )
    return Masked(value, mask, y.half)
