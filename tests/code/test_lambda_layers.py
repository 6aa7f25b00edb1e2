import base64
import builtins
import json
import marshal
import random
from pathlib import Path

import h5py
import numpy as np
import pytest
from make_bytecode import SOURCES
from reference import FORMATS, assert_close, assert_matches_keras, normal, save

import fastinfer
from fastinfer.cli import main

BYTECODE = json.loads(Path(__file__).with_name("bytecode.json").read_text())
READABLE, REFUSED = list(SOURCES)[:7], list(SOURCES)[7:]


def model_of(folder, functions, version="2.15.0"):
    """A file with one Lambda layer for each function, all on one input of four numbers."""
    layers = [
        {
            "class_name": "InputLayer",
            "config": {"name": "x", "batch_input_shape": [None, 4]},
            "inbound_nodes": [],
        }
    ]
    layers += [
        {
            "class_name": "Lambda",
            "config": {"name": name, "function": function},
            "inbound_nodes": [[["x", 0, 0]]],
        }
        for name, function in functions.items()
    ]
    config = {
        "layers": layers,
        "input_layers": [["x", 0, 0]],
        "output_layers": [[name, 0, 0] for name in functions],
    }
    with h5py.File(folder / "model.h5", "w") as file:
        file.attrs.update(
            keras_version=version, model_config=json.dumps({"class_name": "Model", "config": config})
        )
        file.create_group("model_weights").attrs["layer_names"] = np.array([], "S1")
    return folder / "model.h5"


def dumped(source):
    return [base64.b64encode(marshal.dumps(eval(source).__code__)).decode(), None, None]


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
    from fastinfer.formats.bytecode import Unreadable, read_function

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


def test_a_refusal_says_what_is_in_the_way(keras3):
    for layer, words in [
        (keras3.layers.Lambda(lambda x: x[:, : x.shape[1]], output_shape=(None,)), "size that is open"),
        (keras3.layers.Lambda(lambda x: x * 2, mask=lambda x, mask: mask), "mask of its own"),
    ]:
        with pytest.raises(fastinfer.UnsupportedError, match=words):
            fastinfer.from_keras(keras3.Sequential([keras3.Input((None,)), layer]))
