"""Operations that make complex tensors or take them apart, and what other operations do with them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.fourier import COMPLEX_DTYPES, Complex
from fastinfer.layers.operations import casts, layout, table
from fastinfer.layers.operations.operands import promoted, tensor
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.util.nest import flatten, map_structure

# These do the same to the real and to the imaginary part.
_BY_PARTS = """
    add add_n broadcast_to concatenate cumsum ensure_shape expand_dims flip getitem identity mean moveaxis
    negative ravel repeat reshape roll slice split squeeze stack strided_slice subtract sum take tile unstack
    zeros_like tf.signal.fftshift tf.signal.ifftshift
"""
_OF_TWO_OPERANDS = ("add", "subtract")


@operation("complex", imag="imaginary")
def from_parts(call: LayerCall, real: Any, imaginary: Any) -> Complex:
    return _broadcast(*promoted(call, real, imaginary))


@operation("polar")
def from_polar(call: LayerCall, length: Any, angle: Any) -> Complex:
    length, angle = promoted(call, length, angle)
    return Complex(length * ops.cos(angle), length * ops.sin(angle))


@operation("view_as_complex")
def from_pairs(call: LayerCall, x: Tensor) -> Complex:
    x = ops.require(ops.cast(x, "float32"), x.shape[-1], "==", 2, "the last axis does not hold pairs")
    return Complex(ops.index(x, [..., 0]), ops.index(x, [..., 1]))


@operation("view_as_real")
def to_pairs(call: LayerCall, z: Tensor | Complex) -> Tensor:
    z = Complex.of(z)
    return ops.stack([z.real, z.imag], -1)


@operation("real")
def real_part(call: LayerCall, z: Tensor | Complex) -> Tensor:
    return Complex.of(z).real


@operation("imag")
def imaginary_part(call: LayerCall, z: Tensor | Complex) -> Tensor:
    return Complex.of(z).imag


@operation("isreal")
def is_real(call: LayerCall, z: Tensor | Complex) -> Tensor:
    return ~ops.cast(Complex.of(z).imag, "bool")


@operation("conjugate conj")
def conjugate(call: LayerCall, z: Tensor | Complex) -> Tensor | Complex:
    return z.conjugate() if isinstance(z, Complex) else z


@operation("angle")
def angle(call: LayerCall, z: Tensor | Complex) -> Tensor:
    if isinstance(z, Complex):
        return ops.elementwise("atan2", z.imag, z.real)
    x = z if z.is_float else ops.cast(z, "float32")
    return ops.where(x < 0, ops.constant(math.pi, x.dtype), 0)


@operation("complex_abs")
def magnitude(call: LayerCall, z: Complex) -> Tensor:
    """The squares are taken in float64, where those of float32 cannot overflow."""
    wide = z.map(lambda part: ops.cast(part, "float64"))
    return ops.cast(ops.sqrt(wide.real * wide.real + wide.imag * wide.imag), z.real.dtype)


def _broadcast(real: Tensor, imag: Tensor) -> Complex:
    shape = (real + imag).shape
    return Complex(ops.broadcast_to(real, shape), ops.broadcast_to(imag, shape))


def _promoted(*operands: Any) -> list[Complex]:
    """Complex tensors of one dtype, from any mix of those, real tensors and numbers."""
    parts = [x.real if isinstance(x, Complex) else x for x in operands]
    dtype = "float64" if any(isinstance(x, Tensor) and x.dtype == "float64" for x in parts) else "float32"
    return [
        Complex(tensor(x.real, dtype), tensor(x.imag, dtype))
        if isinstance(x, Complex | complex)
        else Complex.of(tensor(x, dtype))
        for x in operands
    ]


def _multiply(call: LayerCall, first: Any, y: Any) -> Complex:
    a, b = _promoted(first, y)
    return a * b


def _divide(call: LayerCall, first: Any, y: Any) -> Complex:
    a, b = _promoted(first, y)
    length = magnitude(call, b)  # dividing by it twice keeps its square from overflowing
    return (a * b.conjugate().map(lambda part: part / length)).map(lambda part: part / length)


def _matmul(call: LayerCall, first: Any, second: Any, *transposed: bool, **switches: bool) -> Complex:
    if any(transposed) or any(switches.values()):
        raise call.unsupported("a product of transposed complex matrices is not implemented")
    a, b = _promoted(first, second)
    return Complex(
        ops.matmul(a.real, b.real) - ops.matmul(a.imag, b.imag),
        ops.matmul(a.real, b.imag) + ops.matmul(a.imag, b.real),
    )


def _cast(call: LayerCall, z: Complex, dtype: str | None = None, dtype_hint: str | None = None) -> Any:
    """A cast to real numbers drops the imaginary part."""
    if dtype is None or dtype in COMPLEX_DTYPES:
        return z.map(lambda part: ops.cast(part, COMPLEX_DTYPES[dtype] if dtype else part.dtype))
    if dtype == "bool":
        return ops.cast(z.real, "bool") | ops.cast(z.imag, "bool")
    return casts.cast(call, z.real, dtype)


def _transpose(call: LayerCall, z: Complex, axes: Any = None, conjugate: bool = False) -> Complex:
    return (z.conjugate() if conjugate else z).map(lambda part: layout.transpose(call, part, axes))


@operation("raw_ops.ConjugateTranspose")
def conjugate_transpose(call: LayerCall, z: Tensor | Complex, axes: Any) -> Tensor | Complex:
    return _transpose(call, z, axes, True) if isinstance(z, Complex) else layout.transpose(call, z, axes)


def _pad(call: LayerCall, z: Complex, paddings: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    real = layout.pad(call, z.real, paddings, mode, constant_values.real)
    return Complex(real, layout.pad(call, z.imag, paddings, mode, constant_values.imag))


def _by_parts(name: str) -> Callable[..., Any]:
    def implementation(call: LayerCall, *operands: Any, **settings: Any) -> Any:
        if name in _OF_TWO_OPERANDS:
            operands = tuple(_promoted(*operands[:2]))
        elif isinstance(operands[0], list | tuple):
            operands = (_promoted(*operands[0]), *operands[1:])

        found = table.find(name)
        assert found, name

        def on(part: str) -> Any:
            given = map_structure(lambda x: getattr(x, part) if isinstance(x, Complex) else x, operands)
            results = found.implementation(call, *given, **settings)
            return map_structure(lambda y: y.value if isinstance(y, Masked) else y, results)

        imaginary = iter(flatten(on("imag")))
        return map_structure(lambda real: Complex(real, next(imaginary)), on("real"))

    return implementation


table.ON_COMPLEX |= {
    **{name: _by_parts(name) for name in _BY_PARTS.split()},
    "abs": magnitude,
    "cast": _cast,
    "divide": _divide,
    "exp": lambda call, z: from_polar(call, ops.exp(z.real), z.imag),
    "matmul": _matmul,
    "multiply": _multiply,
    "pad": _pad,
    "shape": lambda call, z, *settings: layout.shape_of(call, z.real, *settings),
    "square": lambda call, z: z * z,
    "transpose": _transpose,
}
