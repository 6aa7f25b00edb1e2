"""Nothing in a file runs, nothing outside it is read, and its appetite is bounded."""

import base64
import io
import json
import marshal
import pickle
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
from handmade import (
    BIAS,
    KERNEL,
    ONE_DENSE,
    assert_same_weights,
    entry,
    functional,
    input_entry,
    legacy_h5,
    members,
    network_of,
    sequential,
    unpacked,
    weights_h5,
    weights_of,
    zipped,
)

from fastinfer.errors import ModelFileError
from fastinfer.formats import FunctionName, limits, open_model

JSON = json.dumps(ONE_DENSE).encode()
KERNEL_PATHS = {legacy_h5: "model_weights/dense/dense/kernel:0", weights_h5: "layers/dense/vars/0"}


@pytest.fixture(params=KERNEL_PATHS)
def read_with_kernel(request):
    """Reads a file of each layout, in which `make(file, path)` has replaced the kernel."""

    def read(make):
        def edit(file):
            del file[KERNEL_PATHS[request.param]]
            make(file, KERNEL_PATHS[request.param])

        return weights_of(JSON, request.param(edit=edit))

    return read


@pytest.fixture
def outside(tmp_path):
    """A file that would give a perfectly good kernel, were it ever read."""
    path = tmp_path / "outside.h5"
    path.write_bytes(weights_h5())
    return str(path)


def test_lambda_bytecode_stays_data(tmp_path, monkeypatch):
    code = compile(f"open({str(tmp_path / 'ran')!r}, 'w')", "<lambda>", "eval")
    function = [base64.b64encode(marshal.dumps(code)).decode(), None, None]
    unmarshalled, loads = [], marshal.loads  # Python's own imports need it
    monkeypatch.setattr(marshal, "loads", lambda data: unmarshalled.append(bytes(data)) or loads(data))
    layer = network_of(sequential(entry("Lambda", "f", function=function, function_type="lambda"))).layers[-1]
    assert layer.config["function"] == function and base64.b64decode(function[0]) not in unmarshalled
    assert not (tmp_path / "ran").exists()


def test_modules_named_by_the_config_are_not_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Dense: pass\ndef relu(x): pass")
    monkeypatch.syspath_prepend(tmp_path)
    activation = {"module": "planted", "class_name": "function", "config": "relu"}
    config = sequential(
        entry("Dense", "a") | {"module": "planted"}, entry("Dense", "b", activation=activation)
    )
    _, first, second = network_of(config, "3.16.0").layers
    assert first.is_custom
    assert second.config["activation"] == FunctionName(None, "relu")
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    "marks",
    [
        {"module": "keras_cv.layers"},
        {"registered_name": "Mine>Dense"},
        {"module": None, "registered_name": "Dense"},
    ],
)
def test_a_custom_class_cannot_pass_for_a_built_in(marks):
    assert network_of(sequential(entry("Dense", "dense") | marks)).layers[-1].is_custom


def test_external_and_soft_links_are_refused(read_with_kernel, outside):
    for link in (h5py.ExternalLink(outside, "layers/dense/vars/0"), h5py.SoftLink("/vars")):
        with pytest.raises(ModelFileError, match="link"):
            read_with_kernel(lambda file, path, link=link: file.update({path: link}))


@pytest.mark.parametrize("path", ["model_weights", "model_weights/dense", "model_weights/dense/dense"])
def test_a_link_is_refused_at_every_step_of_a_path(path, tmp_path):
    (tmp_path / "other.h5").write_bytes(legacy_h5())

    def redirect(file):
        del file[path]
        file[path] = h5py.ExternalLink(str(tmp_path / "other.h5"), path)

    with pytest.raises(ModelFileError, match="link"):
        open_model(legacy_h5(edit=redirect))


def test_external_storage_is_refused(read_with_kernel, outside):
    with pytest.raises(ModelFileError, match="other files"):
        read_with_kernel(lambda file, path: file.create_dataset(path, (3, 3), "f4", external=outside))


def test_a_virtual_dataset_is_refused(read_with_kernel, outside):
    layout = h5py.VirtualLayout((3, 3), "f4")
    layout[:] = h5py.VirtualSource(outside, "layers/dense/vars/0", (3, 3))
    with pytest.raises(ModelFileError, match="other files"):
        read_with_kernel(lambda file, path: file.create_virtual_dataset(path, layout))


def test_only_built_in_filters_are_used(read_with_kernel):
    def compressed(**options):
        return lambda file, path: file.create_dataset(path, data=KERNEL, **options)

    assert_same_weights(read_with_kernel(compressed(compression="gzip", shuffle=True)), [KERNEL, BIAS])
    with pytest.raises(ModelFileError, match="plug-in"):
        read_with_kernel(compressed(compression=300, allow_unknown_filter=True))


@pytest.mark.parametrize(("number", "length"), [(0, 0), (1, 2**64 - 16)], ids=["free space", "wraps around"])
def test_a_heap_that_cannot_be_stepped_through_is_refused(number, length, tmp_path):
    with h5py.File(path := tmp_path / "model.h5", "w") as file:
        file.attrs["model_config"] = JSON.decode()
    data = bytearray(path.read_bytes())
    struct.pack_into("<H6xQ", data, data.index(b"GCOL") + 16, number, length)
    path.write_bytes(data)
    command = [
        sys.executable,
        "-m",
        "fastinfer",
        "inspect",
        path,
    ]  # apart, since a failure is an endless loop
    assert "a wrong length" in subprocess.run(command, capture_output=True, text=True, timeout=60).stderr


def test_unwritten_chunks_do_not_show_the_process_memory(read_with_kernel):
    def unwritten(file, path):
        file.create_dataset(path, (3, 3), "f", compression="gzip", fill_time="never")
        [np.full((3, 3), 123, "f") for _ in range(100)]  # NumPy hands freed buffers out again

    assert_same_weights(read_with_kernel(unwritten), [0 * KERNEL, BIAS])


def test_a_weight_may_look_like_a_heap(read_with_kernel):
    kernel = KERNEL.copy()
    kernel.reshape(-1).view("u1")[:16] = list(b"GCOL\x01" + b"\x01" * 11)
    weights = read_with_kernel(lambda file, path: file.create_dataset(path, data=kernel))
    assert_same_weights(weights, [kernel, BIAS])


def test_a_loop_of_groups_is_refused():
    with pytest.raises(ModelFileError, match="loop"):
        open_model(JSON, weights_h5(edit=lambda file: file.update({"layers/dense/again": file["layers"]})))


@pytest.mark.parametrize(
    ("options", "message"), [({}, "never written"), ({"compression": "gzip"}, "do not fit")]
)
def test_a_shape_bomb_is_refused_unread(read_with_kernel, options, message):
    with pytest.raises(ModelFileError, match=message):
        read_with_kernel(lambda file, path: file.create_dataset(path, (1 << 20, 1 << 20), "f4", **options))


def test_a_shape_bomb_is_not_detached():
    def add_bomb(file):
        file.create_dataset("layers/dense/vars/2", (1 << 20, 1 << 20), "f4", compression="gzip")

    with open_model(JSON, weights_h5(edit=add_bomb)) as saved:
        with pytest.raises(ModelFileError, match="MAX_WEIGHT_BYTES"):
            saved.detach()


def test_a_small_dataset_cannot_hide_a_huge_chunk(read_with_kernel):
    options = {"maxshape": (None, None), "chunks": (30_000, 30_000), "compression": "gzip"}
    with pytest.raises(ModelFileError, match="MAX_INFLATED_BYTES"):
        read_with_kernel(lambda file, path: file.create_dataset(path, (3, 3), "f4", **options))


# Reading a file builds no graph, so these are in tests/lowering/test_limits.py.
OF_THE_GRAPH = {"MAX_ACTIVATION_BYTES", "MAX_TABLE_ELEMENTS", "MAX_OPERATIONS", "MAX_KERNELS"}


@pytest.mark.parametrize(
    "limit", [x for x in dir(limits) if x.startswith("MAX_") and x not in OF_THE_GRAPH and "GRAPH" not in x]
)
def test_each_limit_is_enforced_and_named(limit, monkeypatch):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(ModelFileError, match=f"raise fastinfer.formats.limits.{limit}"):
        weights_of(zipped(members(), zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize("depth", [200, 200_000])
def test_deep_json_is_refused(depth):
    with pytest.raises(ModelFileError, match="nesting"):
        open_model(b"[" * depth + b"]" * depth)


def test_models_that_double_at_each_level_are_refused():
    model = entry("Dense", "inner")
    for _ in range(20):
        model["inbound_nodes"] = [[["x", 0, 0]], [["inner", 0, 0]]]
        model = functional(input_entry(), model, name="inner", outputs=[["inner", 1, 0]])
    with pytest.raises(ModelFileError, match="MAX_NODES"):
        network_of(model)


def test_sharing_cannot_nest_layers_without_end():
    def wrapper(number, inner):
        return entry("TimeDistributed", f"t{number}", layer=inner) | {"shared_object_id": number}

    layers = [wrapper(number, wrapper(number - 1, entry("Dense", "dense"))) for number in range(2000)]
    with pytest.raises(ModelFileError, match="MAX_NESTING"):
        network_of(sequential(*layers))


def test_a_long_chain_needs_no_recursion():
    names = ["x", *(f"relu_{i}" for i in range(5000))]
    backwards = [entry("ReLU", names[i], names[i - 1]) for i in range(5000, 0, -1)]
    network = network_of(functional(*backwards, input_entry(), outputs=[[names[-1], 0, 0]]))
    assert [call.layer.name for call in network.calls] == names


def test_a_zip_member_is_not_inflated_past_its_declared_size():
    data = bytearray(zipped({"config.json": b" " * (32 << 20)}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 10)  # the size in the central directory
    with pytest.raises(ModelFileError, match="damaged"):
        open_model(bytes(data))


def test_compression_that_cannot_be_bounded_is_refused():
    with pytest.raises(ModelFileError, match="other than deflate"):
        open_model(zipped(members(), zipfile.ZIP_BZIP2))


def test_duplicate_members_are_refused():
    buffer = io.BytesIO(zipped(members()))
    with zipfile.ZipFile(buffer, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("config.json", "{}")
    with pytest.raises(ModelFileError, match="same name"):
        open_model(buffer)


def test_nothing_is_extracted(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    strays = {"../escaped": b"", "assets/../../vocabulary.txt": b""}
    assert_same_weights(weights_of(zipped(members() | strays)), [KERNEL, BIAS])
    assert list(tmp_path.rglob("*")) == [tmp_path / "here"]


def test_shards_stay_inside_their_folder(tmp_path, outside):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "link.h5").symlink_to(outside)
    for name in ("../outside.h5", outside, "link.h5"):
        (folder / "m.weights.json").write_text(json.dumps({"weight_map": {"/layers/dense/vars": [name]}}))
        with pytest.raises(ModelFileError, match="leads out"):
            open_model(JSON, folder / "m.weights.json")


@pytest.mark.parametrize("name", ["model.weights.h5", "assets/layers/dense/vocabulary.txt"])
def test_the_members_of_a_folder_stay_inside_it(name, tmp_path, outside):
    folder = unpacked(members() | {name: b""}, tmp_path / "model")
    (folder / name).unlink()
    (folder / name).symlink_to(outside)
    with pytest.raises(ModelFileError, match="leads out"):
        open_model(folder)


def test_a_vocabulary_path_is_not_opened(tmp_path):
    (tmp_path / "words.txt").write_text("private")
    config = sequential(
        input_entry(), entry("StringLookup", "lookup", vocabulary=str(tmp_path / "words.txt"))
    )
    with open_model(zipped(members(config, weights_h5({})))) as saved:
        lookup = saved.network.layers[-1]
        assert saved.read_vocabulary(lookup) is None
        assert lookup.config["vocabulary"] == str(tmp_path / "words.txt")


def test_pickles_are_never_loaded(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    def add_pickle(file):
        file.attrs["_model_config_pickled"] = np.void(pickle.dumps(Marker()))

    npz = io.BytesIO()
    np.savez(npz, layers=np.array(Marker()))
    with pytest.raises(ModelFileError, match="pickled"):
        open_model(zipped({"config.json": JSON, "model.weights.npz": npz.getvalue()}))
    assert_same_weights(weights_of(legacy_h5(edit=add_pickle)), [KERNEL, BIAS])
    assert not (tmp_path / "unpickled").exists()
