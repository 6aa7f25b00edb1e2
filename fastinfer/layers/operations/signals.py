"""Frames of a signal, and Fourier transforms.

Keras 3 passes a complex tensor to these as a pair of real ones. TensorFlow passes a `Complex`.
"""

from __future__ import annotations

import math
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common import fourier
from fastinfer.layers.common.fourier import Complex
from fastinfer.layers.common.spatial import cut
from fastinfer.layers.operations.layout import roll
from fastinfer.layers.operations.operands import axes_of, promoted, tensor
from fastinfer.layers.operations.sizes import as_integers, as_sizes
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.budget import require_parts, require_table
from fastinfer.lowering.call import LayerCall, axis_list

Spectrum = Complex | tuple[Tensor, Tensor]


def _given(call: LayerCall, z: Any) -> Complex:
    return z if isinstance(z, Complex) else Complex(*promoted(call, *z))


def _returned(call: LayerCall, z: Complex) -> Spectrum:
    return (z.real, z.imag) if call.writer.has_keras_ops else z


def _register_transforms(count: int, suffixes: list[str]) -> None:
    """The four transforms of the last `count` axes."""
    axes = range(-count, 0)

    def names(stem: str) -> str:
        return " ".join([*(stem + suffix for suffix in suffixes), f"tf.signal.{stem}{suffixes[-1]}"])

    @operation(names("fft"))
    def forward(call: LayerCall, x: Complex | Any) -> Spectrum:
        z = _given(call, x)
        for axis in axes:
            z = fourier.fft(z, axis)
        return _returned(call, z)

    @operation(names("ifft"))
    def inverse(call: LayerCall, x: Complex | Any) -> Spectrum:
        z = _given(call, x)
        for axis in axes:
            z = fourier.inverse_fft(z, axis)
        return _returned(call, z)

    @operation(names("rfft"))
    def real_forward(call: LayerCall, x: Tensor, fft_length: Any = None) -> Spectrum:
        lengths = axis_list(as_sizes(call, fft_length)) or x.shape[-count:]
        for axis in axes[:-1]:
            x = fourier.fitted(x, lengths[axis], axis)
        z = fourier.real_fft(x, lengths[-1])
        for axis in axes[:-1]:
            z = fourier.fft(z, axis)
        return _returned(call, z)

    @operation(names("irfft"))
    def real_inverse(call: LayerCall, x: Complex | Any, fft_length: Any = None) -> Tensor:
        z = _given(call, x)
        lengths = axis_list(as_sizes(call, fft_length)) or [*z.shape[-count:-1], 2 * (z.shape[-1] - 1)]
        for axis in axes[:-1]:
            z = Complex(*(fourier.fitted(part, lengths[axis], axis) for part in (z.real, z.imag)))
            z = fourier.inverse_fft(z, axis)
        return fourier.inverse_real_fft(z, lengths[-1])


_register_transforms(1, [""])
_register_transforms(2, ["2", "2d"])
_register_transforms(3, ["3d"])


@operation("tf.signal.fftshift")
def shift_spectrum(call: LayerCall, x: Tensor, axes: Any = None) -> Tensor:
    axes = axes_of(call, x, axes)
    return roll(call, x, [x.shape[axis] // 2 for axis in axes], axes)


@operation("tf.signal.ifftshift")
def unshift_spectrum(call: LayerCall, x: Tensor, axes: Any = None) -> Tensor:
    axes = axes_of(call, x, axes)
    return roll(call, x, [-(x.shape[axis] // 2) for axis in axes], axes)


@operation("extract_sequences tf.signal.frame", sequence_length="frame_length", sequence_stride="frame_step")
def frame(
    call: LayerCall,
    x: Tensor,
    frame_length: Any,
    frame_step: Any,
    pad_end: bool = False,
    pad_value: float = 0,
    axis: int = -1,
) -> Tensor:
    length, step = as_integers(call, [frame_length, frame_step])
    return ops.frames(
        _with_whole_frames(x, axis, length, step, pad_value) if pad_end else x, axis, length, step
    )


def _with_whole_frames(x: Tensor, axis: int, length: int, step: int, fill: float = 0) -> Tensor:
    """`x`, padded so that every step within it starts a frame."""
    axis = ops.normal_axis(axis, x.rank)
    missing = dims.maximum((dims.ceil_div(x.shape[axis], step) - 1) * step + length - x.shape[axis], 0)
    return ops.pad(x, [(0, missing if i == axis else 0) for i in range(x.rank)], float(fill))


@operation("tf.signal.overlap_and_add")
def overlap_and_add(call: LayerCall, x: Tensor, frame_step: Any) -> Tensor:
    """Frames are cut into pieces of one step. The pieces of each number then lie side by side."""
    (*batch, count, length), step = x.shape, as_integers(call, frame_step)
    pieces = as_integers(call, dims.ceil_div(length, step))
    require_parts(pieces)
    x = ops.reshape(fourier.fitted(x, pieces * step), (*batch, count, pieces, step))
    first, *others = (
        ops.pad(ops.index(x, [..., i, slice(None)]), [*[(0, 0)] * len(batch), (i, pieces - 1 - i), (0, 0)])
        for i in range(pieces)
    )
    total = ops.reshape(sum(others, first), (*batch, (count + pieces - 1) * step))
    return cut(total, len(batch), 0, (count - 1) * step + length)


def _window(call: LayerCall, window: Any, length: int, dtype: str) -> Tensor:
    """From a name, the weights themselves, or None for no window."""
    if window is None:
        return ops.full([length], 1, dtype)
    if callable(window) or isinstance(window, str):
        name = getattr(window, "__name__", window).removesuffix("_window")
        if callable(window) or name not in fourier.WINDOWS:
            raise call.unsupported(f"the window {name!r} is not implemented, only {list(fourier.WINDOWS)}")
        return fourier.window(name, length, dtype)
    return ops.reshape(tensor(window, dtype), [length])


def _keras_window(call: LayerCall, window: Any, length: int, fft_length: int, dtype: str) -> Tensor:
    """Keras's frames are as long as the transform. Without a window, all of a frame counts."""
    weights = _window(call, window, fft_length if window is None else length, dtype)
    return fourier.centred(weights, fft_length)


@operation("stft")
def keras_stft(
    call: LayerCall,
    x: Tensor,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any | None = "hann",
    center: bool = True,
) -> Spectrum:
    weights = _keras_window(call, window, sequence_length, fft_length, x.dtype)
    x = ops.mirror_pad(x, -1, fft_length // 2, fft_length // 2) if center else x
    return _returned(call, fourier.stft(x, weights, sequence_stride, fft_length))


@operation("istft")
def keras_inverse_stft(
    call: LayerCall,
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Any | None = "hann",
    center: bool = True,
) -> Tensor:
    frames = fourier.inverse_real_fft(_given(call, x), fft_length)
    if window is not None:  # divided by the energy of all the windows that overlap at each sample
        weights = _keras_window(call, window, sequence_length, fft_length, frames.dtype)
        squares = fourier.fitted(weights * weights, dims.round_up(fft_length, sequence_stride))
        squares = ops.reshape(squares, (-1, sequence_stride))
        energy = ops.broadcast_to(ops.reduce("sum", squares, [0]), squares.shape)
        frames = frames * (weights / fourier.fitted(ops.reshape(energy, [-1]), fft_length))
    y, margin = overlap_and_add(call, frames, sequence_stride), fft_length // 2 if center else 0
    return ops.slice_axis(y, -1, margin, y.shape[-1] - margin if length is None else margin + length)


@operation("tf.signal.stft")
def stft(
    call: LayerCall,
    x: Tensor,
    frame_length: Any,
    frame_step: Any,
    fft_length: Any = None,
    window_fn: Any | None = "hann",
    pad_end: bool = False,
) -> Complex:
    length, step, points = as_integers(call, [frame_length, frame_step, fft_length])
    x = _with_whole_frames(x, -1, length, step) if pad_end else x
    return fourier.stft(x, _window(call, window_fn, length, x.dtype), step, points or _power_of_two(length))


@operation("tf.signal.inverse_stft")
def inverse_stft(
    call: LayerCall,
    z: Complex,
    frame_length: Any,
    frame_step: Any,
    fft_length: Any = None,
    window_fn: Any | None = "hann",
) -> Tensor:
    length, points = as_integers(call, [frame_length, fft_length])
    frames = fourier.fitted(fourier.inverse_real_fft(z, points or _power_of_two(length)), length)
    return overlap_and_add(call, frames * _window(call, window_fn, length, frames.dtype), frame_step)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@operation("tf.signal.dct")
def cosine_transform(
    call: LayerCall, x: Tensor, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Tensor:
    if type not in (1, 2, 3, 4) or axis != -1 or norm not in (None, "ortho") or (type == 1 and norm):
        raise call.unsupported(f"type={type}, axis={axis} and norm={norm!r} together are not implemented")
    x = fourier.fitted(x, n or x.shape[-1])
    length = as_integers(call, x.shape[-1])
    require_table(length * length)
    bins = ops.cast(ops.arange(length), "float64")
    samples = ops.expand_dims(bins, 1)
    angles = (samples + 0.5 * (type in (2, 4))) * (bins + 0.5 * (type in (3, 4)))
    waves = 2 * ops.cos(angles * (math.pi / (length - (type == 1))))
    if type == 1:
        waves = ops.where(ops.equal(samples, 0) | ops.equal(samples, length - 1), waves / 2, waves)
    elif type == 3:
        waves = ops.where(ops.equal(samples, 0), waves / (math.sqrt(2) if norm else 2), waves)
    elif type == 2 and norm:
        waves = ops.where(ops.equal(bins, 0), waves / math.sqrt(2), waves)
    return ops.matmul(x, ops.cast(waves / math.sqrt(2 * length) if norm else waves, x.dtype))


@operation("tf.signal.idct")
def inverse_cosine_transform(
    call: LayerCall, x: Tensor, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Tensor:
    return cosine_transform(call, x, {2: 3, 3: 2}.get(type, type), n, axis, norm)


@operation("tf.signal.mfccs_from_log_mel_spectrograms")
def cepstrum(call: LayerCall, x: Tensor) -> Tensor:
    return cosine_transform(call, x) / ops.sqrt(ops.cast(2 * x.shape[-1], x.dtype))
