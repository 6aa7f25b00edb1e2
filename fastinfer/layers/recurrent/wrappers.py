"""Layers that apply another layer along time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.graph import toposort
from fastinfer.graph.rows import keeps_rows_apart
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.recurrent.rnn import read_steps, sequence_masks
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.registry import layer, refuse
from fastinfer.util.nest import flatten, map_structure

_MERGES: dict[str | None, Callable[[Tensor, Tensor], list[Tensor]]] = {
    "ave": lambda a, b: [(a + b) * 0.5],
    "concat": lambda a, b: [ops.concat([a, b], -1)],
    "mul": lambda a, b: [a * b],
    "sum": lambda a, b: [a + b],
    None: lambda a, b: [a, b],
}

# To these, time is just one more leading axis.
_LAST_AXIS_LAYERS = ("Activation", "Dense", "Embedding")
_MOST_SINGLE_STEPS = 256


@layer("Bidirectional")
def bidirectional(call: LayerCall, inputs: Any, initial_state: Any = None, mask: Any = None) -> Any:
    steps = read_steps(call, inputs, initial_state, mask)
    [forward], [backward] = call.layer.inner["forward_layer"], call.layer.inner["backward_layer"]
    returns_sequences = bool(forward.config.get("return_sequences"))
    # From tf.keras 2.2.4 on, the masked steps of a sequence are zero, whatever the wrapped layers say.
    zero_masked = returns_sequences and call.writer.may_run_on_tensorflow_2 and not call.writer.standalone
    half = len(steps.initial) // 2
    (ahead, *ahead_states), (behind, *behind_states) = (
        flatten(call.apply(inner, steps.x, initial_state=initial, mask=steps.mask, zero_masked=zero_masked))
        for inner, initial in ((forward, steps.initial[:half]), (backward, steps.initial[half:]))
    )
    aligned = behind.value
    if returns_sequences:
        aligned = ops.flip(aligned, 0 if forward.config.get("time_major") else 1)
    merged = _MERGES[call.choice("merge_mode", list(_MERGES), "concat")](ahead.value, aligned)
    outputs = [Masked(y, steps.passed_mask if returns_sequences else None, ahead.half) for y in merged]
    results = [*outputs, *ahead_states, *behind_states]
    return results if len(results) > 1 else results[0]


@layer("TimeDistributed", note="not of a stateful layer")
def time_distributed(call: LayerCall, inputs: Any, mask: Any = None) -> Any:
    [inner] = call.layer.inner["layer"]
    if any(part.config.get("stateful") for part in inner.walk()):
        raise call.unsupported("it wraps a stateful layer")
    obeyed, passed = sequence_masks(call, mask)
    batch, count = flatten(inputs)[0].shape[:2]
    keeps_time = inner.class_name in _LAST_AXIS_LAYERS

    def fold(x: Tensor) -> Tensor:
        x = ops.require(x, x.shape[1], "==", count, "its inputs differ in their number of steps")
        return x if keeps_time else ops.reshape(x, (batch * count, *x.shape[2:]))

    def unfold(x: Tensor) -> Tensor:
        return x if keeps_time else ops.reshape(x, (batch, count, *x.shape[1:]))

    def result(y: Masked) -> Masked:
        if call.writer.time_distributed_ignores_inner_mask:  # it never asks the wrapped layer for a mask
            mask = passed
        elif y.mask is not None:
            mask = unfold(y.mask)
        else:
            mask = None if passed is None else ops.reduce("max", passed, range(2, passed.rank))
        return replace(y, value=unfold(y.value), mask=mask)

    folded = map_structure(lambda x: Masked(fold(x), None if obeyed is None else fold(obeyed)), inputs)
    results = call.apply(inner, folded)
    if call.writer.time_distributed_calls_each_step and _mixes_rows(folded, results):
        return map_structure(lambda y: replace(y, mask=passed), _step_by_step(call, inputs, obeyed))
    return map_structure(result, results)


def _mixes_rows(given: Any, results: Any) -> bool:
    """Whether a row's result depends on the other rows, on their number or on its place among them."""

    def tensors(items: Any) -> list[Tensor]:
        return [x for each in flatten(items) for x in (each.value, each.mask) if isinstance(x, Tensor)]

    earlier = set(tensors(given))
    made = [x for x in toposort(tensors(results), lambda x: x not in earlier) if x not in earlier]
    if any(str(dims.DRAW) in dims.symbols_in(*x.op.sizes()) for x in made):
        fed = set(earlier)  # noise is made from positions, but any position will do
        for x in made:
            fed.update(() if fed.isdisjoint(x.inputs) else [x])
        made = [x for x in made if x in fed]
    return not all(map(keeps_rows_apart, made))


def _step_by_step(call: LayerCall, inputs: Any, mask: Tensor | None) -> Any:
    [inner], count = call.layer.inner["layer"], flatten(inputs)[0].shape[1]
    if not isinstance(count, int) or count > _MOST_SINGLE_STEPS:
        raise call.unsupported(
            f"its layer mixes rows, which needs a fixed number of steps, at most {_MOST_SINGLE_STEPS}"
        )

    def step(t: int) -> Any:
        visible = None if mask is None else ops.index(mask, [slice(None), t])
        return call.apply(
            inner, map_structure(lambda x: Masked(ops.index(x, [slice(None), t]), visible), inputs)
        )

    steps = [step(t) for t in range(count)]
    columns = zip(*map(flatten, steps), strict=True)
    return map_structure(lambda y: replace(y, value=ops.stack([x.value for x in next(columns)], 1)), steps[0])


refuse("Wrapper", because="it is only a base class for custom wrappers")
