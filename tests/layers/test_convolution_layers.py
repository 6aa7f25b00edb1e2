"""Convolutions of every kind against Keras. Each model holds many variants, side by side."""

import itertools

import numpy as np
import pytest
from reference import assert_matches_keras, normal
from side_by_side import side_by_side

SPACES = {1: [(11,), (8,)], 2: [(9, 8), (6, 11)], 3: [(5, 6, 7), (7, 5, 6)]}
PADDINGS = ("valid", "same")


def assert_variants(keras, rank, layers, channels=4):
    """At a fixed size, and then with the size left open."""
    fixed, other = (normal(2, *space, channels) for space in SPACES[rank])
    assert_matches_keras(side_by_side(keras, fixed.shape[1:], layers), fixed, formats=["h5"])
    assert_matches_keras(side_by_side(keras, (*[None] * rank, channels), layers), other, formats=["keras"])


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_plain(keras, rank):
    conv = getattr(keras.layers, f"Conv{rank}D")
    options = [
        {"kernel_size": 1, "use_bias": False},
        {"kernel_size": 1, "strides": 2},
        {"kernel_size": (2, 3, 4)[:rank], "activation": "relu"},
        {"kernel_size": 3, "strides": (2, 3, 1)[:rank], "activation": "softmax"},
        {"kernel_size": 2, "strides": 3},
        {"kernel_size": 2, "dilation_rate": (3, 2, 1)[:rank]},
    ]
    paddings = (*PADDINGS, "causal") if rank == 1 else PADDINGS
    layers = [conv(6, padding=padding, **each) for each in options for padding in paddings]
    assert_variants(keras, rank, [*layers, conv(6, 3, groups=2, padding="same")])


@pytest.mark.parametrize("rank", [1, 2])
def test_depthwise_and_separable(keras, rank):
    depthwise, separable = (
        getattr(keras.layers, f"{kind}Conv{rank}D") for kind in ("Depthwise", "Separable")
    )
    options = [
        {"kernel_size": 3, "use_bias": False},
        {"kernel_size": (2, 3)[:rank], "depth_multiplier": 3, "activation": "tanh"},
        {"kernel_size": 3, "strides": 2, "depth_multiplier": 2},
        {"kernel_size": 2, "dilation_rate": 3},
    ]
    settings = [each | {"padding": padding} for each in options for padding in PADDINGS]
    assert_variants(keras, rank, [x for each in settings for x in (depthwise(**each), separable(5, **each))])


def test_causal_separable(keras2):
    assert_variants(keras2, 1, [keras2.layers.SeparableConv1D(3, 3, padding="causal", dilation_rate=2)])


def test_transposed_at_every_small_window_and_stride(keras):
    layers = [
        keras.layers.Conv1DTranspose(3, taps, stride, padding, output_padding=extra)
        for taps, stride, padding in itertools.product((1, 2, 3, 4, 5), (1, 2, 3), PADDINGS)
        for extra in (None, *range(stride))
        if extra != 0 or taps % 2 or padding == "valid"  # TensorFlow rejects the size that this asks for
    ]
    assert_matches_keras(
        side_by_side(keras, (None, 2), layers), normal(2, 1, 2), normal(2, 5, 2), formats=["h5"]
    )


@pytest.mark.parametrize("rank", [2, 3])
def test_transposed(keras, rank):
    conv = getattr(keras.layers, f"Conv{rank}DTranspose")
    options = [
        {"kernel_size": 2, "strides": 2, "activation": "relu"},
        {"kernel_size": (4, 3, 1)[:rank], "strides": (2, 3, 2)[:rank], "activation": "softmax"},
        {"kernel_size": 3, "strides": 2, "output_padding": (1, 0, 1)[:rank], "use_bias": False},
    ]
    assert_variants(
        keras, rank, [conv(3, padding=padding, **each) for each in options for padding in PADDINGS]
    )


def test_dilated_transposed(keras2):
    conv = keras2.layers.Conv2DTranspose
    assert_variants(keras2, 2, [conv(3, (2, 3), padding=padding, dilation_rate=2) for padding in PADDINGS])


def test_channels_first(keras3):
    layers = keras3.layers
    first = {"data_format": "channels_first", "padding": "same"}
    variants = [
        layers.Conv2D(3, (2, 3), 2, activation="softmax", **first),
        layers.DepthwiseConv2D(3, depth_multiplier=2, activation="relu", **first),
        layers.SeparableConv2D(3, 2, **first),
        layers.Conv2DTranspose(3, 3, 2, activation="softmax", **first),
    ]
    assert_matches_keras(side_by_side(keras3, (4, 6, None), variants), normal(2, 4, 6, 7))


def test_several_batch_axes(keras2):
    model = side_by_side(keras2, (None, 5, 6, 2), [keras2.layers.Conv2D(3, 2), keras2.layers.Conv1D(3, 2)])
    assert_matches_keras(model, normal(2, 3, 5, 6, 2))


def test_float64(keras):
    model = side_by_side(keras, (9, 2), [keras.layers.Conv1D(3, 3, dtype="float64")], dtype="float64")
    assert_matches_keras(model, normal(2, 9, 2).astype(np.float64), tolerance=1e-12)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("rank", [1, 2])
def test_locally_connected(keras2, rank, data_format):
    local = getattr(keras2.layers, f"LocallyConnected{rank}D")
    layers = [
        local(2, (2, 3)[:rank], strides, padding, data_format, "tanh", implementation=implementation)
        for implementation, padding, strides in itertools.product((1, 2, 3), PADDINGS, (1, 2))
        if implementation > 1 or padding == "valid"
    ]
    x = normal(3, *(4, 5, 3)[: rank + 1])
    assert_matches_keras(side_by_side(keras2, x.shape[1:], layers), x, formats=["h5"])
