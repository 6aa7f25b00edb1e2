"""Pooling, padding and cropping against Keras."""

import numpy as np
import pytest
from reference import assert_matches_keras, normal, predictor, save
from side_by_side import side_by_side

from fastinfer.errors import InputError

SPACES = {1: (11,), 2: (9, 8), 3: (5, 6, 7)}
KINDS = ("Max", "Average")


def assert_variants(keras, rank, layers, data_format="channels_last"):
    """At a fixed size, and then with the size left open."""
    for space, file_format in ((SPACES[rank], "h5"), ((None,) * rank, "keras")):
        is_first = data_format == "channels_first"
        shape, sizes = ((3, *each) if is_first else (*each, 3) for each in (space, SPACES[rank]))
        assert_matches_keras(side_by_side(keras, shape, layers), normal(2, *sizes), formats=[file_format])


def poolings(keras, rank, **common):
    windows = [(2, None), (3, 2), ((2, 3, 4)[:rank], 1), (2, 3)]
    return [
        getattr(keras.layers, f"{kind}Pooling{rank}D")(window, strides, padding, **common)
        for kind in KINDS
        for window, strides in windows
        for padding in ("valid", "same")
    ] + [
        getattr(keras.layers, f"Global{kind}Pooling{rank}D")(keepdims=keepdims, **common)
        for kind in KINDS
        for keepdims in (False, True)
    ]


def borders(keras, rank, **common):
    widths = [1, (2, 0)] if rank == 1 else [1, (2, 0, 1)[:rank], ((0, 1), (2, 0), (1, 2))[:rank]]
    classes = [getattr(keras.layers, f"{kind}{rank}D") for kind in ("ZeroPadding", "Cropping")]
    return [cls(each, **common) for cls in classes for each in widths]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_channels_last(keras, rank):
    assert_variants(keras, rank, poolings(keras, rank) + borders(keras, rank))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_channels_first(keras3, rank):
    first = {"data_format": "channels_first"}
    others = borders(keras3, rank, **first) if rank > 1 else [keras3.layers.ZeroPadding1D((1, 2), **first)]
    assert_variants(keras3, rank, poolings(keras3, rank, **first) + others, **first)


@pytest.mark.parametrize(("rank", "data_format"), [(1, "channels_last"), (2, "channels_first"), (3, None)])
def test_adaptive(keras3, rank, data_format):
    layers = [
        getattr(keras3.layers, f"Adaptive{kind}Pooling{rank}D")(size, data_format=data_format)
        for kind in KINDS
        for size in (2, 3, (4, 3, 5)[:rank])
    ]
    assert_variants(keras3, rank, layers, data_format)


def test_a_mask_counts_for_the_average_but_not_for_the_maximum(keras):
    layers = keras.layers
    x = keras.Input((None, 3))
    masked = layers.Masking(-1)(x)
    pools = [layers.GlobalAveragePooling1D(), layers.GlobalAveragePooling1D(keepdims=True)]
    model = keras.Model(x, [pool(masked) for pool in (*pools, layers.GlobalMaxPooling1D())])
    steps = -abs(normal(3, 5, 3))
    steps[0, 3:] = steps[1, 0] = steps[2] = -1  # the last row has no step left, and gives NaN
    assert_matches_keras(model, steps)


def test_integers_stay_integers(keras2):
    layers = keras2.layers
    variants = [
        layers.MaxPooling2D(),
        layers.GlobalMaxPooling2D(),
        layers.ZeroPadding2D(),
        layers.Cropping2D(1),
    ]
    x = (normal(2, 4, 5, 2) * 1e8).astype(np.int32)
    assert_matches_keras(side_by_side(keras2, x.shape[1:], variants, "int32"), x)


@pytest.mark.parametrize("class_name", ["MaxPooling1D", "Cropping1D"])
def test_too_short_an_input_is_an_error_that_names_the_layer(keras3, tmp_path, class_name):
    model = side_by_side(keras3, (None, 2), [getattr(keras3.layers, class_name)(3, name="needs_more")])
    with pytest.raises(InputError, match="needs_more"):
        predictor(save(model, tmp_path, "keras"))(normal(1, 2, 2))


def test_a_mask_of_floats(keras):
    """Keras 2 weights the mean by it, and Keras 3 takes it as booleans."""
    x, mask = keras.Input((3, 2)), keras.Input((3,))
    model = keras.Model([x, mask], keras.layers.GlobalAveragePooling1D()(x, mask=mask))
    assert_matches_keras(model, [normal(1, 3, 2), np.array([[0.5, 0, 2]], "float32")], formats=["keras"])
