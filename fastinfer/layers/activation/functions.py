"""Activations. Each is one expression, which serves NumPy, the CPU and the GPU.

Some state their slope too: to give TensorFlow's at a kink, or because it is cheaper than that of their steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from fastinfer.formats import Writer
from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_GELU_CUBIC = 0.044715


def relu(x: Tensor, slope: float = 0, ceiling: float | None = None, threshold: float = 0) -> Tensor:
    def derivative(y: Tensor, x: Tensor) -> Tensor:
        is_above = (x if threshold or slope < 0 or (ceiling is not None and ceiling <= 0) else y) > threshold
        if ceiling is None and not threshold:
            return ops.where(is_above, ops.constant(1, x.dtype), slope) if slope else is_above
        if ceiling == 6 and not threshold:  # TensorFlow's own relu6, which is flat at 6, unlike a clipping
            is_above &= y < 6
        elif ceiling is not None:
            is_above &= (x >= 0) & (x <= ceiling)
        return ops.where(x < threshold, slope, ops.cast(is_above, x.dtype)) if slope else is_above

    return ops.with_slope(_rectified(x, slope, ceiling, threshold), x, derivative)


def _rectified(x: Tensor, slope: float, ceiling: float | None, threshold: float) -> Tensor:
    # Conditions are written so that NaN takes the branch that keeps it.
    top = x if ceiling is None else ops.minimum(x, ceiling)
    if ceiling is not None and min(ceiling, threshold) < 0:  # Keras then clips from below too
        top = ops.maximum(top, 0)
    if slope:
        return ops.where(x <= threshold, (x - threshold if threshold else x) * slope, top)
    return ops.where(x <= threshold, 0, top) if threshold else ops.maximum(top, 0)


@ops.slopes(
    lambda y, x, alpha: ops.where(x < 0, alpha, ops.cast(x > 0, x.dtype)),
    lambda y, x, alpha: ops.minimum(x, 0),
)
def prelu(x: Tensor, alpha: Tensor) -> Tensor:
    return ops.where(x < 0, x * alpha, x)


def threshold(x: Tensor, threshold: float, default_value: float) -> Tensor:
    return ops.where(x > threshold, x, default_value)


def elu(x: Tensor, alpha: float = 1) -> Tensor:
    y = ops.where(x > 0, x, ops.expm1(x) if alpha == 1 else ops.expm1(x) * alpha)
    return ops.with_slope(y, x, lambda y, x: ops.where((y if alpha > 0 else x) > 0, 1, y + alpha))


@ops.slopes(lambda y, x: ops.where(y < 0, y + SELU_ALPHA * SELU_SCALE, SELU_SCALE))
def selu(x: Tensor) -> Tensor:
    return elu(x, SELU_ALPHA) * SELU_SCALE


def celu(x: Tensor, alpha: float = 1) -> Tensor:
    def derivative(y: Tensor, x: Tensor) -> Tensor:
        """Keras adds a maximum and a minimum, and at 0 both count."""
        return ops.where(x > 0, 1, y / alpha + 1 + ops.cast(ops.equal(x, 0), x.dtype))

    return ops.with_slope(ops.where(x > 0, x, ops.expm1(x / alpha) * alpha), x, derivative)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    if approximate:
        return ops.with_slope(0.5 * x * (1 + _gelu_tanh(x)), x, _approximate_gelu_slope)
    return ops.with_slope(0.5 * x * (1 + ops.erf(x * math.sqrt(0.5))), x, _gelu_slope)


def _gelu_slope(y: Tensor, x: Tensor) -> Tensor:
    return 0.5 + 0.5 * ops.erf(x * math.sqrt(0.5)) + x * ops.exp(x * x * -0.5) * (1 / math.sqrt(math.tau))


def _gelu_tanh(x: Tensor) -> Tensor:
    return ops.tanh(math.sqrt(2 / math.pi) * (x + _GELU_CUBIC * x * x * x))


def _approximate_gelu_slope(y: Tensor, x: Tensor) -> Tensor:
    t = _gelu_tanh(x)
    return 0.5 * (1 + t + x * (1 - t * t) * math.sqrt(2 / math.pi) * (1 + 3 * _GELU_CUBIC * x * x))


@ops.slopes(lambda y, x: (gate := ops.sigmoid(x)) + y * (1 - gate))
def silu(x: Tensor) -> Tensor:
    return x * ops.sigmoid(x)


@ops.slopes(lambda y, x: ops.sigmoid(x))
def softplus(x: Tensor) -> Tensor:
    return ops.maximum(x, 0) + ops.log1p(ops.exp(-abs(x)))


def clipped_line(x: Tensor, slope: float) -> Tensor:
    return ops.clip(x * slope + 0.5, 0, 1)


def hard_sigmoid(x: Tensor, slope: float = 1 / 6) -> Tensor:
    """Unlike a `clipped_line`, it counts as flat at its corners."""
    return ops.with_slope(
        clipped_line(x, slope), x, lambda y, x: ops.cast(abs(x) < 0.5 / slope, x.dtype) * slope
    )


def glu(x: Tensor, axis: int = -1) -> Tensor:
    half = x.shape[axis] // 2
    return ops.slice_axis(x, axis, None, half) * ops.sigmoid(ops.slice_axis(x, axis, half, None))


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    shifted = x - ops.stop_gradient(ops.reduce("max", x, [axis], keepdims=True))
    return shifted - ops.log(ops.reduce("sum", ops.exp(shifted), [axis], keepdims=True))


def sparsemax(x: Tensor, axis: int = -1, sums_twice: bool = False) -> Tensor:
    """The nearest point of the simplex: x, less the one level that leaves positive parts summing to 1."""
    x = ops.move_axis(x, axis, -1)
    descending = ops.take_along(x, ops.argsort_descending(x), -1)
    sums = ops.cumsum(descending, -1)
    levels = (sums - 1) / ops.cast(ops.arange(x.shape[-1], 1), x.dtype)
    level = ops.reduce("max", levels, [-1], keepdims=True)
    if sums_twice:
        is_kept = descending > levels
        total = ops.reduce("sum", ops.where(is_kept, sums, 0), [-1], keepdims=True)
        level = (total - 1) / ops.reduce("sum", ops.cast(is_kept, x.dtype), [-1], keepdims=True)
    return ops.move_axis(ops.maximum(x - level, 0), -1, axis)


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "celu": celu,
    "elu": elu,
    "exponential": ops.exp,
    "gelu": gelu,
    "glu": glu,
    "hard_shrink": lambda x, threshold=0.5: ops.where(abs(x) > threshold, x, 0),
    "hard_sigmoid": hard_sigmoid,
    "hard_silu": lambda x: x * hard_sigmoid(x),
    "hard_swish": lambda x: x * hard_sigmoid(x),
    "hard_tanh": lambda x: ops.clip(x, -1, 1),
    "leaky_relu": lambda x, negative_slope=0.2: relu(x, negative_slope),
    "linear": lambda x: x,
    "log_sigmoid": lambda x: -softplus(-x),
    "log_softmax": log_softmax,
    "mish": lambda x: x * ops.tanh(softplus(x)),
    "relu": relu,
    "relu6": lambda x: relu(x, ceiling=6),
    "selu": selu,
    "sigmoid": ops.sigmoid,
    "silu": silu,
    "soft_shrink": lambda x, threshold=0.5: ops.where(
        abs(x) > threshold, x - ops.clip(x, -threshold, threshold), 0
    ),
    "softmax": lambda x, axis=-1: ops.softmax(x, [axis]),
    "softplus": softplus,
    "softsign": lambda x: x / (1 + abs(x)),
    "sparse_plus": lambda x: ops.where(x <= -1, 0, ops.where(x < 1, (x + 1) * (x + 1) * 0.25, x)),
    "sparse_sigmoid": lambda x: hard_sigmoid(x, 0.5),
    "sparsemax": sparsemax,
    "squareplus": lambda x, b=4: (x + ops.sqrt(x * x + b)) * 0.5,
    "swish": silu,
    "tanh": ops.tanh,
    "tanh_shrink": lambda x: x - ops.tanh(x),
}


def as_written_by(writer: Writer, name: str) -> Callable[..., Tensor]:
    """The function that a name stood for. Keras has changed two and kept their names."""
    if name == "hard_sigmoid" and writer.hard_sigmoid_has_slope_of_a_fifth:
        return partial(clipped_line, slope=0.2)
    if (
        name == "sparsemax" and writer.sparsemax_sums_twice
    ):  # a mistake, but the one the model was trained with
        return partial(sparsemax, sums_twice=True)
    return ACTIVATIONS[name]
