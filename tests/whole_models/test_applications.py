"""The architectures of `keras.applications`, whole. A few are quick; `-m slow` runs them all."""

import importlib
import inspect

import numpy as np
import pytest
from reference import FORMATS, assert_close, keras_result, predictor, save

from fastinfer.errors import UnsupportedError

GENERATIONS = {name: pytest.importorskip(name) for name in ("keras", "tf_keras")}
QUICK = [
    ("keras", "ConvNeXtTiny", "h5"),
    ("keras", "EfficientNetB0", "keras"),
    ("tf_keras", "MobileNetV2", "h5"),
    ("keras", "MobileNetV3Small", "keras"),
    ("tf_keras", "RegNetY002", "keras"),
    ("keras", "ResNet50", "keras"),
    ("keras", "Xception", "h5"),
]
ALL = [
    pytest.param(generation, name, FORMATS[i % 2], marks=pytest.mark.slow)
    for first, (generation, keras) in enumerate(GENERATIONS.items())
    for i, (name, _) in enumerate(inspect.getmembers(keras.applications, inspect.isfunction), first)
]


def images(size):
    """Noise over coloured quarters. Noise alone would average out, and give every image the same result."""
    rng = np.random.default_rng(0)
    half = np.arange(size) * 2 // size
    quarters = rng.uniform(0, 155, (3, 2, 2, 3))[:, half][:, :, half]
    return (quarters + rng.uniform(0, 100, quarters.shape)).astype("float32")


def calibrate(model, x):
    """Fit random weights to the signal that reaches them, so that it keeps its size through any depth."""
    rng = np.random.default_rng(0)
    # Around 0, swish grows faster than its input. Many of them amplify Keras's own rounding to 1e-4.
    top_beta = 0.7 if "efficientnet" in model.name and len(model.layers) > 350 else 0.2

    def fitting(layer, call):
        def fit_then_call(inputs, *args, **kwargs):
            if hasattr(layer, "moving_mean"):
                _fit_statistics(layer, np.asarray(inputs), rng)
            elif kernels := [weight for weight in layer.weights if len(weight.shape) > 1]:
                kernels[-1].assign(kernels[-1] / _size(call(inputs)))
            for name, low, high in (("gamma", 0.5, 1), ("beta", -0.2, top_beta), ("bias", -0.2, 0.2)):
                if (weight := getattr(layer, name, None)) is not None:
                    weight.assign(rng.uniform(low, high, weight.shape))
            return call(inputs, *args, **kwargs)

        return fit_then_call

    weighted = [layer for layer in _leaves(model) if layer.trainable_weights]
    for layer in weighted:
        layer.call = fitting(layer, layer.call)
    keras_result(model, x)
    for layer in weighted:
        del layer.call


def _fit_statistics(layer, x, rng):
    """Removing all of the mean would make a deep network chaotic, and removing none would make it deaf."""
    mean = x.reshape(-1, x.shape[-1]).mean(0) * 0.25
    layer.moving_mean.assign(mean)
    layer.moving_variance.assign(_size(x - mean) ** 2 * rng.uniform(0.5, 1.5, mean.shape))


def _size(x):
    return float(np.sqrt(np.mean(np.square(x))))


def _leaves(layer):
    return (
        [leaf for inner in layer.layers for leaf in _leaves(inner)] if hasattr(layer, "layers") else [layer]
    )


@pytest.mark.parametrize(("generation", "name", "file_format"), QUICK + ALL)
def test_architecture(generation, name, file_format, tmp_path):
    keras = GENERATIONS[generation]
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    x = images(75 if "ception" in name else 64)
    build = getattr(keras.applications, name)
    model = build(weights=None, input_shape=x.shape[1:], classes=10, classifier_activation=None)
    calibrate(model, x)
    want = keras_result(model, x)
    assert want.std(0).mean() > 0.01 * abs(want).max(), "the result hardly depends on the image"
    path = save(model, tmp_path, file_format)
    got = predictor(path)(x)
    path.unlink()  # pytest keeps its folders, and together these files are many gigabytes
    assert_close(got, want, tolerance=1e-4)


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_users_class_of_the_same_name_is_refused(keras, file_format, tmp_path):
    class CustomScaleLayer(keras.layers.Layer):
        def call(self, inputs):
            return inputs[0] * 0.5 + inputs[1]

        def get_config(self):
            return super().get_config() | {"scale": 0.5}

    x = keras.Input((3,))
    path = save(keras.Model(x, CustomScaleLayer()([x, x])), tmp_path, file_format)
    with pytest.raises(UnsupportedError, match="custom class"):
        predictor(path)


def test_a_keras_file_vouches_for_the_classes_under_any_name(keras, tmp_path):
    convnext, inception = (
        importlib.import_module(f"{keras.__name__}.src.applications.{name}")
        for name in ("convnext", "inception_resnet_v2")
    )
    x = keras.Input((3,))
    branch = convnext.StochasticDepth(0.5)(convnext.LayerScale(0.7, 3)(x))
    model, rows = keras.Model(x, inception.CustomScaleLayer(0.2)([x, branch])), images(2)[0, 0]
    assert_close(predictor(save(model, tmp_path, "keras"))(rows), keras_result(model, rows))
