"""Recurrent layers: cells looped over time, with masks, initial states and state that outlasts a call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastinfer.formats import Network
from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.recurrent import cells
from fastinfer.layers.recurrent.cells import Cell
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.registry import layer
from fastinfer.util.nest import flatten

IGNORED_KEYS = (*cells.IGNORED_CELL_KEYS, "consume_less", "input_dim", "input_length", "use_cudnn")


@dataclass(frozen=True)
class Steps:
    """The arguments of a recurrent layer."""

    x: Tensor
    initial: list[Tensor]  # empty if none are given
    mask: Tensor | None
    passed_mask: Tensor | None  # what a returned sequence carries


def read_steps(call: LayerCall, inputs: Any, initial_state: Any, mask: Any) -> Steps:
    """Keras 2 lists the initial states after the input, and Keras 3 passes them by keyword."""
    x, *initial = [item for item in flatten([inputs, initial_state]) if item is not None]
    if call.setting("num_constants", 0) or not all(isinstance(state, Tensor) for state in initial):
        raise call.unsupported("it is given constants, and not only a sequence and its initial states")
    if (
        len(initial) == 1 and initial[0].is_static and initial[0].rank == x.rank
    ):  # Keras 2's list of constants
        initial = [ops.index(initial[0], [i]) for i in range(dims.fixed(initial[0].shape[0]))]
    obeyed, passed = sequence_masks(call, mask)
    if initial and mask is None and call.writer.initial_state_hides_mask:
        obeyed = None  # Keras 3 fills in `mask` only for a call with one tensor argument
    return Steps(call.floats(x), [call.floats(state) for state in initial], obeyed, passed)


def sequence_masks(call: LayerCall, explicit: Any) -> tuple[Tensor | None, Tensor | None]:
    """The mask that a recurrent layer or a wrapper obeys, and the one that it hands on."""
    implicit, explicit = flatten(call.mask)[0], flatten(explicit)[0]
    obeyed = implicit if explicit is None else ops.cast(explicit, "bool")
    if call.writer.recurrent_layers_drop_masks:  # these layers stopped declaring that they support masks
        return obeyed, None
    return obeyed, implicit if call.writer.passes_implicit_mask else obeyed


@layer("SimpleRNN", "LSTM", "GRU", "CuDNNLSTM", "CuDNNGRU", "RNN", ignores=IGNORED_KEYS)
def recurrent(
    call: LayerCall, inputs: Any, initial_state: Any = None, mask: Any = None, zero_masked: bool | None = None
) -> Any:
    """`zero_masked` is for Bidirectional, which overrules `zero_output_for_mask`."""
    steps, kind = read_steps(call, inputs, initial_state, mask), call.layer.class_name
    if steps.x.rank != 3:
        raise call.malformed(f"it needs [batch, steps, features], and gets {list(steps.x.shape)}")
    features = cells.feature_count(call, steps.x)
    if kind == "RNN":
        stack = cells.inner_cells(call, "cell", features)
    elif kind.startswith("CuDNN"):
        stack = [cells.CELLS[kind.removeprefix("CuDNN")](call, features)]
    else:
        stack = [cells.CELLS[kind](call, features, folder="cell")]
    shows_states = steps.initial or steps.mask is not None or call.setting("return_state", False)
    if len(stack) > 1 and call.writer.standalone and shows_states:
        raise call.unsupported("multi-backend Keras had no one order for the states of stacked cells")
    return run_cells(call, stack, steps, zero_masked)


def run_cells(call: LayerCall, stack: Sequence[Cell], steps: Steps, zero_masked: bool | None) -> Any:
    """The layer's results. Stacked cells run one after the other, each over the whole sequence."""
    time_major, backwards = call.setting("time_major", False), call.setting("go_backwards", False)
    x, mask = steps.x, None if steps.mask is None else with_rank(steps.mask, steps.x.rank)
    if time_major:
        x, mask = ops.move_axis(x, 0, 1), None if mask is None else ops.move_axis(mask, 0, 1)
    if backwards and mask is not None:
        mask = ops.flip(mask, 1)

    projected = stack[0].project(x)
    if backwards:
        projected = ops.flip(projected, 1)
    batch, _, *space, _ = projected.shape
    shapes = [(batch, *space, cell.units) for cell in stack for _ in range(cell.state_count)]
    if steps.initial and len(steps.initial) != len(shapes):
        raise call.malformed(f"it has {len(shapes)} states, and is given {len(steps.initial)}")
    initial = [ops.broadcast_to(state, shape) for state, shape in zip(steps.initial, shapes, strict=False)]
    kept: list[Tensor] = []
    if call.setting("stateful", False) and not call.walker.streamed_lengths:
        kept, initial = _resume(call, shapes, initial)
    waiting = iter(initial or [ops.full(shape, 0, call.dtype) for shape in shapes])

    final: list[Tensor] = []
    for i, cell in enumerate(stack):
        first = [next(waiting) for _ in range(cell.state_count)]
        histories = _loop(cell, cell.project(x) if i else projected, mask, first)
        x = ops.slice_axis(histories[0], 1, 1, None)
        last = [ops.final(history) for history in histories]
        final += last
    for state, value in zip(kept, final, strict=False):
        call.update(state, value)

    shown = _shown_steps(call, mask, zero_masked, starts_from_zero=not initial)
    if call.setting("return_sequences", False):
        x = x if shown is None else ops.where(shown, x, 0)
        output = Masked(ops.move_axis(x, 1, 0) if time_major else x, steps.passed_mask)
    else:
        output = Masked(
            last[0] if shown is None else ops.where(ops.index(shown, [slice(None), -1]), last[0], 0)
        )
    return [output, *map(Masked, final)] if call.setting("return_state", False) else output


def with_rank(mask: Tensor, rank: int) -> Tensor:
    """A mask covers the leading axes, so it needs trailing ones to broadcast."""
    return ops.reshape(mask, (*mask.shape, *[1] * (rank - mask.rank)))


def _loop(cell: Cell, projected: Tensor, mask: Tensor | None, initial: list[Tensor]) -> list[Tensor]:
    def step(current: list[Tensor], states: list[Tensor]) -> list[Tensor]:
        following = cell.step(current[0], states)
        if mask is None:
            return following
        return [ops.where(current[1], new, old) for new, old in zip(following, states, strict=True)]

    return ops.scan(step, [projected] if mask is None else [projected, mask], initial)


def _shown_steps(
    call: LayerCall, mask: Tensor | None, zero_masked: bool | None, starts_from_zero: bool
) -> Tensor | None:
    """The steps whose output is the state, and not zero. None if all are."""
    own_choice, unrolled = call.setting("zero_output_for_mask", False), call.setting("unroll", False)
    if mask is None or (own_choice if zero_masked is None else zero_masked):
        return mask
    # A masked step repeats the last output. That is the state, except before the first unmasked step,
    # where only the oldest loops on TensorFlow show the initial state.
    writer = call.writer
    shows_initial = writer.masked_steps_show_initial_state
    if starts_from_zero or (shows_initial and writer.backend != "theano" and not unrolled):
        return None
    return ops.cumsum(mask, 1) > 0


def _resume(
    call: LayerCall, shapes: list[dims.Shape], given: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """A stateful layer's lasting states, and the states from which this call starts."""
    if call.walker.results.get(call.layer):
        raise call.unsupported("it is stateful, and called more than once")
    declared = _declared_batch_size(call)
    if dims.symbols_in(*flatten(shapes)) - dims.symbols_in(dims.BATCH):
        raise call.unsupported("it is stateful, and the size of its state is not fixed")
    batch = dict.fromkeys(dims.symbols_in(dims.BATCH), declared)
    kept = [call.state([dims.evaluate(dim, batch) for dim in shape]) for shape in shapes]

    def checked(state: Tensor) -> Tensor:
        message = f"it is stateful, so each batch must have {declared} rows"
        return ops.require(state, shapes[0][0], "==", kept[0].shape[0], message)

    resumed = [ops.reshape(checked(state), shape) for state, shape in zip(kept, shapes, strict=True)]
    if not given:
        return kept, resumed
    if call.writer.is_tf_keras:
        # tf.keras uses the given states only while all that it has kept is zero.
        values = ops.concat([ops.reshape(state, [-1]) for state in kept], 0)
        has_begun = ops.reduce("max", ops.not_equal(values, 0), [0])
        given = [ops.where(has_begun, old, new) for old, new in zip(resumed, given, strict=True)]
    return kept, [checked(state) for state in given]


def _declared_batch_size(call: LayerCall) -> int:
    for network in call.walker.saved.network.walk():
        for source in flatten(network.inputs) if isinstance(network, Network) else ():
            if size := (source.call.layer.config["batch_shape"] or [None])[0]:
                return int(size)
    raise call.malformed("it is stateful, but no input declares a batch size")
