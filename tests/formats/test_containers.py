"""The ways of handing over a model, and what is said when it is no model or its weights do not fit."""

import gzip
import io
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from handmade import (
    BIAS,
    DENSE_GROUPS,
    DENSE_PATHS,
    KERNEL,
    ONE_DENSE,
    assert_same_weights,
    entry,
    input_entry,
    legacy_h5,
    members,
    needs_of,
    sequential,
    unpacked,
    weights_h5,
    weights_of,
    zipped,
)

from fastinfer.errors import InputError, ModelFileError
from fastinfer.formats import Needs, WeightSpec, open_model
from fastinfer.util.nest import flatten, map_structure

JSON = json.dumps(ONE_DENSE).encode()
WHOLE_MODELS = {
    "hdf5": legacy_h5(),
    "zip": zipped(members()),
    "deflated": zipped(members(), zipfile.ZIP_DEFLATED),
}


class Pipe:
    def __init__(self, data):
        self.read = io.BytesIO(data).read


class Trickle(io.RawIOBase):
    """A raw file may give fewer bytes than it is asked for."""

    def __init__(self, data):
        self.file = io.BytesIO(data)
        self.seek, self.seekable = self.file.seek, self.file.seekable

    def readinto(self, buffer):
        return self.file.readinto(memoryview(buffer)[:7])


@pytest.mark.parametrize("in_place_bytes", [0, 16 << 20])
def test_a_flipped_bit_fails_the_checksum_of_a_member_of_any_size(in_place_bytes, monkeypatch):
    monkeypatch.setattr("fastinfer.formats.keras.archive._IN_PLACE_BYTES", in_place_bytes)
    data = bytearray(WHOLE_MODELS["zip"])
    data[data.index(KERNEL.tobytes())] ^= 1
    with pytest.raises(ModelFileError, match="CRC"):
        weights_of(data)


@pytest.mark.parametrize("kind", WHOLE_MODELS)
def test_paths_bytes_and_files_are_told_apart_by_content(kind, tmp_path):
    data, path = WHOLE_MODELS[kind], tmp_path / "misleading.json"
    path.write_bytes(data)
    with path.open("rb") as file:
        file.read(5)
        for source in (path, str(path), data, bytearray(data), file, Pipe(data), Trickle(data)):
            assert_same_weights(weights_of(source), [KERNEL, BIAS])
        assert not file.closed


def test_a_folder(tmp_path):
    assert_same_weights(weights_of(unpacked(members(), tmp_path)), [KERNEL, BIAS])


@pytest.mark.parametrize(
    "config",
    [
        JSON,
        b"\xef\xbb\xbf\n" + JSON,
        json.dumps(JSON.decode()).encode(),
        json.dumps(ONE_DENSE["config"]).encode(),
    ],
    ids=["plain", "byte order mark", "encoded twice", "bare"],
)
def test_json_takes_its_weights_from_any_container(config):
    for weights in (legacy_h5(None), weights_h5(), *WHOLE_MODELS.values()):
        assert_same_weights(weights_of(config, weights), [KERNEL, BIAS])


@pytest.mark.parametrize("kind", WHOLE_MODELS)
def test_weights_replace_a_files_own(kind):
    other = weights_h5({path: -array for path, array in DENSE_PATHS.items()})
    assert_same_weights(weights_of(WHOLE_MODELS[kind], other), [-KERNEL, -BIAS])


@pytest.mark.parametrize("dtype", [">f4", "<f2", ">f8", ">i8"])
def test_arrays_keep_their_dtype_in_native_byte_order(dtype):
    weights = weights_h5({path: array.astype(dtype) for path, array in DENSE_PATHS.items()})
    native = np.dtype(dtype).newbyteorder("=")
    assert_same_weights(weights_of(JSON, weights), [KERNEL.astype(native), BIAS.astype(native)])


def test_a_large_zip_member_is_read_in_place(tmp_path):
    table = np.arange(6 << 20, dtype="float32")
    path = tmp_path / "large.keras"
    path.write_bytes(zipped(members(weights=weights_h5({"layers/dense/vars/0": table}))))
    tracemalloc.start()
    try:
        with open_model(path) as saved:
            needs = {saved.network.layers[1]: Needs([WeightSpec("table", table.shape)])}
            got = saved.read_weights(needs).values()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same_weights(got, [table])
    assert peak < 1.2 * table.nbytes


@pytest.mark.parametrize("kind", WHOLE_MODELS)
def test_weights_outlive_the_file_only_if_detached(kind):
    with open_model(WHOLE_MODELS[kind]) as closed, open_model(WHOLE_MODELS[kind]) as detached:
        detached.detach()
    for array in detached.read_weights(needs_of(detached)).values():
        array[...] = 0
    assert_same_weights(detached.read_weights(needs_of(detached)).values(), [KERNEL, BIAS])
    with pytest.raises(ValueError, match="closed"):
        closed.read_weights(needs_of(closed))


ACCIDENTS = {
    "it is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "HTML": b"\n\n<!DOCTYPE html>\n<html></html>",
    "HDF5 data is cut off": legacy_h5()[:-100],
    "zip archive is cut off": zipped(members())[:-100],
    "JSON is cut off": JSON[:-10],
    "only weights, as": legacy_h5(None),
    "only weights.*to_json": weights_h5(),
    "only an architecture.*weights=": JSON,
    "not a Keras architecture": b'{"learning_rate": 0.1}',
    "no weightsManifest": b'{"modelTopology": {}}',
    "TensorFlow Lite": b"\x1c\0\0\0TFL3\x14\0",
    "ONNX": b"\x08\x08\x12\x07tf2onnx",
    "SavedModel": zipped({"model/saved_model.pb": b""}),
    "pickle": pickle.dumps({}, protocol=4),
    "gzip": gzip.compress(JSON, mtime=0),
    "YAML": b"backend: tensorflow\nclass_name: Model\n",
    "no config.json": zipped({"data.pkl": b""}),
    "model.weights.h5 is missing": zipped({"config.json": JSON}),
    "not one that Keras wrote": weights_h5({"images": BIAS}, edit=lambda file: file.pop("vars")),
    "starts with b'hello'": b"hello",
}


@pytest.mark.parametrize("message", ACCIDENTS)
def test_an_accident_is_named(message):
    with pytest.raises(ModelFileError, match=message):
        open_model(ACCIDENTS[message])


def test_accidents_with_folders(tmp_path):
    with pytest.raises(ModelFileError, match=r"saved_model\.pb.*empty"):
        open_model(unpacked({"saved_model.pb": b""}, tmp_path / "saved"))
    with pytest.raises(ModelFileError, match=r"model\.weights\.h5.*git lfs pull"):
        open_model(unpacked(members(weights=ACCIDENTS["git lfs pull"]), tmp_path / "cloned"))


def test_a_missing_file_is_both_kinds_of_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.keras") as caught:
        open_model(tmp_path / "absent.keras")
    assert isinstance(caught.value, ModelFileError)


@pytest.mark.parametrize("source", [None, 3, io.StringIO("{}")])
def test_a_source_of_the_wrong_type(source):
    with pytest.raises(InputError, match="path, bytes or a file"):
        open_model(source)


def test_a_flipped_bit_in_a_zip_is_noticed():
    damaged = zipped(members()).replace(BIAS.tobytes(), (-BIAS).tobytes())
    with pytest.raises(ModelFileError, match="CRC"):
        open_model(damaged)


MISFITS = [
    (legacy_h5(None, {}), r"'dense' \(Dense\) are missing"),
    (legacy_h5(None, {"dense": {"kernel": KERNEL}}), r"'dense'.*bias \(3,\), and the file has \(3, 3\)\."),
    (legacy_h5(None, {"dense": {"kernel": KERNEL[:2], "bias": BIAS}}), r"'dense'.*has \(2, 3\), \(3,\)"),
    (
        legacy_h5(None, {"dense": {"kernel": KERNEL, "bias": BIAS, "lora": BIAS}}),
        "'lora'.*'dense'.*left over",
    ),
    (legacy_h5(None, DENSE_GROUPS | {"head": {"kernel": KERNEL}}), "'head' is left over"),
    (weights_h5({}), "'dense'.*the file has none"),
    (weights_h5(DENSE_PATHS | {"layers/dense/vars/2": BIAS}), "do not fit layer 'dense'"),
    (weights_h5(DENSE_PATHS | {"layers/dense/gate/vars/0": BIAS}), "gate.*'dense'.*left over"),
    (weights_h5(DENSE_PATHS | {"layers/dense_1/vars/0": BIAS}), "dense_1.*left over"),
    (weights_h5(DENSE_PATHS | {"layers/dense/vars/1": np.array([b"a"] * 3)}), "'dense'.*not numbers"),
]


@pytest.mark.parametrize(("weights", "message"), MISFITS, ids=range(len(MISFITS)))
def test_weights_that_do_not_fit_name_the_layer(weights, message):
    with pytest.raises(ModelFileError, match=message):
        weights_of(JSON, weights)


def test_statistics_in_the_place_of_parameters_are_refused():
    nested = sequential(entry("BatchNormalization", "a"), entry("BatchNormalization", "b"), name="nested")
    roles = ("gamma", "beta", "moving_mean", "moving_variance")
    groups = {"nested": {f"{old_name}/{role}:0": BIAS for old_name in "pq" for role in roles}}
    with pytest.raises(ModelFileError, match="frozen"):
        weights_of(legacy_h5(sequential(input_entry(), nested), groups))


def test_structures_go_by_sorted_key_and_keep_their_form():
    structure, visited = {"b": [1, (2, None)], "a": 3}, []
    mapped = map_structure(lambda leaf: visited.append(leaf) or str(leaf), structure)
    assert visited == flatten(structure) == [3, 1, 2, None]
    assert list(mapped.items()) == [("b", ["1", ("2", "None")]), ("a", "3")]
