"""TensorFlow.js models, written here as its converter and its own `save` write them."""

import json
import pickle
import struct
from contextlib import ExitStack

import numpy as np
import pytest
from formats.saved_models.support import assert_same_arrays, randomize, varied_model
from reference import assert_close

import fastinfer
from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats.files import open_file
from fastinfer.formats.tfjs.manifest import read_manifest

X = np.random.default_rng(0).normal(size=(2, 4)).astype("float32")


def write(folder, document, weights, quantization=None, shard_bytes=100):
    """`weights` are pairs of a name and an array."""
    entries, data = [], b""
    for name, array in weights:
        array = np.asarray(array)
        array = array.astype("int32") if array.dtype == "int64" else array
        entry = {"name": name, "shape": list(array.shape), "dtype": array.dtype.name}
        if array.dtype == object:
            entry["dtype"] = "string"
            array = np.frombuffer(b"".join(struct.pack("<I", len(x)) + x for x in array.flat), "uint8")
        elif quantization == "float16":
            entry["quantization"], array = {"dtype": "float16"}, array.astype("float16")
        elif quantization:
            low, scale = float(array.min()), float(np.ptp(array)) / np.iinfo(quantization).max
            entry["quantization"] = {"dtype": quantization, "min": low, "scale": scale}
            array = np.round((array - low) / scale).astype(quantization)
        entries.append(entry)
        data += array.tobytes()
    shards = {f"shard{i // shard_bytes}": data[i : i + shard_bytes] for i in range(0, len(data), shard_bytes)}
    for name, shard in shards.items():
        (folder / name).write_bytes(shard)
    document = document | {"weightsManifest": [{"paths": list(shards), "weights": entries}]}
    (folder / "model.json").write_text(json.dumps(document))
    return document


def arrays(folder):
    with ExitStack() as closer:
        file = open_file(folder / "model.json", closer)
        return [array.read() for array in read_manifest(json.loads(file.read_text()), file, closer)]


def restored(folder):
    return fastinfer.load(folder).get_weights()


def convert(keras, model, folder):
    topology = {"model_config": json.loads(model.to_json()), "keras_version": keras.__version__}
    weights = [(getattr(x, "path", x.name).removesuffix(":0"), x.numpy()) for x in model.weights]
    return write(folder, {"modelTopology": topology}, weights[::-1], shard_bytes=1000)


@pytest.mark.parametrize(
    ("quantization", "error"), [(None, 0), ("float16", 1e-3), ("uint8", 4e-3), ("uint16", 2e-5)]
)
def test_weights_across_shards(tmp_path, quantization, error):
    weights = [np.linspace(-1, 1, size, dtype="float32").reshape(-1, 3) for size in (3, 99, 51)]
    write(tmp_path, {}, zip("abc", weights, strict=True), quantization, shard_bytes=31)
    for found, expected in zip(arrays(tmp_path), weights, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=error, strict=True)


def test_other_dtypes(tmp_path):
    weights = [np.array([b"", b"ab"], object), np.array([True, False, True]), np.int32(-7)]
    write(tmp_path, {}, zip("abc", weights, strict=True), shard_bytes=5)
    assert_same_arrays(arrays(tmp_path), weights)


@pytest.mark.parametrize("name", ["shard0", "shard2", "shard4"])
@pytest.mark.parametrize("data", [None, b"", b"cut", b"long" * 30])
def test_a_wrong_shard_is_named(tmp_path, name, data):
    write(tmp_path, {}, [("a", np.zeros(115, "float32"))])
    (tmp_path / name).unlink()
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ModelFileError, match=name):
        arrays(tmp_path)


def test_a_shard_outside_the_folder_is_not_opened(tmp_path):
    document = write(tmp_path, {}, [("a", np.float32(1))])
    document["weightsManifest"][0]["paths"] = ["../shard0"]
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.json").write_text(json.dumps(document))
    with pytest.raises(ModelFileError, match="leads out"):
        arrays(tmp_path / "inner")


def test_a_converted_model(keras, tmp_path):
    model = varied_model(keras, shares=False)
    convert(keras, model, tmp_path)
    fast, x = pickle.loads(pickle.dumps(fastinfer.load(tmp_path))), np.stack([X] * 3, 1)
    assert_same_arrays(fast.get_weights(), model.get_weights())
    assert_close(fast.predict(x), model(x).numpy(), 1e-4)
    assert "model.o" in [path.name for path in fast.export(tmp_path / "c")]


def test_namesakes_in_nested_models(keras, tmp_path):
    def nest(*layers):
        models = [keras.Sequential([keras.Input((2,)), layer]) for layer in layers]
        model = randomize(keras.Sequential([keras.Input((2,)), *models]))
        weights = [
            (f"same/{name}", x)
            for part in layers
            for name, x in zip(("kernel", "bias"), part.get_weights(), strict=True)
        ]
        return {"modelTopology": json.loads(model.to_json())}, weights

    document, weights = nest(*[keras.layers.Dense(2, name="same")] * 2)
    for stored in (weights, weights[:2]):
        write(tmp_path, document, stored)
        assert_same_arrays(restored(tmp_path)[-2:], [x for _, x in weights[:2]])
    write(tmp_path, *nest(keras.layers.Dense(2, name="same"), keras.layers.Dense(2, name="same")))
    with pytest.raises(ModelFileError, match="two weights 'kernel'"):
        restored(tmp_path)


def test_stacked_cells(keras, tmp_path):
    cells = [keras.layers.GRUCell(2), keras.layers.GRUCell(2)]
    model = randomize(keras.Sequential([keras.Input((3, 2)), keras.layers.RNN(cells)]))
    convert(keras, model, tmp_path)
    assert_same_arrays(restored(tmp_path), model.get_weights())


def layer(kind, name, **config):
    return {"class_name": kind, "config": {"name": name, "trainable": True, **config}}


def load_as_saved_by_tfjs(folder, shape, layers, weights=()):
    first = layer("InputLayer", "x", batch_input_shape=[None, *shape])
    topology = layer("Sequential", "all", layers=[first, *layers]) | {"keras_version": "tfjs-layers 4.22.0"}
    write(folder, {"modelTopology": topology}, [(name, np.float32(x)) for name, x in weights])
    return fastinfer.load(folder)


def test_settings_that_tfjs_saves_and_does_not_use(tmp_path):
    words = layer("Embedding", "e", input_dim=2, output_dim=1, mask_zero=True)
    layers = [words, layer("GlobalAveragePooling1D", "mean")]
    model = load_as_saved_by_tfjs(tmp_path, [2], layers, [("e/embeddings", [[1], [5]])])
    assert model.predict([[1, 0]]) == [[3]]

    settings = {"kernel_size": [2, 2], "dilation_rate": [2, 2], "use_bias": False}
    weights = [("d/depthwise_kernel", np.ones((2, 2, 1, 1)))]
    model = load_as_saved_by_tfjs(tmp_path, [3, 3, 1], [layer("DepthwiseConv2D", "d", **settings)], weights)
    assert model.predict(np.arange(9).reshape(1, 3, 3, 1)).ravel().tolist() == [8, 12, 20, 24]

    settings = {"units": 1, "activation": "linear", "use_bias": False}
    layers = [layer("RNN", "r", cell=layer("SimpleRNNCell", "cell", **settings), **settings)]
    model = load_as_saved_by_tfjs(
        tmp_path, [2, 1], layers, [("r/kernel", [[2]]), ("r/recurrent_kernel", [[3]])]
    )
    assert model.predict([[[1], [1]]]) == [[8]]


@pytest.mark.parametrize(
    "odd",
    [
        layer("UpSampling2D", "odd", interpolation="bilinear"),
        layer("Conv1D", "odd", filters=1, kernel_size=1),
        layer("Bidirectional", "odd", layer=layer("GRU", "inner", units=1, return_sequences=True)),
    ],
)
def test_layers_that_tfjs_runs_unlike_keras_are_refused(tmp_path, odd):
    with pytest.raises(UnsupportedError, match=r"'odd'.*another way than Keras"):
        load_as_saved_by_tfjs(tmp_path, [2, 1], [layer("Masking", "m"), odd, layer("GRU", "g", units=1)])


def saved_by_tfjs(folder):
    """A Sequential of Sequentials as in Teachable Machine, with nulls for defaults."""
    lstm = layer("LSTM", "lstm_LSTM1", units=1, implementation=None, recurrent_activation="hard_sigmoid")
    body = [layer("Bidirectional", "both", layer=lstm, merge_mode="concat", batch_input_shape=[None, 3, 2])]
    head = [layer("Dense", "dense_Dense1", units=2, use_bias=None, batch_input_shape=[None, 2])]
    parts = [layer("Sequential", "body", layers=body), layer("Sequential", "head", layers=head)]
    topology = layer("Sequential", "all", layers=parts) | {"keras_version": "tfjs-layers 1.3.1"}
    shapes = {
        f"both/{way}_lstm_LSTM1/{name}": shape
        for way in ("forward", "backward")
        for name, shape in (("kernel", (2, 4)), ("recurrent_kernel", (1, 4)), ("bias", (4,)))
    } | {"dense_Dense1/kernel": (2, 2), "dense_Dense1/bias": (2,)}
    weights = {name: np.full(shape, i, "float32") for i, (name, shape) in enumerate(shapes.items())}
    return write(folder, {"modelTopology": topology}, sorted(weights.items())), weights


def test_a_model_that_tfjs_saved(tmp_path):
    document, weights = saved_by_tfjs(tmp_path)
    assert_same_arrays(restored(tmp_path), list(weights.values()))
    write(tmp_path, document, [*weights.items(), ("other/kernel", X)])
    with pytest.raises(ModelFileError, match=r"'other/kernel'.*left over"):
        restored(tmp_path)
    write(tmp_path, document, list(weights.items())[:-1])
    with pytest.raises(ModelFileError, match="has no 'bias'"):
        restored(tmp_path)


def graph_model(folder, has_signature=True):
    tf = pytest.importorskip("tensorflow")
    from google.protobuf.json_format import MessageToDict

    def function(x):
        y = tf.nn.softmax(tf.matmul(x, np.arange(8, dtype="float32").reshape(4, 2) / 8))
        return tf.math.top_k(tf.gather(y, tf.constant([1, 0], tf.int64)), 1).indices

    graph = (
        tf.function(function, autograph=False)
        .get_concrete_function(tf.TensorSpec((None, 4)))
        .graph.as_graph_def()
    )
    weights = []
    for node in graph.node:
        if node.op == "Const":
            weights.append((node.name, tf.make_ndarray(tensor := node.attr["value"].tensor)))
            for field in ("tensor_content", "int_val"):
                tensor.ClearField(field)
    document = {"modelTopology": MessageToDict(graph)}
    if has_signature:
        shape = {"dim": [{"size": "-1"}, {"size": "4"}]}
        inputs = {"x": {"name": "x:0", "dtype": "DT_FLOAT", "tensorShape": shape}}
        document["signature"] = {"inputs": inputs, "outputs": {"best": {"name": "Identity:0"}}}
    return write(folder, document, weights), function(X)


@pytest.mark.parametrize(("has_signature", "output"), [(True, "best"), (False, "Identity")])
def test_a_graph_model(tmp_path, has_signature, output):
    expected = graph_model(tmp_path, has_signature)[1].numpy()
    model = fastinfer.load(tmp_path / "model.json")
    assert [(x.name, x.dtype, x.shape) for x in model.inputs] == [("x", "float32", (None, 4))]
    assert_close(pickle.loads(pickle.dumps(model)).predict(X), expected)
    assert_close(fastinfer.load(tmp_path, signature="serving_default").predict({"x": X}), {output: expected})
