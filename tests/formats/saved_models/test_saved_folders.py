"""SavedModels of TensorFlow 1 and 2, against what TensorFlow computes from them."""

import shutil
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from formats.saved_models.support import (
    assert_same_arrays,
    network_of,
    randomize,
    run,
    varied_model,
    weights_of,
)

from fastinfer.errors import InputError, ModelFileError
from fastinfer.formats import limits
from fastinfer.formats.tensorflow import keras_objects
from fastinfer.formats.tensorflow.layer_objects import layer_weights, locate_layers
from fastinfer.formats.tensorflow.op_outputs import OUTPUTS
from fastinfer.formats.tensorflow.paths import find_saved_model
from fastinfer.formats.tensorflow.program import TensorSpec
from fastinfer.formats.tensorflow.saved_folder import SavedFolder
from fastinfer.formats.tensorflow.tensors import Constants

tf = pytest.importorskip("tensorflow")
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
WORDS = np.array([b"b", b"caf\xc3\xa9", b"?", b"a"], object)


@pytest.fixture
def opened():
    with ExitStack() as closer:
        yield lambda folder: SavedFolder(folder, closer)


def lookup_tables(folder):
    """Tables that are filled from constants and from files."""
    (folder / "words.txt").write_bytes(b"a\r\nb\r\ncaf\xc3\xa9")
    (folder / "pairs.txt").write_bytes(b"7,a\n9,b\n1,?\n")
    from_file = tf.lookup.TextFileInitializer
    initializers = [
        tf.lookup.KeyValueTensorInitializer(["a", "b", "a"], tf.constant([5, 6, 5], tf.int64)),
        from_file(str(folder / "words.txt"), tf.string, -2, tf.int64, -1, value_index_offset=2),
        from_file(
            str(folder / "pairs.txt"),
            tf.string,
            1,
            tf.int64,
            0,
            vocab_size=2,
            delimiter=",",
            value_index_offset=1,
        ),
    ]
    return [tf.lookup.StaticHashTable(initializer, -1) for initializer in initializers]


def save_module(folder, width=4):
    module = tf.Module()
    module.weight = tf.Variable(np.linspace(-1, 1, width, dtype="float32"), name="weight")
    module.tables = [
        *lookup_tables(folder.parent),
        tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0),
    ]
    module.tables[-1].insert(["b", "?"], tf.constant([3, 4], tf.int64))
    offset = tf.constant([1.0, 2.0])

    @tf.function(
        input_signature=[tf.TensorSpec([None, 3, width], name="x"), tf.TensorSpec([], tf.int32, "n")]
    )
    def numbers(x, n):
        for _ in tf.range(n):
            x = x * module.weight + 1
        values, indices = tf.math.top_k(tf.split(x, 3, axis=1)[2], 2)
        return {"values": values + offset, "indices": indices}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def ids(words):
        return {"ids": tf.stack([table.lookup(words) for table in module.tables])}

    module.__call__ = numbers
    tf.saved_model.save(module, folder, {"numbers": numbers, "ids": ids})
    return numbers, ids, module


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    folder = tmp_path_factory.mktemp("module") / "model"
    return folder, *save_module(folder)


@pytest.fixture
def copy(module, tmp_path):
    return shutil.copytree(module[0], tmp_path / "copy")


def test_a_signature(module, opened):
    folder, numbers, *_ = module
    program = opened(folder).signature("numbers")
    assert [(key, x.dtype, x.shape) for key, x in program.inputs.items()] == [
        ("n", "int32", ()),
        ("x", "float32", (None, 3, 4)),
    ]
    assert [capture.name for capture in program.captures] == ["weight"]
    assert not any("save" in name or "restore" in name for name in program.library)
    assert_same_arrays(run(program, 2, X), [numbers(X, 2)[key] for key in program.outputs])


def test_a_traced_call(module, opened):
    folder, numbers, *_ = module
    saved = opened(folder)
    [program] = saved.traces(saved.objects[0])
    assert program.inputs == ((TensorSpec("x", "float32", (None, 3, 4)), TensorSpec("n", "int32", ())), {})
    assert_same_arrays(run(program, X, 2), tf.nest.flatten(numbers(X, 2)))
    assert keras_objects.read_keras_model(saved) is None


def test_lookup_tables(module, opened):
    folder, _, ids, _ = module
    assert_same_arrays(run(opened(folder).signature("ids"), WORDS), [ids(WORDS)["ids"]])


def test_messages_list_the_choices(module, opened, tmp_path):
    with pytest.raises(InputError, match=r"no signature 'serving_default'.*'ids', 'numbers'\."):
        opened(module[0]).signature()
    assert find_saved_model(tmp_path) is None
    for version in ("10", "9"):
        shutil.copytree(module[0], tmp_path / version)
    assert (
        find_saved_model(tmp_path / "9") == find_saved_model(tmp_path / "9/saved_model.pb") == tmp_path / "9"
    )
    with pytest.raises(ModelFileError, match=r"numbered versions.*9', '.*10'"):
        find_saved_model(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "saved_model.pb",
        "variables/variables.index",
        "variables/variables.data-00000-of-00001",
        "assets/pairs.txt",
    ],
)
@pytest.mark.parametrize("kept", [None, 0, 0.3])
def test_a_half_copied_folder_names_the_file(copy, opened, name, kept):
    data = (copy / name).read_bytes()
    (copy / name).unlink()
    if kept is not None:
        (copy / name).write_bytes(data[: int(kept * len(data))])
    with pytest.raises(ModelFileError, match=name):
        opened(find_saved_model(copy)).signature("ids")


def test_variables_of_another_model(copy, opened, tmp_path):
    save_module(tmp_path / "wider", width=5)
    shutil.copytree(tmp_path / "wider/variables", copy / "variables", dirs_exist_ok=True)
    with pytest.raises(ModelFileError, match=r"variables.index' was not saved together.*\(5,\)"):
        opened(copy).signature("numbers")
    tf.train.Checkpoint(other=tf.Variable([1.0] * 4)).write(str(copy / "variables/variables"))
    with pytest.raises(ModelFileError, match=r"variables.index' was not saved together.*'other'"):
        opened(copy).signature("numbers")


def edit(folder, change):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    message = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    change(message.meta_graphs[0])
    (folder / "saved_model.pb").write_bytes(message.SerializeToString())


def test_an_asset_outside_the_folder_is_not_opened(copy, opened):
    (copy.parent / "outside.txt").write_text("a\n")

    def change(meta):
        for asset in meta.asset_file_def:
            asset.filename = "../../outside.txt"

    edit(copy, change)
    with pytest.raises(ModelFileError, match="leads out"):
        opened(copy).signature("ids")


@pytest.mark.parametrize(
    ("levels", "calls", "limit"), [(1, 0, "MAX_NESTING"), (40, 1, "MAX_NESTING"), (25, 2, "MAX_NODES")]
)
def test_functions_that_write_out_too_far(copy, opened, levels, calls, limit):
    def change(meta):
        call = next(
            x for x in meta.graph_def.node if x.name == meta.signature_def["ids"].outputs["ids"].name[:-2]
        )
        call.attr["extra"].func.name = "f0"
        for level in range(levels + 1):
            function = meta.graph_def.library.function.add(signature={"name": f"f{level}"})
            for i in range(calls * (level < levels) if calls else 1):
                node = function.node_def.add(name=f"call{i}", op="PartitionedCall")
                node.attr["f"].func.name = f"f{level + 1}" if calls else "f0"
                function.control_ret[node.name] = node.name

    edit(copy, change)
    with pytest.raises(ModelFileError, match=limit):
        opened(copy).signature("ids")


@pytest.mark.parametrize(
    "dtype",
    [
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "int8",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "bool",
        "complex64",
    ],
)
def test_constants(dtype):
    for values, shape in (([1], ()), ([3, 1], (2, 2)), ([0, 1, 2, 3], (2, 2))):
        tensor = tf.make_tensor_proto(np.array(values).astype(tf.as_dtype(dtype).as_numpy_dtype), shape=shape)
        expected = tf.make_ndarray(tensor).astype("float32" if dtype == "bfloat16" else dtype)
        np.testing.assert_array_equal(Constants("").read(tensor), expected, strict=True)


def test_constants_that_repeat_one_value(monkeypatch):
    assert Constants("").read(tf.make_tensor_proto(b"a\0", shape=(2,))).tolist() == [b"a\0"] * 2
    tensor = tf.make_tensor_proto(1.0)
    tensor.tensor_shape.dim.add(size=1 << 32)
    with pytest.raises(ModelFileError, match="MAX_INFLATED_BYTES"):
        Constants("").read(tensor)
    monkeypatch.setattr(limits, "MAX_INFLATED_BYTES", 100)
    constants, tensor = Constants(""), tf.make_tensor_proto(1.0, shape=(20,))
    constants.read(tensor)
    with pytest.raises(ModelFileError, match="MAX_INFLATED_BYTES"):
        constants.read(tensor)


def test_outputs_are_listed_as_tensorflow_defines_them():
    from tensorflow.python.framework import op_def_registry

    for op, outputs in OUTPUTS.items():
        defined = op_def_registry.get(op).output_arg
        assert outputs == [f"{x.name}*{x.number_attr or x.type_list_attr}".rstrip("*") for x in defined], op


def save_session(folder):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, words = v1.placeholder("float32", (None, 3, 4)), v1.placeholder("string", (None,))
        old = v1.get_variable("old", (4,), use_resource=False)
        new = v1.get_variable("new", (4,), use_resource=True)
        [part] = v1.get_variable("whole", (4,), partitioner=v1.fixed_size_partitioner(1))
        halves = tf.split(x, 2)
        y = (halves[0] * old + new) * part + halves[1]
        ids = tf.stack([table.lookup(words) for table in lookup_tables(folder.parent)])
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        signature = v1.saved_model.predict_signature_def
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {
                "serving_default": signature({"x": x, "words": words}, {"y": y, "ids": ids}),
                "inner": signature({"x": x, "half": halves[1]}, {"y": y}),
            },
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()
        return session.run([ids, y], {x: X, words: WORDS}), session.run([y], {x: X, halves[1]: -X[:1]})


def test_tensorflow_1(tmp_path, opened):
    default, inner = save_session(tmp_path / "model")
    saved = opened(tmp_path / "model")
    assert_same_arrays(run(saved.signature(), WORDS, X), default)
    assert_same_arrays(run(saved.signature("inner"), -X[:1], X), inner)


def test_keras_3_export(keras3, tmp_path, opened):
    layers = keras3.layers
    model = keras3.Sequential([keras3.Input((3, 4)), layers.BatchNormalization(), layers.GRU(2)])
    randomize(model).export(tmp_path, verbose=False)
    np.testing.assert_allclose(run(opened(tmp_path).signature(), X)[0], model(X), atol=1e-6)


def stored_weights(saved):
    model = keras_objects.read_keras_model(saved)

    def store(network):
        return layer_weights(saved.checkpoint, network, locate_layers(network, model.root, saved.label))

    return weights_of(model.config, store, model.version)


def test_keras_2_weights(keras2, tmp_path, opened):
    model = varied_model(keras2, shares=False)
    model.save(tmp_path, save_traces=False, signatures={})
    saved = opened(tmp_path)
    assert_same_arrays(stored_weights(saved), model.get_weights())
    assert keras_objects.weights_in_order(saved, saved.objects[0]) is None


def test_keras_2_custom_layers_and_metadata(keras2, tmp_path, opened):
    class Shift(keras2.layers.Layer):
        def build(self, shape):
            self.shift = self.add_weight("shift", shape[-1:])

        def call(self, x, training=False):
            return {"sum": x + self.shift + float(bool(training)), "same": x}

    x = keras2.Input((3, 4))
    model = randomize(keras2.Model(x, Shift(name="shift")(keras2.layers.Dense(4, trainable=False)(x))))
    model.save(tmp_path)
    saved = opened(tmp_path)
    found = keras_objects.read_keras_model(saved)
    network, _ = network_of(found.config, found.version)
    owner = locate_layers(network, found.root, saved.label)[network.layers[2]]
    assert found.metadata[owner]["name"] == "shift"
    listed = keras_objects.weights_in_order(saved, found.root)
    assert_same_arrays([variable.array.read() for variable in listed], model.get_weights())
    for called, expected in ((owner, model.layers[2](X)), (found.root, model(X))):
        [program] = saved.traces(called)
        assert list(program.outputs) == ["same", "sum"]
        np.testing.assert_allclose(run(program, X), tf.nest.flatten(expected), atol=1e-6)

    # Up to 2.5, saved_model.pb held the metadata.
    from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

    metadata = SavedMetadata.FromString((tmp_path / "keras_metadata.pb").read_bytes())
    cut_off = SavedMetadata(nodes=metadata.nodes[:1])
    (tmp_path / "keras_metadata.pb").write_bytes(cut_off.SerializeToString())
    with pytest.raises(ModelFileError, match=r"keras_metadata\.pb"):
        keras_objects.read_keras_model(opened(tmp_path))

    def change(meta):
        for node in metadata.nodes:
            meta.object_graph_def.nodes[node.node_id].user_object.metadata = node.metadata

    (tmp_path / "keras_metadata.pb").unlink()
    assert keras_objects.read_keras_model(opened(tmp_path)).config is None
    edit(tmp_path, change)
    assert keras_objects.read_keras_model(opened(tmp_path)).config == found.config


def test_keras_2_loses_the_wiring_of_a_layer_that_two_models_share(keras2, tmp_path, opened):
    shared, outer, inner = keras2.layers.Dense(2), keras2.Input((2,)), keras2.Input((2,))
    model = keras2.Model(outer, keras2.Model(inner, shared(inner))(shared(outer)))
    model.save(tmp_path, save_traces=False, signatures={})
    assert keras_objects.read_keras_model(opened(tmp_path)).config is None


def test_keras_2_input_that_only_a_normalization_gives_a_size(keras2, tmp_path, opened):
    normalization = keras2.layers.Normalization()
    normalization.build((None, 4))
    model = randomize(keras2.Sequential([keras2.Input((None,)), normalization]))
    model.save(tmp_path, save_traces=False, signatures={})
    assert_same_arrays(stored_weights(opened(tmp_path)), model.get_weights())


def test_keras_2_states(keras2, tmp_path, opened):
    model = keras2.Sequential(
        [keras2.layers.SimpleRNN(2, stateful=True, batch_input_shape=X.shape, unroll=True)]
    )
    state = model(X)
    model.save(tmp_path)
    saved = opened(tmp_path)
    states = keras_objects.recurrent_states(saved, saved.objects[0].find("layer-0"))
    assert_same_arrays([x.array.read() for x in states], [state])
    assert_same_arrays(stored_weights(saved), model.get_weights())


def test_keras_2_vocabularies(keras2, tmp_path, opened):
    layers = keras2.layers
    lookups = [
        layers.TextVectorization(),
        layers.StringLookup(num_oov_indices=2, mask_token="m"),
        layers.StringLookup(output_mode="multi_hot", mask_token="m"),
        layers.StringLookup(invert=True),
        layers.IntegerLookup(),
        layers.StringLookup(),
    ]
    for lookup, tokens in zip(lookups, [["b", "é"]] * 4 + [[7, -3], ["two\nlines"]], strict=True):
        lookup.set_vocabulary(tokens)
    text, ids = keras2.Input((1,), dtype="string"), keras2.Input((1,), dtype="int64")
    outputs = [lookup(x) for lookup, x in zip(lookups, [text, text, text, ids, ids, text], strict=True)]
    keras2.Model([text, ids], outputs).save(tmp_path, save_traces=False, signatures={})
    saved = opened(tmp_path)
    found = keras_objects.read_keras_model(saved)
    objects = locate_layers(network_of(found.config, found.version)[0], found.root, saved.label)
    assert {x.name: text.decode() for x, text in keras_objects.vocabularies(saved, objects).items()} == {
        lookup.name: "\n".join(map(str, lookup.get_vocabulary())) for lookup in lookups[:-1]
    }


def test_libraries_are_imported_only_to_read(module):
    code = """
import contextlib, pathlib, sys
from fastinfer.formats import tfjs
from fastinfer.formats.tensorflow import keras_objects, layer_objects, paths, saved_folder
assert not {"google.protobuf", "google_crc32c", "cramjam"} & set(sys.modules)
saved_folder.SavedFolder(pathlib.Path(sys.argv[1]), contextlib.ExitStack()).signature("ids")
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, module[0]], check=True)
