"""Resizing, cropping, augmentation and spectrograms against Keras."""

import numpy as np
import pytest
from reference import assert_close, assert_matches_keras, normal, predictor, save
from side_by_side import side_by_side

from fastinfer.errors import UnsupportedError

METHODS = ("nearest", "bilinear", "bicubic", "lanczos3", "lanczos5")
KERAS_2_METHODS = ("area", "gaussian", "mitchellcubic")
IMAGES = [normal(2, 7, 10, 3), normal(1, 23, 4, 3), normal(1, 5, 13, 3), normal(1, 2, 2, 3)]


def assert_on_images(keras, layers):
    """At a fixed size, and then with the size left open."""
    assert_matches_keras(side_by_side(keras, IMAGES[0].shape[1:], layers), IMAGES[0], formats=["h5"])
    assert_matches_keras(side_by_side(keras, (None, None, 3), layers), *IMAGES, formats=["keras"])


def methods_of(keras):
    return METHODS if keras.__name__ == "keras" else METHODS + KERAS_2_METHODS


def test_upsampling_images(keras):
    assert_on_images(keras, [keras.layers.UpSampling2D((2, 3), interpolation=x) for x in methods_of(keras)])


def test_upsampling_sequences_and_volumes(keras):
    layers = keras.layers
    assert_matches_keras(side_by_side(keras, (None, 2), [layers.UpSampling1D(3)]), normal(2, 4, 2))
    volumes = [layers.UpSampling3D((2, 1, 3), each) for each in ("channels_last", "channels_first")]
    assert_matches_keras(side_by_side(keras, (2, 3, 4, 2), volumes), normal(2, 2, 3, 4, 2))


def test_resizing(keras):
    assert_on_images(keras, [keras.layers.Resizing(5, 13, method) for method in methods_of(keras)])


def test_resizing_with_antialiasing(keras3):
    assert_on_images(keras3, [keras3.layers.Resizing(3, 8, method, antialias=True) for method in METHODS])


def test_resizing_to_another_aspect_ratio(keras3):
    options = [{"crop_to_aspect_ratio": True}, {"pad_to_aspect_ratio": True, "fill_value": 2.5}]
    assert_on_images(
        keras3, [keras3.layers.Resizing(*size, **x) for x in options for size in [(4, 9), (6, 5)]]
    )


def test_crops_that_may_have_to_resize(keras):
    layers = keras.layers
    crops = [layers.CenterCrop(4, 5), layers.CenterCrop(8, 6), layers.RandomCrop(4, 5)]
    assert_on_images(keras, [*crops, layers.Resizing(6, 5, crop_to_aspect_ratio=True)])


def test_channels_first(keras3):
    layers, first = keras3.layers, {"data_format": "channels_first"}
    variants = [
        layers.UpSampling2D((2, 3), **first),
        layers.UpSampling2D(2, interpolation="bilinear", **first),
        layers.Resizing(4, 9, **first),
        layers.CenterCrop(3, 4, **first),
        layers.AutoContrast(**first),
    ]
    assert_matches_keras(side_by_side(keras3, (3, 5, 7), variants), normal(2, 3, 5, 7))


def test_predict_turns_integer_images_into_floats(keras, tmp_path):
    layers = [keras.layers.Resizing(3, 4), keras.layers.CenterCrop(2, 2), keras.layers.RandomContrast(0.1)]
    model = side_by_side(keras, (5, 5, 3), layers, "uint8")
    x = np.random.default_rng(0).integers(0, 256, (2, 5, 5, 3), np.uint8)
    assert_close(predictor(save(model, tmp_path, "keras"))(x), model.predict(x, verbose=0))


# Keras cannot put Equalization into a model: it mistakes the layer for a cycle.
AUGMENTATIONS = {
    "RandomBrightness": (0.3,), "RandomContrast": (0.3,), "RandomFlip": (), "RandomRotation": (0.3,),
    "RandomTranslation": (0.3, 0.3), "RandomZoom": (0.3,), "RandomHeight": (0.3,), "RandomWidth": (0.3,),
    "AugMix": (), "CutMix": (), "MaxNumBoundingBoxes": (3,), "MixUp": (), "Mosaic": (),
    "RandAugment": (), "Solarization": (), "RandomColorDegeneration": (0.3,), "RandomColorJitter": (),
    "RandomElasticTransform": (), "RandomErasing": (), "RandomGaussianBlur": (), "RandomGrayscale": (),
    "RandomHue": (0.3,), "RandomInvert": (), "RandomPerspective": (), "RandomPosterization": (3,),
    "RandomSaturation": (0.3,), "RandomSharpness": (0.3,), "RandomShear": (0.3,),
}  # fmt: skip


def test_augmentations_do_nothing(keras):
    names = [name for name in AUGMENTATIONS if hasattr(keras.layers, name)]
    layers = [getattr(keras.layers, name)(*AUGMENTATIONS[name]) for name in names]
    assert_matches_keras(keras.Sequential([keras.Input((7, 10, 3)), *layers]), IMAGES[0], formats=["keras"])


def test_an_augmentation_that_stays_on_is_refused(keras, tmp_path):
    x = keras.Input((4, 4, 3))
    model = keras.Model(x, keras.layers.RandomFlip(name="flip")(x, training=True))
    with pytest.raises(UnsupportedError, match=r"flip.*training=True"):
        predictor(save(model, tmp_path, "keras"))


def test_auto_contrast(keras3):
    x = normal(2, 4, 5, 3)
    x[0, :, :, 1] = 0.5  # a flat channel cannot be stretched
    layers = [keras3.layers.AutoContrast(), keras3.layers.AutoContrast((-1, 1))]
    assert_matches_keras(side_by_side(keras3, (None, None, 3), layers), x)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_stft_spectrogram(keras3, data_format):
    stft = keras3.layers.STFTSpectrogram
    layers = [
        stft(mode, 12, data_format=data_format) for mode in ("magnitude", "psd", "real", "imag", "stft")
    ]
    layers += [stft("log", 8, 3, 16, padding="same", expand_dims=True, data_format=data_format)]
    shape, x = (
        ((None, 2), normal(3, 50, 2)) if data_format == "channels_last" else ((2, 50), normal(3, 2, 50))
    )
    assert_matches_keras(side_by_side(keras3, shape, layers), x)


def test_stft_angle(keras3):
    """With Fourier's own waves some imaginary parts are zero, and rounding picks between pi and -pi."""
    model = side_by_side(keras3, (20, 1), [keras3.layers.STFTSpectrogram("angle", 8)])
    model.set_weights([normal(*weight.shape, seed=i) for i, weight in enumerate(model.weights)])
    assert_matches_keras(model, normal(2, 20, 1))


def test_mel_spectrogram(keras3):
    mel = keras3.layers.MelSpectrogram
    layers = [
        mel(64, 16, num_mel_bins=8),
        mel(64, 10, 41, "hamming", 8000, 6, 100, 3000, top_db=15, ref_power=2),
        mel(32, 8, 20, None, num_mel_bins=4, power_to_db=False, mag_exp=1),
    ]
    assert_matches_keras(side_by_side(keras3, (None,), layers), normal(2, 150), normal(1, 40))
