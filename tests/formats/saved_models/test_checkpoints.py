"""Checkpoints that TensorFlow and both generations of Keras wrote."""

import shutil
import struct
import textwrap
from contextlib import ExitStack

import cramjam
import numpy as np
import pytest
from formats.saved_models.support import assert_same_arrays, randomize, varied_model
from reference import assert_close, normal

import fastinfer
from fastinfer.errors import ModelFileError
from fastinfer.formats import limits
from fastinfer.formats.files import open_file
from fastinfer.formats.tensorflow.checkpoint import Checkpoint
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
    return fastinfer.load(model.to_json().encode(), weights=folder / "c").get_weights()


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


def save_slices(folder, whole, *boxes):
    texts = [":".join(f"{x.start},{x.stop - x.start}" if x.stop else "-" for x in box) for box in boxes]
    tf.raw_ops.SaveV2(
        prefix=str(folder / "c"),
        tensor_names=["w"] * len(boxes),
        shape_and_slices=[" ".join([*map(str, whole.shape), text]) for text in texts],
        tensors=[whole[box] for box in boxes],
    )


def test_a_variable_in_slices(tmp_path):
    whole, at = normal(9000, 3), np.s_
    save_slices(tmp_path, whole, at[8200:9000, :], at[0:63, :], at[63:8200, 0:1], at[63:8200, 1:3])
    np.testing.assert_array_equal(read(tmp_path)["w"], whole, strict=True)
    for boxes in ([at[0:63, :]], [at[0:4500, :], at[4000:8500, :]]):
        save_slices(tmp_path, whole, *boxes)
        with pytest.raises(ModelFileError, match=r"c\.index.*do not make a whole"):
            read(tmp_path)


def test_a_sharding_policy_and_every_spelling_of_the_path(keras, tmp_path):
    model, policy = dense_model(keras, 50, 2), tf.train.experimental.MaxShardSizePolicy(300)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(model=model).save(tmp_path / "c", options)
    assert len(list(tmp_path.glob("*.data-*"))) > 3
    for name in ("", "c-1", "c-1.index"):
        fast = fastinfer.load(model.to_json().encode(), weights=tmp_path / name)
        assert_close(fast.predict(normal(2, 3)), model(normal(2, 3)).numpy())


def test_a_prefix_that_is_also_a_folder(keras2, tmp_path):
    inside, beside = dense_model(keras2, 2), keras2.Sequential([keras2.layers.Dense(2, input_shape=(3,))])
    inside.save_weights(f"{tmp_path}/c/")
    assert_same_arrays(restored(inside, tmp_path), inside.get_weights())
    beside.save_weights(f"{tmp_path}/c")
    assert_same_arrays(restored(inside, tmp_path), beside.get_weights())


def test_with_the_real_class_of_a_custom_layer(keras2, tmp_path):
    class Doubled(keras2.layers.Dense):
        def call(self, x):
            return 2 * super().call(x)

    (model := randomize(keras2.Sequential([keras2.Input((3,)), Doubled(2)]))).save_weights(f"{tmp_path}/c")
    fast = fastinfer.load(model.to_json().encode(), weights=tmp_path, custom_objects={"Doubled": Doubled})
    assert_close(fast.predict(normal(2, 3)), model(normal(2, 3)).numpy())


def test_the_two_lines_for_weights_that_come_alone(keras2, tmp_path):
    trained = dense_model(keras2, 2)
    for written, given in (("c", "c.index"), ("folder/", "folder"), ("w.h5", "w.h5")):
        trained.save_weights(f"{tmp_path}/{written}")
        with pytest.raises(ModelFileError, match="only weights") as caught:
            fastinfer.load(tmp_path / given)
        model = keras2.models.clone_model(trained)
        exec(
            textwrap.dedent(str(caught.value).partition("\n")[2]),
            names := {"model": model, "fastinfer": fastinfer},
        )
        assert_same_arrays(names["fast"].get_weights(), trained.get_weights())


def test_every_way_to_name_a_checkpoint(tmp_path):
    old, new = tmp_path / "old", tmp_path / "né w"
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=tf.Variable(1.0)), old, 3, checkpoint_name="é")
    manager.save(), manager.save()
    shutil.copytree(old, new)
    for name in ("", "checkpoint", "é-2", "é-2.index", "é-2.data-00000-of-00001"):
        assert find_checkpoint(new / name) == str(new / "é-2")
    (new / "checkpoint").write_text('model_checkpoint_path: "C:\\\\runs\\\\é-1"\r\n', "utf-8")
    assert find_checkpoint(new) == str(new / "é-1")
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


def test_outputs_need_no_account_of_a_later_layer(keras, tmp_path):
    class Custom(keras.layers.Dense):
        pass

    model = keras.Sequential([keras.Input((3,)), first := keras.layers.Dense(4), Custom(2)])
    tf.train.Checkpoint(randomize(model)).write(str(tmp_path / "c"))
    fast = fastinfer.load(model.to_json().encode(), weights=tmp_path / "c", outputs=[first.name])
    assert_same_arrays(fast.get_weights(), first.get_weights())
