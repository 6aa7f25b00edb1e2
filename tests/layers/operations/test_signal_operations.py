"""Fourier transforms, and complex tensors."""

from operation_models import assert_row_matches, each_row

KERAS_OPS = {
    "transforms": lambda o, t: [
        *(f((t.image, t.image * t.image)) for f in (o.fft, o.fft2, o.ifft2, o.irfft)),
        *(o.rfft(t.wave, length) for length in (None, 33, 64)),
        *(o.irfft((t.v, t.w), length) for length in (7, 16)),
    ],
    "long_transforms": lambda o, t: [
        o.rfft(t.long),
        o.irfft((t.long, t.long * t.long), 1025),
        o.stft(t.long, 600, 256, 1024),
    ],
    "short_time": lambda o, t: [
        o.extract_sequences(t.wave, 8, 3),
        o.stft(t.wave, 16, 8, 16),
        o.stft(t.wave, 9, 4, 16, "hamming", center=False),
        o.stft(t.wave, 10, 4, 15, None),
        o.stft(t.x, 3, 1, 4, [1.0, 2.0, 4.0]),
        o.istft(o.stft(t.wave, 12, 4, 16), 12, 4, 16),
        o.istft((t.x, t.y), 10, 3, 10, 17, None, False),
    ],
    "complex": lambda o, t: [
        o.view_as_real(o.cast(t.x, "complex64") * o.conj(o.cast(t.y, "complex64"))),
        *(f(t.x) for f in (o.real, o.imag, o.angle, o.conj)),
    ],
}


def _parts(o, z):
    return [o.math.real(z), o.math.imag(z)]


def _complex_arithmetic(o, t):
    a, b = o.complex(t.x, t.y), o.signal.fft(o.cast(t.y, "complex64"))
    results = [a * b, a / b, a - o.math.conj(b), o.exp(a), o.concat([a, b], 1)[:, 1:], o.reduce_mean(a, 1)]
    results += [o.transpose(a, [0, 2, 1], conjugate=True), o.reshape(a, [o.shape(a)[0], -1])]
    return [o.abs(a), o.math.angle(a), o.cast(b, "float32"), *(_parts(o, z) for z in results)]


TENSORFLOW = {
    "transforms": lambda o, t: [
        *(
            _parts(o, f(o.complex(t.x, t.y)))
            for f in (o.signal.fft, o.signal.ifft, o.signal.fft2d, o.signal.ifft2d)
        ),
    ],
    "short_time": lambda o, t: [
        o.signal.fftshift(t.image, [1, 2]),
        o.signal.ifftshift(t.image, 1),
        o.abs(o.signal.stft(t.wave, 12, 5)),
        _parts(o, o.signal.stft(t.wave, 9, 4, 12, pad_end=True)),
        _parts(o, o.signal.stft(t.wave, 16, 4, 8, window_fn=None)),
        o.signal.inverse_stft(o.signal.stft(t.wave, 12, 5), 12, 5),
        o.signal.frame(t.x, 3, 2, True, 0.5, axis=1),
        o.signal.overlap_and_add(t.x, 4),
    ],
    "cosines": lambda o, t: [
        *(o.signal.dct(t.v, kind) for kind in (1, 2, 3, 4)),
        *(o.signal.dct(t.v, kind, 8, norm="ortho") for kind in (2, 3, 4)),
        o.signal.idct(t.v),
        o.signal.mfccs_from_log_mel_spectrograms(t.x),
    ],
    "complex": _complex_arithmetic,
}


# Keras 2 cannot call these functions on its tensors.
KERNELS = {
    "real_transforms": lambda o, t: [
        *(_parts(o, o.signal.rfft(t.wave, length)) for length in (None, [32], [64])),
        _parts(o, o.signal.rfft2d(t.image, [4, 4])),
        _parts(o, o.signal.rfft3d(t.image)),
        o.signal.irfft(o.complex(t.v, t.w)),
        o.signal.irfft2d(o.signal.rfft2d(t.image), [6, 3]),
    ]
}


# Keras 2 cannot make layers of the kernels behind the two rows that are left out.
@each_row(
    keras_ops=KERAS_OPS, tensorflow=TENSORFLOW, kernels=KERNELS, not_as_kernels=["cosines", "short_time"]
)
def test_signal_operations(spelling, row, compiled):
    assert_row_matches(spelling, row, compiled)
