"""Checkpoints that TensorFlow and both generations of Keras wrote."""

import json
import shutil
import struct
from contextlib import ExitStack

import cramjam
import numpy as np
import pytest
from formats.saved_models.support import assert_same_arrays, network_of, randomize, varied_model, weights_of

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats import limits
from fastinfer.formats.files import open_file
from fastinfer.formats.tensorflow.checkpoint import Checkpoint
from fastinfer.formats.tensorflow.layer_objects import checkpoint_weights
from fastinfer.formats.tensorflow.paths import find_checkpoint
from fastinfer.formats.tensorflow.sorted_table import MAGIC, checksum, read_table

tf = pytest.importorskip("tensorflow")
SHARD = "c.data-00000-of-00001"


def save(folder, **tensors):
    names, values = list(tensors), list(tensors.values())
    tf.raw_ops.SaveV2(
        prefix=str(folder / "c"), tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
    )


def read(folder):
    with ExitStack() as closer:
        checkpoint = Checkpoint(folder, "c", closer)
        return {name: checkpoint.array(name).read() for name in checkpoint.names()}


def restored(model, folder):
    with ExitStack() as closer:
        checkpoint = Checkpoint(folder, "c", closer)
        return weights_of(
            json.loads(model.to_json()), lambda network: checkpoint_weights(checkpoint, network)
        )


def dense_model(keras, *units):
    return randomize(keras.Sequential([keras.Input((3,)), *map(keras.layers.Dense, units)]))


def test_every_dtype(tmp_path):
    names = "float16 float32 float64 int8 uint8 int16 uint16 int32 uint32 int64 uint64 bool complex64"
    arrays = {name: np.arange(6).reshape(2, 3).astype(name) for name in names.split()}
    arrays |= {"scalar": np.float32(2), "empty": np.zeros((0, 3), "float32")}
    arrays["text"] = np.array([[b"", b"\xff\0"], [b"x" * 300, b"a"]], object)
    save(tmp_path, **arrays, short=tf.constant([1.5, -3], tf.bfloat16), one=tf.constant(2, tf.bfloat16))
    found = read(tmp_path)
    for name, array in (arrays | {"short": np.float32([1.5, -3]), "one": np.float32(2)}).items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_an_index_of_several_blocks(tmp_path):
    save(tmp_path, **{f"{i:04}{'x' * 300}": np.int32(i) for i in range(1200)})
    assert (tmp_path / "c.index").stat().st_size > 1 << 18
    assert [int(x) for x in read(tmp_path).values()] == list(range(1200))


def test_several_shards(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        save(tmp_path / name, **{name: np.float32([ord(name)])})
    parts = [str(tmp_path / name / "c") for name in "ab"]
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=str(tmp_path / "c"))
    assert read(tmp_path) == {"a": [97], "b": [98]}
    (tmp_path / "c.data-00001-of-00002").unlink()
    with pytest.raises(ModelFileError, match=r"data-00001-of-00002' is missing"):
        read(tmp_path)


def snappy_table(entries):
    """All sizes must be below 128, so that each varint is a byte."""

    def block(pairs):
        plain = b"".join(bytes([0, len(key), len(value)]) + key + value for key, value in pairs)
        stored = bytes(cramjam.snappy.compress_raw(plain + struct.pack("<II", 0, 1))) + b"\1"
        handle = bytes([len(data), len(stored) - 1])
        data.extend(stored + struct.pack("<I", checksum(stored)))
        return handle

    data = bytearray()
    handle = block(entries.items())
    handles = block([]) + block([(b"\xff", handle)])
    return bytes(data) + handles.ljust(40, b"\0") + MAGIC


def test_snappy_blocks(tmp_path, monkeypatch):
    name = "w" * 100
    save(tmp_path, **{name: np.float32([1, 2])})
    with ExitStack() as closer:
        entries = read_table(open_file(tmp_path / "c.index", closer))
    (tmp_path / "c.index").write_bytes(snappy_table(entries))
    assert (
        read(tmp_path)[name].tolist() == tf.train.load_variable(str(tmp_path / "c"), name).tolist() == [1, 2]
    )
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 200)
    with pytest.raises(ModelFileError, match=r"inflated size.*MAX_TEXT_BYTES"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["c.index", SHARD])
def test_damage_names_the_file(tmp_path, name):
    save(tmp_path, numbers=np.float32([1, 2]), text=np.array([b"ab", b"c"], object))
    whole = (tmp_path / name).read_bytes()
    checked = range(len(whole) - 48 * (name == "c.index"))  # the footer has padding
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in checked]
    for data in [*flipped, *(whole[:i] for i in range(len(whole)))]:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(ModelFileError, match=f"^Cannot load '[^']*{name}'"):
            read(tmp_path)
    (tmp_path / name).write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelFileError, match="git lfs pull"):
        read(tmp_path)


def test_a_variable_in_slices_is_refused(tmp_path):
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "c"), tensor_names=["w"], shape_and_slices=["4 0,2"], tensors=[[1.0, 2.0]]
    )
    with ExitStack() as closer, pytest.raises(UnsupportedError, match="slices"):
        Checkpoint(tmp_path, "c", closer).array("w")


def test_every_way_to_name_a_checkpoint(tmp_path):
    old, new = tmp_path / "old", tmp_path / "né w"
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=tf.Variable(1.0)), old, 3, checkpoint_name="é")
    manager.save(), manager.save()
    shutil.copytree(old, new)
    for name in ("", "checkpoint", "é-2", "é-2.index", "é-2.data-00000-of-00001"):
        assert find_checkpoint(new / name) == new / "é-2"
    (new / "checkpoint").write_text('model_checkpoint_path: "C:\\\\runs\\\\é-1"\r\n', "utf-8")
    assert find_checkpoint(new) == new / "é-1"
    (new / "checkpoint").unlink()
    with pytest.raises(ModelFileError, match=r"several checkpoints.*é-1.*é-2"):
        find_checkpoint(new)
    assert find_checkpoint(tmp_path) is find_checkpoint(new / "other") is None


def test_a_shard_outside_the_folder_is_not_opened(tmp_path):
    (folder := tmp_path / "model").mkdir()
    save(folder, w=np.float32(1))
    (folder / SHARD).symlink_to((folder / SHARD).rename(tmp_path / "elsewhere"))
    with pytest.raises(ModelFileError, match="leads out"):
        read(folder)


def test_weights_of_every_kind_of_layer(keras, tmp_path):
    model = varied_model(keras)
    tf.train.Checkpoint(step=tf.Variable(1), net=model).write(str(tmp_path / "c"))
    assert_same_arrays(restored(model, tmp_path), model.get_weights())


def test_save_weights_after_training(keras2, tmp_path):
    layers = keras2.layers
    cells = [layers.LSTMCell(2), layers.GRUCell(2)]
    model = keras2.Sequential(
        [
            layers.Embedding(5, 2, batch_input_shape=(1, 3)),
            layers.SimpleRNN(2, stateful=True, return_sequences=True),
            layers.RNN(cells),
        ]
    )
    model.compile("adam", "mse", ["mae"], run_eagerly=True)
    model.train_on_batch(np.ones((1, 3)), np.ones((1, 2)))
    model.save_weights(str(tmp_path / "c"))
    assert_same_arrays(restored(model, tmp_path), model.get_weights())


@pytest.mark.parametrize(
    ("units", "message"),
    [((4, 2, 2), "saved from this architecture"), ((4,), "has 1 layers"), ((4, 3), "do not fit")],
)
def test_another_architecture_is_refused(keras, tmp_path, units, message):
    tf.train.Checkpoint(model=dense_model(keras, 4, 2)).write(str(tmp_path / "c"))
    with pytest.raises(ModelFileError, match=message):
        restored(dense_model(keras, *units), tmp_path)


def test_a_weight_too_many_or_too_few(keras, tmp_path):
    plain = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, use_bias=False)])
    biased = dense_model(keras, 2)
    for saved, other, message in ((plain, biased, "has no 'bias'"), (biased, plain, "left over")):
        tf.train.Checkpoint(model=saved).write(str(tmp_path / "c"))
        with pytest.raises(ModelFileError, match=message):
            restored(other, tmp_path)


def test_one_of_several_models(keras, tmp_path):
    small, large, twin = dense_model(keras, 2), dense_model(keras, 2, 2, 2), dense_model(keras, 2)
    tf.train.Checkpoint(small=small, large=large, twin=twin).write(str(tmp_path / "c"))
    assert_same_arrays(restored(large, tmp_path), large.get_weights())
    with pytest.raises(ModelFileError, match="'small', 'twin'"):
        restored(small, tmp_path)


def test_forgotten_layers_need_no_account(keras, tmp_path):
    model = dense_model(keras, 4, 2)
    tf.train.Checkpoint(model).write(str(tmp_path / "c"))
    network, _ = network_of(json.loads(model.to_json()))
    with ExitStack() as closer:
        store = checkpoint_weights(Checkpoint(tmp_path, "c", closer), network)
    assert store.found_for(network.layers[2]) == [("", (4, 2), ""), ("", (2,), "")]
    store.forget(network.layers[2:])
    assert [array.shape for array in store.arrays()] == [(3, 4), (4,)]
