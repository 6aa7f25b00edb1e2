"""A model as a plain list of layers, for the peers that have no converter: NumPy and PyTorch."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from fastinfer.compare.case import Array, Case, Declined
from fastinfer.formats import open_model
from fastinfer.lowering.lower import lower
from fastinfer.util.nest import flatten


@dataclass(frozen=True)
class Step:
    """One layer. Values are numbered: 0 is the model's input, and n is the result of the nth step."""

    class_name: str
    config: dict[str, Any]
    weights: dict[str, Array]
    reads: list[int]


def read_steps(
    case: Case, classes: Collection[str], activations: Collection[str]
) -> tuple[list[Step], list[int]]:
    """Lists the model's steps and the values that it returns. Declines any other class or activation."""
    others = case.classes - {*classes, "Dropout", "InputLayer", "Functional", "Model", "Sequential"}
    if others:
        raise Declined(f"the adapter has no {', '.join(sorted(others))}")
    if len(case.shapes) > 1:
        raise Declined("the adapter takes one input")
    with open_model(case.model, case.original.spec.weights) as saved:
        network, stored = saved.network, saved.read_weights(lower(saved).needs)

    steps: list[Step] = []
    values = {source.call: 0 for source in flatten(network.inputs)}
    for call in (call for call in network.calls if call not in values):
        layer, reads = call.layer, [values[source.call] for source in flatten(call.args)]
        if layer.class_name == "Dropout":
            values[call] = reads[0]
            continue
        if layer.class_name not in classes or layer.config.get("activation", "linear") not in list(
            activations
        ):
            raise Declined(f"the adapter cannot run {layer}")
        weights = {key.name: array for key, array in stored.items() if key.layer is layer}
        steps.append(Step(layer.class_name, layer.config, weights, reads))
        values[call] = len(steps)
    return steps, [values[source.call] for source in flatten(network.outputs)]
