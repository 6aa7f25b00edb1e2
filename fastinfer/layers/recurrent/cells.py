"""Recurrent cells: their weights, and the arithmetic of one time step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation.names import activation
from fastinfer.layers.recurrent import cell_layouts
from fastinfer.layers.recurrent.dropout import input_product, kept_state, rate_of, state_product
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer, refuse
from fastinfer.util.nest import flatten

Function = Callable[[Tensor], Tensor]
Step = Callable[[Tensor, list[Tensor]], list[Tensor]]

IGNORED_CELL_KEYS = (
    "dropout", "enable_caching_device", "implementation", "recurrent_dropout", "seed", "unit_forget_bias",
)  # fmt: skip


@dataclass(frozen=True)
class Cell:
    """A step in two parts, because the part that reads only the input can run for all steps at once."""

    units: int
    state_count: int
    project: Function  # the input -> its share of the gates
    step: Step  # that share and the states -> the next states, of which the first is the output


def simple_cell(call: LayerCall, features: int, folder: str = "") -> Cell:
    units, squash = call.setting("units"), activation(call, default="tanh")
    kernel, recurrent, bias = cell_weights(call, folder, features, units, gates=1)

    def step(x: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [squash(state_product(call, states[0], recurrent, 1) + x)]

    return Cell(units, 1, _projection(call, kernel, bias, 1), step)


def lstm_cell(call: LayerCall, features: int, folder: str = "") -> Cell:
    units = call.setting("units")
    kernel, recurrent, bias = cell_weights(call, folder, features, units, gates=4)
    if bias is not None:
        call.accept(cell_layouts.gate_by_gate(cell_layouts.KERAS1_LSTM_GATES, features, units))
        call.accept(cell_layouts.cudnn(4, features, units, sums_biases=True))
    step = lstm_step(call, lambda output: state_product(call, output, recurrent, 4))
    return Cell(units, 2, _projection(call, kernel, bias, 4), step)


def lstm_step(call: LayerCall, recur: Function) -> Step:
    """`recur` gives the last output's share of the gates."""
    squash, gate = _activations(call)

    def step(x: Tensor, states: list[Tensor]) -> list[Tensor]:
        output, memory = states
        write, keep, candidate, read = _split(recur(output) + x, 4)
        memory = gate(keep) * memory + gate(write) * squash(candidate)
        return [gate(read) * squash(memory), memory]

    return step


def gru_cell(call: LayerCall, features: int, folder: str = "") -> Cell:
    units = call.setting("units")
    squash, gate = _activations(call)
    # Files from before the option reset first. CuDNN has no choice.
    reset_after = call.setting("reset_after", call.layer.class_name == "CuDNNGRU")
    kernel, recurrent, bias = cell_weights(call, folder, features, units, gates=3, two_biases=reset_after)
    recurrent_bias = None
    if bias is not None and reset_after:
        call.accept(cell_layouts.cudnn(3, features, units, sums_biases=False))
        bias, recurrent_bias = ops.index(bias, [0]), ops.index(bias, [1])
    elif bias is not None:
        call.accept(cell_layouts.gate_by_gate(cell_layouts.KERAS1_GRU_GATES, features, units))

    def step(x: Tensor, states: list[Tensor]) -> list[Tensor]:
        h = kept_state(call, states[0])
        x_keep, x_reset, x_candidate = _split(x, 3)
        if reset_after:
            h_keep, h_reset, h_candidate = _split(
                _plus(state_product(call, h, recurrent, 3), recurrent_bias), 3
            )
            h_candidate = gate(h_reset + x_reset) * h_candidate
        else:
            h_keep, h_reset = _split(
                state_product(call, h, ops.slice_axis(recurrent, 1, None, 2 * units), 2), 2
            )
            h_candidate = state_product(call, gate(h_reset + x_reset) * h, _split(recurrent, 3)[2], 1)
        keep = gate(h_keep + x_keep)
        return [keep * h + (1 - keep) * squash(h_candidate + x_candidate)]

    return Cell(units, 1, _projection(call, kernel, bias, 3), step)


def cell_weights(
    call: LayerCall,
    folder: str,
    features: int,
    units: int,
    gates: int,
    window: tuple[int, ...] = (),
    two_biases: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The kernel, recurrent kernel and bias, each with its gates side by side on the last axis."""
    width = gates * units
    kernel = call.weight("kernel", (*window, features, width), folder=folder)
    recurrent = call.weight("recurrent_kernel", (*window, units, width), folder=folder)
    if not call.setting("use_bias", True):
        return kernel, recurrent, None
    return kernel, recurrent, call.weight("bias", (2, width) if two_biases else (width,), folder=folder)


def _activations(call: LayerCall) -> tuple[Function, Function]:
    """For the candidate and for the gates. Only the CuDNN layers leave them out of their config."""
    return activation(call, default="tanh"), activation(call, "recurrent_activation", "sigmoid")


def _projection(call: LayerCall, kernel: Tensor, bias: Tensor | None, gates: int) -> Function:
    return lambda x: _plus(input_product(call, x, kernel, gates), bias)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _split(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [ops.slice_axis(x, -1, i * width, (i + 1) * width) for i in range(count)]


CELLS = {"SimpleRNN": simple_cell, "LSTM": lstm_cell, "GRU": gru_cell}


@layer("SimpleRNNCell", "LSTMCell", "GRUCell", ignores=IGNORED_CELL_KEYS)
def cell_layer(call: LayerCall, x: Tensor | int, states: Any = None) -> Any:
    """One step. An `RNN` passes only its number of features, and gets the `Cell` to loop over."""
    make = CELLS[call.layer.class_name.removesuffix("Cell")]
    if isinstance(x, int):
        return make(call, x)
    if rate_of(call, "dropout") or rate_of(call, "recurrent_dropout"):
        raise call.unsupported("outside an RNN and with training=True, Keras never draws its dropout anew")
    cell = make(call, feature_count(call, x))
    following = cell.step(cell.project(call.floats(x)), flatten(states))
    return [following[0], following]


@layer("StackedRNNCells", note="only as the cell of an RNN")
def stacked_cells(call: LayerCall, features: Tensor | int, states: Any = None) -> list[Cell]:
    if not isinstance(features, int):
        raise call.unsupported("it is called directly, and not as the cell of an RNN")
    return inner_cells(call, "cells", features)


def inner_cells(call: LayerCall, role: str, features: int) -> list[Cell]:
    """The cells that a layer wraps, each reading the output of the one before."""
    cells: list[Cell] = []
    for inner in call.layer.inner[role]:
        if not inner.class_name.endswith(("Cell", "Cells")):
            raise call.unsupported(f"it wraps {inner}, which is not a recurrent cell")
        cells += [x.value for x in flatten(call.apply(inner, cells[-1].units if cells else features))]
    return cells


def feature_count(call: LayerCall, x: Tensor) -> int:
    if not isinstance(x.shape[-1], int):
        raise call.malformed("the number of its input's features is not fixed")
    return x.shape[-1]


refuse("AbstractRNNCell", because="it is only a base class for custom cells")
