"""`load` with the classes and functions that Keras would need."""

import io
import json
import pickle
import sys
import zipfile

import pytest
import tensorflow as tf
from own_layers import chain, classes
from reference import assert_close, assert_matches_keras, keras_result, normal, randomize, save

import fastinfer


def wavy(x):
    return x + tf.sin(x)


def halved(x):
    return x / 2


def test_classes_functions_and_bytecode_in_each_format(keras):
    own, layers = classes(keras), keras.layers
    steps = layers.Lambda(lambda x: x[:, 1:] * 3), own.Scale(2.0), layers.Dense(4, wavy), own.Block()
    model = chain(keras, (None, 3), *steps, layers.Lambda(halved), layers.RNN(own.Cell()))
    objects = vars(own) | {"wavy": wavy, "halved": halved}
    assert_matches_keras(model, normal(2, 5, 3), custom_objects=objects)


def test_a_subclassed_model_from_a_stream_of_bytes(keras, tmp_path):
    class Unseekable(io.BytesIO):
        def seekable(self):
            return False

    model, x = classes(keras).Tagger(), tf.constant([[3, 1, 0]]).numpy()
    model(x)
    path = save(randomize(model), tmp_path, "keras")
    with pytest.raises(fastinfer.UnsupportedError, match=r"Pass the class.*'Tagger'"):
        fastinfer.load(path)
    fast = fastinfer.load(Unseekable(path.read_bytes()), custom_objects=vars(classes(keras)))
    assert_close(fast.predict(x), keras_result(model, x))


def test_an_architecture_with_its_weights(keras, tmp_path):
    model, x = randomize(chain(keras, (3,), classes(keras).Scale())), normal(2, 3)
    (tmp_path / "model.json").write_text(model.to_json())
    model.save_weights(weights := str(tmp_path / "model.weights.h5"))
    fast = fastinfer.load(tmp_path / "model.json", weights=weights, custom_objects=vars(classes(keras)))
    assert_close(fast.predict(x), keras_result(model, x))


def test_what_is_registered_is_found(keras, monkeypatch):
    monkeypatch.setattr(keras.src.saving.object_registration, *_registry(keras))
    register = keras.saving.register_keras_serializable("own")
    scale = register(type("Registered", (classes(keras).Scale,), {}))

    @register
    def cubed(x):
        return tf.pow(x, 3)

    for layer in (scale(), keras.layers.Activation(cubed)):
        assert_matches_keras(chain(keras, (3,), layer), normal(2, 3))


def _registry(keras):
    return "GLOBAL_CUSTOM_OBJECTS" if keras.__name__ == "keras" else "_GLOBAL_CUSTOM_OBJECTS", {}


def test_functions_for_keras_need_no_class_and_pickle_as_data(keras, tmp_path):
    def scale(x, config, weights):
        return tf.tanh(x * weights[0]) * config["factor"]

    steps = (
        classes(keras).Scale(2.0),
        keras.layers.SimpleRNN(2, activation=wavy),
        keras.layers.Lambda(halved, name="half"),
    )
    model, x = randomize(chain(keras, (4, 3), *steps)), normal(2, 4, 3)
    objects = {"Scale": scale, "wavy": wavy, "half": halved}
    pickled = pickle.dumps(fastinfer.load(save(model, tmp_path, "h5"), custom_objects=objects))
    assert __name__.encode() + b"\x94" not in pickled
    assert_close(pickle.loads(pickle.dumps(pickle.loads(pickled))).predict(x), keras_result(model, x))


def test_the_error_for_an_unknown_class_says_first_to_pass_it(keras, tmp_path):
    own = classes(keras)
    path = save(chain(keras, (2, 4), own.Scale(), own.Block()), tmp_path, "keras")
    with pytest.raises(fastinfer.UnsupportedError, match=r"(?s)Pass each class.*'Scale'.*def replacement"):
        fastinfer.load(path)
    with pytest.raises(fastinfer.UnsupportedError, match=r"also names \['Block'\]"):
        fastinfer.load(path, custom_objects={"Scale": own.Scale})


def test_a_class_of_the_other_generation_is_refused(keras2, keras3, tmp_path):
    path = save(chain(keras2, (3,), classes(keras2).Scale()), tmp_path, "h5")
    with pytest.raises(fastinfer.UnsupportedError, match="tf_keras"):
        fastinfer.load(path, custom_objects=vars(classes(keras3)))


@pytest.mark.parametrize(
    "planted",
    [
        {"module": "never_imported", "class_name": "Thing", "config": {}, "registered_name": "Thing"},
        {"module": "never_imported", "class_name": "Scale", "config": {}, "registered_name": None},
        {"module": "never_imported", "class_name": "function", "config": "thing"},
        {"module": "builtins", "class_name": "function", "config": "print"},
        {"module": "keras.utils", "class_name": "function", "config": "to_categorical"},
        {"module": "keras.layers", "class_name": "TFSMLayer", "config": {"filepath": "missing"}},
        {"module": "keras.layers", "class_name": "StringLookup", "config": {"vocabulary": "missing.txt"}},
        {"class_name": "__lambda__", "config": {"value": ["", None, None]}},
    ],
)
def test_a_file_makes_keras_import_and_run_nothing(keras, tmp_path, monkeypatch, planted):
    (tmp_path / "never_imported.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    model, copy = chain(keras, (3,), classes(keras).Scale(), keras.layers.Dense(2)), io.BytesIO()
    with zipfile.ZipFile(save(model, tmp_path, "keras")) as source, zipfile.ZipFile(copy, "w") as target:
        document = json.loads(source.read("config.json"))
        document["config"]["layers"][2]["config"]["kernel_regularizer"] = planted
        for name in source.namelist():
            target.writestr(name, json.dumps(document) if name == "config.json" else source.read(name))
    with pytest.raises(fastinfer.UnsupportedError, match=r"imports nothing|If you trust the file"):
        fastinfer.load(copy, custom_objects=vars(classes(keras)))
    assert "never_imported" not in sys.modules


def test_a_global_of_a_lambda_layer_that_custom_objects_redefines(keras2, tmp_path):
    path = save(chain(keras2, (3,), keras2.layers.Lambda(lambda x: tf.tanh(x))), tmp_path, "h5")
    assert_close(
        fastinfer.load(path, custom_objects={"tf": tf}).predict(x := normal(2, 3)), tf.tanh(x).numpy()
    )
    with pytest.raises(fastinfer.UnsupportedError, match="uses tf, to which custom_objects gives"):
        fastinfer.load(path, custom_objects={"tf": tf.experimental.numpy})


def test_a_text_vectorization_with_a_function_of_the_users(keras, tmp_path):
    def without_breaks(text):
        return tf.strings.regex_replace(tf.strings.lower(text), "<br />", " ")

    layer = keras.layers.TextVectorization(standardize=without_breaks, vocabulary=["a", "cat"])
    path = save(chain(keras, (1,), layer, dtype="string"), tmp_path, "keras")
    fast = fastinfer.load(path, custom_objects={"without_breaks": without_breaks})
    assert fast.predict([["A<br />cat"], ["dog"]]).tolist() == [[2, 3], [1, 0]]
