"""A dense layer whose product is an Einstein summation."""

from __future__ import annotations

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation.names import activation
from fastinfer.layers.core import quantized
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer
from fastinfer.util.nest import flatten


@layer("EinsumDense", ignores=("lora_alpha", "lora_rank"), note="also quantized to int8")
def einsum_dense(call: LayerCall, x: Tensor) -> Tensor:
    equation = call.setting("equation")
    of_input, of_kernel, of_output = equation.replace("->", ",").split(",")
    sizes = {letter: x.shape[axis] for letter, axis in _axes(of_input, x.rank).items()}
    # `output_shape` leaves out the batch axis and all that "..." stands for.
    declared = zip(of_output.strip(".")[::-1], flatten(call.setting("output_shape"))[::-1], strict=False)
    sizes |= {letter: size for letter, size in declared if size is not None}
    shape, is_int8 = [sizes[letter] for letter in of_kernel], quantized.is_int8(call)
    kernel = quantized.codes(call, "kernel", shape) if is_int8 else call.weight("kernel", shape)
    y = (
        _int8_product(call, call.floats(x), kernel)
        if is_int8
        else ops.einsum(equation, call.floats(x), kernel)
    )
    in_output, bias = _axes(of_output, y.rank), None
    if letters := call.setting("bias_axes", None):
        axes = [in_output[letter] for letter in letters]
        bias = call.weight("bias", [y.shape[i] if i in axes else 1 for i in range(min(axes), y.rank)])
    if is_int8:
        axes = [in_output[letter] for letter in of_kernel if letter in in_output]
        y = y / quantized.scale(call, "kernel", [y.shape[i] if i in axes else 1 for i in range(y.rank)])
    return activation(call)(y if bias is None else y + bias)


def _int8_product(call: LayerCall, x: Tensor, kernel: Tensor) -> Tensor:
    """It is yet to be divided by the kernel's scale."""
    equation = call.setting("equation")
    of_input, of_kernel, of_output = equation.replace("->", ",").split(",")
    summed = [axis for letter, axis in _axes(of_input, x.rank).items() if letter not in of_output]
    if (found := quantized.quantized_input(call, x, summed)) is None:
        return ops.einsum(equation, x, call.floats(kernel))
    small, factor = found
    if all(equation.count(letter) == 2 for letter in equation if letter.isalpha()):  # one plain matrix
        product = call.floats(ops.einsum(equation, small, kernel, product=ops.byte_matmul))
    else:
        product = ops.einsum(equation, call.floats(small), call.floats(kernel))
    # The same equation puts the factor's axes where the product has them.
    return product / ops.einsum(equation, factor, ops.full([1] * len(of_kernel), 1, factor.dtype))


def _axes(subscripts: str, rank: int) -> dict[str, int]:
    """The axis of each letter. "..." may come before all letters or after them."""
    letters = subscripts.strip(".")
    first = rank - len(letters) if subscripts.startswith("...") else 0
    return {letter: first + i for i, letter in enumerate(letters)}
