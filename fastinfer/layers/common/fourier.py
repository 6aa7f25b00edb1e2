"""Complex tensors and Fourier transforms, made of real tensors and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.spatial import cut
from fastinfer.lowering.budget import require_table

COMPLEX_DTYPES = {"complex64": "float32", "complex128": "float64"}  # and those of their parts
WINDOWS = {"hann": 0.5, "hamming": 0.54}  # the a of a - (1 - a) cos
_LONGEST_PRODUCT = 512  # a longer transform is split in two, if its length has factors


@dataclass(frozen=True)
class Complex:
    """A tensor of complex numbers. Its parts have one shape and dtype."""

    real: Tensor
    imag: Tensor

    @staticmethod
    def of(x: Tensor | Complex) -> Complex:
        return x if isinstance(x, Complex) else Complex(x, ops.full(x.shape, 0, x.dtype))

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def rank(self) -> int:
        return self.real.rank

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
        )


def window(name: str, length: int, dtype: str) -> Tensor:
    """TensorFlow's periodic window, which is symmetric at odd lengths."""
    require_table(length)
    if length == 1:
        return ops.full([1], 1, dtype)
    angles = ops.cast(ops.arange(length), "float64") * (2 * math.pi / (length - length % 2))
    return ops.cast(WINDOWS[name] - (1 - WINDOWS[name]) * ops.cos(angles), dtype)


def centred(weights: Tensor, length: int) -> Tensor:
    """A window in the middle of a longer frame."""
    spare = length - weights.shape[0]
    return ops.pad(weights, [(spare // 2, spare - spare // 2)])


def fitted(x: Tensor, length: Dim, axis: int = -1) -> Tensor:
    """`x` with one axis cut short, or filled up with zeros."""
    axis = ops.normal_axis(axis, x.rank)
    missing = dims.maximum(length - x.shape[axis], 0)
    return cut(ops.pad(x, [(0, missing if i == axis else 0) for i in range(x.rank)]), axis, 0, length)


def fft(z: Complex, axis: int = -1) -> Complex:
    z = z.map(lambda part: ops.move_axis(part, axis, -1))
    length, dtype = z.shape[-1], z.real.dtype
    if (rows := _factor(length)) == 1:
        waves = _waves(length, length, length, dtype)
        from_real, from_imag = (_transformed(part, waves) for part in (z.real, z.imag))
        y = Complex(from_real.real - from_imag.imag, from_real.imag + from_imag.real)
    else:  # Cooley and Tukey's step: transform the columns of a matrix, turn each element, and then the rows
        batch, columns = z.shape[:-1], length // rows
        y = fft(z.map(lambda part: ops.reshape(part, (*batch, rows, columns))), -2)
        y = fft(y * _waves(rows, columns, length, dtype))
        y = y.map(lambda part: ops.reshape(ops.move_axis(part, -1, -2), z.shape))
    return y.map(lambda part: ops.move_axis(part, -1, axis))


def inverse_fft(z: Complex, axis: int = -1) -> Complex:
    return fft(z.conjugate(), axis).conjugate().map(lambda part: part / z.shape[axis])


def real_fft(x: Tensor, length: Dim) -> Complex:
    """The bins from 0 to half the sampling rate, along the last axis."""
    bins = length // 2 + 1
    if _factor(length) > 1:
        return fft(Complex.of(fitted(x, length))).map(lambda part: fitted(part, bins))
    x = fitted(x, dims.minimum(x.shape[-1], length))
    return _transformed(x, _waves(x.shape[-1], bins, length, x.dtype))


def inverse_real_fft(z: Complex, length: Dim) -> Tensor:
    bins, dtype = length // 2 + 1, z.real.dtype
    numbers = ops.arange(bins)
    is_alone = ops.equal(numbers, 0) | ops.equal(
        numbers * 2, length
    )  # the others stand for a mirrored bin too
    shares = ops.where(is_alone, ops.constant(1, dtype), 2) / length
    z = z.map(lambda part: fitted(part, bins) * shares)
    if _factor(length) > 1:
        return fft(z.conjugate().map(lambda part: fitted(part, length))).real
    waves = _waves(bins, length, length, dtype)
    return ops.matmul(z.real, waves.real) + ops.matmul(z.imag, waves.imag)


def stft(x: Tensor, weights: Tensor, step: int, length: int) -> Complex:
    """[..., frames, bins] of x[..., samples]. A frame is as long as its window, `weights`."""
    taps = dims.fixed(weights.shape[0])
    if taps > length or _factor(length) > 1:
        return real_fft(ops.frames(x, -1, taps, step) * weights, length)
    waves = _waves(taps, length // 2 + 1, length, x.dtype).map(
        lambda part: part * ops.expand_dims(weights, 1)
    )
    kernel = ops.expand_dims(ops.concat([waves.real, waves.imag], 1), 1)
    both = ops.conv(ops.reshape(x, (dims.size(x.shape[:-1]), x.shape[-1], 1)), kernel, [step], [1])
    return _halves(ops.reshape(both, (*x.shape[:-1], *both.shape[1:])))


def _factor(length: Dim) -> int:
    """The number of rows into which a transform is split."""
    if not isinstance(length, int) or length <= _LONGEST_PRODUCT:
        return 1
    require_table(length)
    return max(rows for rows in range(1, math.isqrt(length) + 1) if length % rows == 0)


def _waves(rows: Dim, columns: Dim, period: Dim, dtype: str) -> Complex:
    """exp(-2 pi i row column / period)"""
    require_table(rows * columns)
    steps = ops.elementwise("remainder", ops.expand_dims(ops.arange(rows), 1) * ops.arange(columns), period)
    angles = ops.cast(steps, "float64") * (2 * math.pi) / period
    # A sine of exactly 0 at half a turn keeps a real bin real, and so its angle on one side of the cut.
    sines = ops.where(ops.equal(steps * 2, period), 0, 0 - ops.sin(angles))
    return Complex(ops.cast(ops.cos(angles), dtype), ops.cast(sines, dtype))


def _transformed(x: Tensor, waves: Complex) -> Complex:
    return _halves(ops.matmul(x, ops.concat([waves.real, waves.imag], 1)))


def _halves(both: Tensor) -> Complex:
    bins, last = both.shape[-1] // 2, both.rank - 1
    return Complex(cut(both, last, 0, bins), cut(both, last, bins, bins))
