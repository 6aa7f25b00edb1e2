"""What scripts read of a Keras model, and `fastinfer.ops` as a whole."""

import json
import pickle

import numpy as np
import pytest
from reference import FORMATS, assert_close, normal, randomize, save
from side_by_side import side_by_side

import fastinfer
from fastinfer import UnsupportedError, ops
from fastinfer.layers.code.functions import CALLEES
from fastinfer.layers.operations import table


def nested_model(keras):
    layers, inputs = keras.layers, [keras.Input((None, 5, 2), name="image"), keras.Input((3,), name="extra")]
    base = keras.Sequential([layers.Conv2D(3, 2, name="conv"), layers.BatchNormalization()], name="base")
    pooled = layers.GlobalAveragePooling2D()(layers.Rescaling(2.0)(base(inputs[0])))
    return randomize(
        keras.Model(inputs, layers.Dense(2, "softmax")(layers.Add(name="sum")([pooled, inputs[1]])))
    )


def described(tensors):
    return (
        [described(x) for x in tensors]
        if isinstance(tensors, list)
        else (tuple(tensors.shape), tensors.dtype)
    )


@pytest.mark.parametrize("source", [*FORMATS, "live"])
def test_members(keras, source, tmp_path):
    original = nested_model(keras)
    model = (
        fastinfer.from_keras(original)
        if source == "live"
        else fastinfer.load(save(original, tmp_path, source))
    )
    model = pickle.loads(pickle.dumps(model))
    assert described([model.input, model.output]) == described([original.input, original.output])
    assert model.input[1].name == "extra" and model.output.shape.as_list() == [None, 2]
    assert described(model.get_layer("sum").input) == described(original.get_layer("sum").input)
    assert [x.output.shape for x in model.layers[2:]] == [tuple(x.output.shape) for x in original.layers[2:]]

    assert_close([w.numpy() for w in model.weights], original.get_weights(), 0)
    assert [(w.name, w.shape) for w in model.weights] == [(w.name, tuple(w.shape)) for w in original.weights]
    conv, real = (x.get_layer("base").get_layer("conv") for x in (model, original))
    assert_close(np.asarray(conv.weights[1]), real.get_weights()[1], 0)

    config = conv.get_config()
    for key in ("name", "filters", "kernel_size", "strides", "padding", "activation", "use_bias"):
        assert config[key] == real.get_config()[key]
    assert [x["config"]["name"] for x in model.get_config()["layers"]] == [x.name for x in original.layers]
    x = [normal(2, 4, 5, 2), normal(2, 3)]
    for rebuilt in (
        keras.models.model_from_json(model.to_json()),
        keras.Model.from_config(model.get_config()),
    ):
        rebuilt.set_weights(model.get_weights())
        assert_close(rebuilt(x).numpy(), model.predict(x))


def test_the_config_of_a_model_that_was_read_from_a_bare_config(keras2, tmp_path):
    original = side_by_side(keras2, (2,), [keras2.layers.Dense(3, name="dense")])
    original.save_weights(weights := str(tmp_path / "weights.h5"))
    model = fastinfer.load(json.dumps(original.get_config()).encode(), weights=weights)
    assert model.get_config()["name"] == original.name and model.layers[1].get_config()["units"] == 3
    assert keras2.models.model_from_json(model.to_json()).output_shape == (None, 3)


def test_a_config_that_would_not_describe_the_model_is_refused(keras3):
    class Own(keras3.layers.Layer):
        def call(self, x):
            return 2 * x

    original = side_by_side(keras3, (2,), [lambda x: Own()(keras3.layers.Dense(3, name="dense")(x))])
    traced, part = fastinfer.from_keras(original), fastinfer.from_keras(original, outputs=["dense"])
    assert traced.get_layer("dense").get_config()["units"] == 3
    for method in (traced.to_json, traced.layers[-1].get_config, part.get_config, traced.jacobian().to_json):
        with pytest.raises(UnsupportedError, match="config"):
            method()


def test_ops_has_the_whole_table():
    assert set(ops.__all__) >= {name for name in CALLEES["ops"] if table.find(name)}
    assert all(callable(getattr(ops, name)) for name in dir(ops))
    refused, reason = next(each for each in table.REFUSED.values() if each[0].isidentifier())
    with pytest.raises(AttributeError, match=reason[:20]):
        getattr(ops, refused)


def test_ops_takes_the_arguments_of_keras(keras3):
    def everything(x, o):
        image = o.image.resize(o.expand_dims(x, -1), (2, 5), "nearest")
        first, second = o.split(x, 2, axis=1)
        return [
            *(
                o.gelu(x),
                o.leaky_relu(x, 0.1),
                o.add(x1=first, x2=second),
                o.std(x, 1, True),
                o.cumprod(x, 2),
            ),
            *(o.top_k(x, 2)[0], o.tile(x, (1, 2, 1)), o.ones_like(x, dtype="float32"), o.nanmax(x, axis=1)),
            *(o.roll(x, 1, axis=2), o.normalize(x), o.max_pool(x, 2), o.einsum("abc,adc->abd", x, x), image),
        ]

    class Own(keras3.layers.Layer):
        def call(self, x):
            return everything(x, keras3.ops)

    original, x = side_by_side(keras3, (4, 3), [Own()]), normal(2, 4, 3)
    model = fastinfer.from_keras(original, custom_objects={"Own": lambda x: everything(x, ops)})
    assert_close(model.predict(x), [y.numpy() for y in everything(x, keras3.ops)])
