"""A dense layer whose product is an Einstein summation."""

from __future__ import annotations

from fastinfer.formats import flatten
from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activations import activation
from fastinfer.layers.call import LayerCall
from fastinfer.layers.registry import layer


@layer("EinsumDense", ignores=("lora_alpha", "lora_rank"))
def einsum_dense(call: LayerCall, x: Tensor) -> Tensor:
    equation = call.setting("equation")
    of_input, of_kernel, of_output = equation.replace("->", ",").split(",")
    sizes = {letter: x.shape[axis] for letter, axis in _axes(of_input, x.rank).items()}
    # `output_shape` leaves out the batch axis and all that "..." stands for.
    declared = zip(of_output.strip(".")[::-1], flatten(call.setting("output_shape"))[::-1], strict=False)
    sizes |= {letter: size for letter, size in declared if size is not None}
    y = ops.einsum(equation, call.floats(x), call.weight("kernel", [sizes[letter] for letter in of_kernel]))
    if letters := call.setting("bias_axes", None):
        axes = [_axes(of_output, y.rank)[letter] for letter in letters]
        y = y + call.weight("bias", [y.shape[i] if i in axes else 1 for i in range(min(axes), y.rank)])
    return activation(call)(y)


def _axes(subscripts: str, rank: int) -> dict[str, int]:
    """The axis of each letter. "..." may come before all letters or after them."""
    letters = subscripts.strip(".")
    first = rank - len(letters) if subscripts.startswith("...") else 0
    return {letter: first + i for i, letter in enumerate(letters)}
