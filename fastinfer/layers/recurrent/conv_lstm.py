"""LSTMs whose two products are convolutions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation.names import is_elementwise
from fastinfer.layers.common.spatial import Space, in_ranks
from fastinfer.layers.convolution.conv import flipped_for_theano
from fastinfer.layers.recurrent import cell_layouts, cells
from fastinfer.layers.recurrent.dropout import input_product, state_product
from fastinfer.layers.recurrent.rnn import IGNORED_KEYS, Steps, read_steps, run_cells, with_rank
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer
from fastinfer.util.nest import map_structure


@layer(*in_ranks("ConvLSTM{}"), ignores=IGNORED_KEYS)
def conv_lstm(
    call: LayerCall, inputs: Any, initial_state: Any = None, mask: Any = None, zero_masked: bool | None = None
) -> Any:
    steps = read_steps(call, inputs, initial_state, mask)
    space = Space.of(call)
    if call.writer.conv_lstm_ignores_zero_output_for_mask:
        zero_masked = False  # it saves the setting, and never looks at it
    if not space.channels_first:
        return run_cells(call, [_cell(space, steps.x)], steps, zero_masked)

    if not (is_elementwise(call) and is_elementwise(call, "recurrent_activation")):
        raise call.unsupported("with channels_first, its activations must be elementwise ones of Keras's own")
    channel_axis = 2 - steps.x.rank  # from the end, so that it is the same with and without a time axis
    steps = Steps(
        ops.move_axis(steps.x, channel_axis, -1),
        [ops.move_axis(state, channel_axis, -1) for state in steps.initial],
        None if steps.mask is None else ops.move_axis(with_rank(steps.mask, steps.x.rank), channel_axis, -1),
        steps.passed_mask,
    )
    results = run_cells(call, [_cell(space, steps.x)], steps, zero_masked)
    return map_structure(lambda y: replace(y, value=ops.move_axis(y.value, -1, channel_axis)), results)


def _cell(space: Space, x: Tensor) -> cells.Cell:
    call = space.call
    filters, window = call.setting("filters"), tuple(space.sizes("kernel_size"))
    features, ones = cells.feature_count(call, x), [1] * space.rank
    strides, dilations = space.sizes("strides", 1), space.sizes("dilation_rate", 1)
    padding = call.choice("padding", ("valid", "same"))
    kernel, recurrent, bias = cells.cell_weights(call, "cell", features, filters, gates=4, window=window)
    if bias is not None:
        gates = cell_layouts.KERAS1_LSTM_GATES
        call.accept(cell_layouts.gate_by_gate(gates, features, filters, window, space.channels_first))
    if space.is_theano and (strides != ones or not all(taps % 2 for taps in window)):
        raise call.unsupported("from Theano, which pads in its own way, it needs odd windows and no strides")
    kernel, recurrent = flipped_for_theano(space, kernel), flipped_for_theano(space, recurrent)

    def convolve(frames: Tensor, kernel: Tensor) -> Tensor:
        batch, count, *frame = frames.shape
        y = ops.conv(ops.reshape(frames, (batch * count, *frame)), kernel, strides, dilations, padding)
        return ops.reshape(y, (batch, count, *y.shape[1:]))

    def project(frames: Tensor) -> Tensor:
        y = input_product(call, frames, kernel, 4, convolve)
        return y if bias is None else y + bias

    def recur(output: Tensor) -> Tensor:
        return state_product(
            call, output, recurrent, 4, lambda h, part: ops.conv(h, part, ones, ones, "same")
        )

    return cells.Cell(filters, 2, project, cells.lstm_step(call, recur))
