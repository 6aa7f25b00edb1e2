"""The rows of the other tests of operations, differentiated."""

import numpy as np
import pytest
import test_array_operations as arrays
import test_image_operations as images
import test_operations as basics
import test_signal_operations as signals
from operation_models import build
from tapes import interpreted, taped_gradients

# It resamples the gradient of a warp, takes labels to sum to 1, and has none for the value of a padding.
INEXACT_IN_TENSORFLOW = ("affine_transform", "categorical_crossentropy", "pad")
ROWS = {
    "keras.ops": [
        basics.SAME_IN_BOTH,
        basics.EINSUM,
        basics.KERAS_OPS,
        arrays.BOTH,
        arrays.KERAS_OPS,
        images.KERAS_OPS,
        signals.KERAS_OPS,
    ],
    "tf": [
        basics.SAME_IN_BOTH,
        basics.TENSORFLOW_FUNCTIONS,
        arrays.BOTH,
        arrays.TENSORFLOW,
        images.TENSORFLOW,
        signals.TENSORFLOW,
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spelling", "row"),
    [
        pytest.param(spelling, row, id=f"{spelling}-{name}")
        for spelling, tables in ROWS.items()
        for rows in tables
        for name, row in rows.items()
    ],
)
def test_gradient_agrees_with_tensorflow(spelling, row):
    inputs, outputs = build(spelling, [row])
    tf, x, wrong = pytest.importorskip("tensorflow"), inputs.samples()[0], []
    for y in outputs:
        if (
            y.shape[:1] != (None,)
            or "float" not in str(y.dtype)
            or not any(each.dtype.kind == "f" for each in x)
        ):
            continue
        model = inputs.model(y)
        try:
            seeds, (result, *want) = taped_gradients(model, x)
        except (LookupError, NotImplementedError, tf.errors.OpError):  # TensorFlow has none
            continue
        if len(result) != len(x[0]) or not any(each.any() for each in want):
            continue
        for ours, theirs in zip(interpreted(model, "gradient")(x, seeds)[1:], want, strict=True):
            finite = np.isfinite(theirs)
            if not np.allclose(
                ours[finite], theirs[finite], 1e-3, 1e-4 * abs(theirs[finite]).max(initial=0.01)
            ):
                wrong.append(y._keras_history[0].name)
    assert not [name for name in wrong if not name.startswith(INEXACT_IN_TENSORFLOW)]
