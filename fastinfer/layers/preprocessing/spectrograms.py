"""Short-time Fourier transforms of audio. Each is a strided convolution with windowed waves."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common import fourier
from fastinfer.layers.common.spatial import Space, cut
from fastinfer.lowering.budget import require_table
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer

_EPSILON = 1e-7  # Keras's default, which no file records
_MAX_FFT_LENGTH = 8192  # the waves then take 268 MB


@layer("STFTSpectrogram", ignores=("periodic", "scaling", "window"))
def stft_spectrogram(call: LayerCall, x: Tensor) -> Tensor:
    """The waves are weights here, with the window and the scaling already in them."""
    space = Space.of(call, 1)
    signals = ops.move_axis(space.enter(x), 2, 1)
    batch, channels, length = signals.shape
    y = _spectrum(call, ops.reshape(signals, (batch * channels, length, 1)))
    y = ops.reshape(y, (batch, channels, *y.shape[1:]))  # [batch, channels, frames, frequencies]
    if call.setting("expand_dims", False):
        return y if space.channels_first else ops.move_axis(y, 1, -1)
    return space.leave(ops.reshape(ops.move_axis(y, 1, 2), (batch, y.shape[2], channels * y.shape[3])))


def _spectrum(call: LayerCall, signals: Tensor) -> Tensor:
    mode = call.choice("mode", ("log", "magnitude", "psd", "real", "imag", "angle", "stft"))
    taps = call.setting("frame_length")
    bins = (call.setting("fft_length", None) or 1 << (taps - 1).bit_length()) // 2 + 1
    step, padding = call.setting("frame_step", None) or taps // 2, call.choice("padding", ("valid", "same"))
    parts = [mode] if mode in ("real", "imag") else ["real", "imag"]
    waves = ops.concat([call.weight(f"{part}_kernel", (taps, 1, bins)) for part in parts], 2)
    both = ops.conv(signals, waves, [step], [1], padding)
    if mode in ("real", "imag", "stft"):
        return both
    if mode == "angle":
        return ops.elementwise("atan2", cut(both, 2, bins, bins), cut(both, 2, 0, bins))
    if mode == "psd":  # the inner bins stand for their negative frequencies too
        require_table(bins)
        return _power(both) * np.pad(np.full(bins - 2, 2), 1, constant_values=1)
    magnitude = ops.sqrt(ops.maximum(_power(both), _EPSILON))
    return magnitude if mode == "magnitude" else ops.log(magnitude)


def _power(both: Tensor) -> Tensor:
    """Of [signals, frames, the real parts and then the imaginary ones]."""
    bins = both.shape[2] // 2
    real, imaginary = cut(both, 2, 0, bins), cut(both, 2, bins, bins)
    return real * real + imaginary * imaginary


@layer("MelSpectrogram", note=f"`fft_length` up to {_MAX_FFT_LENGTH}, with a window given by name")
def mel_spectrogram(call: LayerCall, x: Tensor) -> Tensor:
    fft_length, bands = call.setting("fft_length"), call.setting("num_mel_bins")
    if x.rank != 2 or max(fft_length, bands) > _MAX_FFT_LENGTH:
        raise call.unsupported(f"it takes a batch of signals, and at most {_MAX_FFT_LENGTH} points or bands")
    window = _window(call, fft_length)
    margin = fft_length // 2
    signals = ops.mirror_pad(call.floats(x), 1, margin, margin)
    spectrum = fourier.stft(signals, window, call.setting("sequence_stride"), fft_length)
    power = spectrum.real * spectrum.real + spectrum.imag * spectrum.imag
    if (exponent := call.number("mag_exp")) != 2:
        power = ops.elementwise("power", power, exponent / 2)
    y = ops.matmul(power, ops.constant(_mel_bands(call, fft_length // 2 + 1, bands), call.dtype))

    least, reference, depth = (call.number(key) for key in ("min_power", "ref_power", "top_db"))
    if call.setting("power_to_db"):
        y = ops.log(ops.maximum(y, least)) * (10 / math.log(10)) - 10 * math.log10(max(abs(reference), least))
        y = ops.maximum(y, ops.reduce("max", y, range(3)) - depth)  # Keras takes the peak of the whole batch
    return ops.move_axis(y, 1, 2)


def _window(call: LayerCall, fft_length: int) -> Tensor:
    name, length = call.choice("window", (*fourier.WINDOWS, None)), call.setting("sequence_length")
    if name is None:
        return ops.full([fft_length], 1, call.dtype)
    if not 1 < length <= fft_length:
        raise call.malformed(f"a window of {length} does not fit a transform of {fft_length}")
    return fourier.centred(fourier.window(name, length, call.dtype), fft_length)


def _mel_bands(call: LayerCall, bins: int, bands: int) -> NDArray[np.float64]:
    """[bins, bands]: triangles, evenly spaced in mels. The constant part of the signal is in none."""
    hertz = np.linspace(0, call.number("sampling_rate") / 2, bins)
    low, high, *pitches = np.log1p(np.array([call.number("min_freq"), call.number("max_freq"), *hertz]) / 700)
    peaks, spacing = np.linspace(low, high, bands + 2, retstep=True)
    heights: NDArray[np.float64] = np.maximum(1 - abs(np.subtract.outer(pitches, peaks[1:-1])) / spacing, 0)
    heights[0] = 0
    return heights
