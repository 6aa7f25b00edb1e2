import base64
import builtins
import json
import marshal
import random
from pathlib import Path

import numpy as np
import pytest
from lambda_files import dumped, model_of
from make_bytecode import SOURCES
from reference import FORMATS, assert_close, assert_matches_keras, normal, save

import fastinfer
from fastinfer.cli import main
from fastinfer.formats import Writer
from fastinfer.formats.bytecode import Unreadable, read_function

BYTECODE = json.loads(Path(__file__).with_name("bytecode.json").read_text())
READABLE, REFUSED = list(SOURCES)[:10], list(SOURCES)[10:]


@pytest.mark.parametrize("python", BYTECODE)
def test_the_bytecode_of_every_python(python, keras2, tmp_path):
    import tensorflow as tf

    x, expected = normal(3, 4), []
    for name in READABLE:
        exec(SOURCES[name], names := {"tf": tf, "K": keras2.backend})
        expected.append(names["f"](tf.constant(x)).numpy())
    model = fastinfer.load(model_of(tmp_path, {name: BYTECODE[python][name] for name in READABLE}))
    assert_close(model.predict(x), expected)

    with pytest.raises(fastinfer.UnsupportedError) as raised:
        fastinfer.load(model_of(tmp_path, {name: BYTECODE[python][name] for name in REFUSED}))
    assert all(f"layer {name!r}" in str(raised.value) for name in REFUSED)


@pytest.mark.parametrize(
    "body",
    [
        "open({path!r}, 'w')",
        "__import__('pathlib').Path({path!r}).touch()",
        "tf.io.write_file({path!r}, 'a')",
        "np.save({path!r}, x)",
        "eval('1')",
        "K.sum.__globals__",
        "x.__class__.__init__",
        "x.shape.__class__",
        "x.numpy()",
        "x(1)",
        "K.sum",
        "(K, x)[0].abs(x)",
        "np.sqrt(x)",
        "np.sqrt(2, x)",
        "sum(x)",
        "max(x, 0)",
        "x + len(range(10 ** 18))",
        "x + len([1] * 1000 * 1000)",
        "preprocess_input(x)",
        "K.abs(x, x)",
        "K.sum(x, 1, axis=1)",
        "K.sum(x, name=1)",
        "x == None",
        "x[[0, 1]]",
        "x * [x] * 1000000000 ** x.shape[1]",
        "x + x.shape[1] ** 1000000000",
        "x + ('a' * x.shape[1])",
        "x[:, x.shape[0] + 1]",
        "3",
        "x + None",
        "x[:, :x.shape[0]]",
        "K.cast(x, 'int32') * 0.5",
        "(x > 0) * x",
        "(x > 0) * 2",
        "ops.argmax(x)",
    ],
)
def test_what_is_outside_the_table_is_refused_with_nothing_run(body, tmp_path, monkeypatch):
    path = model_of(tmp_path, {"guest": dumped(f"lambda x: {body}".format(path=str(tmp_path / "ran.npy")))})
    with pytest.raises(fastinfer.UnsupportedError):  # first as it is, since Python's imports use these
        fastinfer.load(path)
    with monkeypatch.context() as patch, pytest.raises(fastinfer.UnsupportedError, match="'guest'"):
        for module, name in (
            (marshal, "loads"),
            (builtins, "eval"),
            (builtins, "exec"),
            (builtins, "compile"),
        ):
            patch.delattr(module, name)
        fastinfer.load(path)
    assert not (tmp_path / "ran.npy").exists()


def test_damaged_bytecode_is_read_or_refused():
    rng, outcomes = random.Random(0), set()
    for _ in range(3000):
        text, *rest = BYTECODE[rng.choice(list(BYTECODE))][rng.choice(READABLE)]
        data = bytearray(base64.b64decode(text))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, rng.randrange(256)])
        try:
            outcomes.add(type(str(read_function({"function": [base64.b64encode(data).decode(), *rest]}))))
        except Unreadable:
            outcomes.add(Unreadable)
    assert outcomes == {str, Unreadable}


def test_a_function_that_may_be_either_is_refused_in_keras_3(tmp_path):
    for body in ("K.concatenate([x, x])", "K.sqrt(x)", "K.mean(K.cast(x, 'int32'), 1)"):
        with pytest.raises(fastinfer.UnsupportedError, match="'f'"):
            fastinfer.load(model_of(tmp_path, {"f": dumped(f"lambda x: {body}")}, "3.5.0"))


def test_as_keras_saves_them(keras, tmp_path, capsys):
    factor = 3.0
    a, b = keras.Input((4,)), keras.Input((4,))
    y = keras.layers.Lambda(lambda pair: pair[0] - pair[1][:, ::-1] * factor, name="mix")([a, b])
    y = keras.layers.Lambda(lambda x, shift, scale=2: x * scale + shift, arguments={"shift": 1})(y)
    model = keras.Model([a, b], keras.layers.Dense(2)(y))
    assert_matches_keras(model, [normal(3, 4), normal(3, 4, seed=1)], formats=FORMATS)
    assert main(["inspect", str(save(model, tmp_path, "h5"))]) == 0
    assert "pair -> pair[0] - pair[1][:, ::-1] * factor" in capsys.readouterr().out


def test_a_lambda_layer_drops_its_mask(keras):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Embedding(5, 3, mask_zero=True),
            layers.Lambda(lambda x: x * 2),
            layers.GRU(2),
        ]
    )
    assert_matches_keras(model, np.float32([[1, 2, 0, 0]]), formats=["keras"])


def test_the_dtype_of_the_layer_and_casts_out_of_it(keras):
    import tensorflow as tf

    x, layer = keras.Input((4,)), keras.layers.Lambda
    casts = ["tf.cast(x, 'float32') * 1e6", "tf.cast(tf.cast(x, 'float32') * 2, 'float16')"]
    outputs = [
        *(layer(eval(f"lambda x: {body}", {"tf": tf}), dtype="mixed_float16")(x) for body in casts),
        layer(lambda x: x * 2, dtype="int32")(x),
        layer(lambda x: x * 2, dtype="int32", name="replaced")(x),
    ]
    given, functions = np.float32([[0.5, 1.75, -2.5, 3]]), {"replaced": lambda x: x * 2}
    assert_matches_keras(keras.Model(x, outputs), given, formats=["h5"], custom_objects=functions)


def test_a_refusal_says_what_is_in_the_way(keras3, tmp_path):
    for layer, words in [
        (keras3.layers.Lambda(lambda x: x[:, : x.shape[1]], output_shape=(None,)), "size that is open"),
        (keras3.layers.Lambda(lambda x: x * 2, mask=lambda x, mask: mask), "mask of its own"),
    ]:
        with pytest.raises(fastinfer.UnsupportedError, match=words):
            fastinfer.load(save(keras3.Sequential([keras3.Input((None,)), layer]), tmp_path, "keras"))


def as_read(function):
    return str(read_function({"function": function}, Writer((2, 15, 0))))


def from_windows(function):
    text, *rest = function
    return [base64.b64encode(base64.b64decode(text).replace(b"\\", b"/")).decode(), *rest]


@pytest.mark.parametrize("python", BYTECODE)
def test_code_from_windows_reads_as_it_did_before_it_was_damaged(python):
    functions = [BYTECODE[python][name] for name in READABLE]
    assert sum(from_windows(each) != each for each in functions) >= 1
    for each in functions:
        assert as_read(from_windows(each)) == as_read(each)


def test_every_length_and_reference_survives_windows():
    for count in range(100):  # which moves the lengths, and the numbers of references, through 92
        names = ", ".join(f"p{i}=0" for i in range(count))
        function = dumped(f"lambda x, {names}: K.abs(x){' + x' * (count % 30)}", "C:\\" + "m" * count + ".py")
        assert as_read(from_windows(function)) == as_read(function)


@pytest.mark.parametrize("number", [92, 47, 348, 0.58])
@pytest.mark.parametrize(
    "file_name", ["C:\\work\\model.py", "\\\\server\\model.py", "model.py", "<ipython-input-3>"]
)
def test_a_number_that_windows_may_have_changed_is_refused(number, file_name, tmp_path):
    path = model_of(tmp_path, {"f": from_windows(dumped(f"lambda x: x * {number}", file_name))})
    with pytest.raises(fastinfer.UnsupportedError, match=rf"(?s)Windows.*x \* {number}\).*custom_objects"):
        fastinfer.load(path)


@pytest.mark.parametrize(
    ("body", "file_name", "version", "factor"),
    [("x * 47", "/home/me/model.py", "2.15.0", 47), ("x * 47 * 92", "model.py", "2.15.0", 47 * 92),
     ("x * 47", "model.py", "3.16.0", 47)],
)  # fmt: skip
def test_code_that_cannot_have_been_changed_is_read_as_it_is(body, file_name, version, factor, tmp_path):
    path = model_of(tmp_path, {"f": dumped(f"lambda x: {body}", file_name)}, version)
    assert_close(fastinfer.load(path).predict(x := normal(2, 4)), x * factor)


def test_a_function_of_the_library_as_the_layers_own(keras, tmp_path):
    import tensorflow as tf

    x, applications = keras.Input((4, 5, 3)), keras.applications
    functions = [applications.resnet50.preprocess_input, applications.densenet.preprocess_input]
    functions += [
        applications.efficientnet.preprocess_input,
        keras.activations.hard_sigmoid,
        keras.activations.gelu,
    ]
    functions += [tf.nn.relu]
    if hasattr(keras, "ops"):
        functions += [tf.abs, tf.sin, tf.nn.relu6, tf.nn.softmax, tf.nn.gelu, tf.negative, tf.identity]
        functions += [keras.ops.sin, keras.ops.gelu, tf.keras.backend.hard_sigmoid]
    else:  # Keras 2 saves no name for a function that TensorFlow has wrapped
        functions = [each for each in functions if not each.__closure__]
        with pytest.raises(fastinfer.UnsupportedError, match="wrapper"):
            fastinfer.load(save(keras.Model(x, keras.layers.Lambda(keras.backend.abs)(x)), tmp_path, "h5"))
    outputs = [keras.layers.Lambda(function)(x) for function in functions]
    general = applications.imagenet_utils.preprocess_input
    outputs += [keras.layers.Lambda(general, arguments={"mode": "torch"})(x)]
    formats = FORMATS if hasattr(keras, "ops") else ["h5"]  # Keras 2 cannot write TensorFlow's into a .keras
    assert_matches_keras(keras.Model(x, outputs), normal(2, 4, 5, 3) * 3, formats=formats)


def test_a_function_is_not_taken_for_the_librarys_by_its_name(keras, tmp_path):
    import tensorflow as tf

    def relu(x):
        return x + int(x.shape[1] > 0)

    def preprocess_input(x):
        return x + int(x.shape[1] > 0)

    relu.__module__ = (
        tf.nn.relu.__module__ if not hasattr(keras, "ops") else relu.__module__
    )  # as `wraps` does
    for function in (relu, preprocess_input):
        model, x = keras.Sequential([keras.Input((3,)), keras.layers.Lambda(function)]), normal(2, 3)
        assert_close(fastinfer.from_keras(model).predict(x), x + 1)
        with pytest.raises(fastinfer.UnsupportedError, match="custom_objects"):
            fastinfer.load(save(model, tmp_path, "keras"))
