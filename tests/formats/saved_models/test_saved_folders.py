"""What a SavedModel's folder holds, and folders that are damaged or ask too much."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from formats.saved_models.support import WORDS, assert_signature_agrees, edit, save_module
from reference import normal

import fastinfer
from fastinfer.errors import InputError, ModelFileError
from fastinfer.formats import limits
from fastinfer.formats.tensorflow.op_outputs import OUTPUTS
from fastinfer.formats.tensorflow.paths import find_saved_model
from fastinfer.formats.tensorflow.tensors import Constants

tf = pytest.importorskip("tensorflow")


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return save_module(tmp_path_factory.mktemp("module") / "model")


@pytest.fixture
def copy(module, tmp_path):
    return shutil.copytree(module, tmp_path / "copy")


def test_each_signature(module):
    assert_signature_agrees(module, {"x": normal(2, 3, 4), "n": np.int32(2)}, signature="numbers")
    assert_signature_agrees(module, {"words": WORDS}, signature="ids")


@pytest.mark.parametrize("limit", ["MAX_GRAPH_BYTES", "MAX_GRAPH_OBJECTS", "MAX_NODES", "MAX_WEIGHT_BYTES"])
def test_each_limit_is_enforced_and_named(module, limit, monkeypatch):
    monkeypatch.setattr(limits, limit, 10)
    with pytest.raises(ModelFileError, match=f"raise fastinfer.formats.limits.{limit}"):
        fastinfer.load(module, signature="numbers")


def test_a_declared_shape_is_held_to_the_limits(copy):
    def change(meta):
        meta.signature_def["numbers"].inputs["x"].tensor_shape.dim[1].size = 3 << 40

    edit(copy, change)
    with pytest.raises(ModelFileError, match="MAX_ACTIVATION_BYTES"):
        fastinfer.load(copy, signature="numbers")


def test_messages_list_the_choices(module, tmp_path):
    with pytest.raises(InputError, match=r"no signature 'serving_default'.*'ids', 'numbers'\."):
        fastinfer.load(module)
    assert find_saved_model(tmp_path) is None
    for version in ("10", "9"):
        shutil.copytree(module, tmp_path / version)
    assert (
        find_saved_model(tmp_path / "9") == find_saved_model(tmp_path / "9/saved_model.pb") == tmp_path / "9"
    )
    with pytest.raises(ModelFileError, match=r"numbered versions.*9', '.*10'"):
        fastinfer.load(tmp_path)
    (tmp_path / "9").rename(tmp_path / "best")
    with pytest.raises(ModelFileError, match=r"holds SavedModels.*10', '.*best'"):
        fastinfer.load(tmp_path)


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
def test_a_half_copied_folder_names_the_file(copy, name, kept):
    data = (copy / name).read_bytes()
    (copy / name).unlink()
    if kept is not None:
        (copy / name).write_bytes(data[: int(kept * len(data))])
    with pytest.raises(ModelFileError, match=name):
        fastinfer.load(copy, signature="ids")


def test_variables_of_another_model(copy, tmp_path):
    save_module(tmp_path / "wider", width=5)
    shutil.copytree(tmp_path / "wider/variables", copy / "variables", dirs_exist_ok=True)
    with pytest.raises(ModelFileError, match=r"variables.index' was not saved together.*\(5,\)"):
        fastinfer.load(copy, signature="numbers")
    tf.train.Checkpoint(other=tf.Variable([1.0] * 4)).write(str(copy / "variables/variables"))
    with pytest.raises(ModelFileError, match=r"variables.index' was not saved together.*'other'"):
        fastinfer.load(copy, signature="numbers")


def test_an_asset_outside_the_folder_is_not_opened(copy):
    (copy.parent / "outside.txt").write_text("a\n")

    def change(meta):
        for asset in meta.asset_file_def:
            asset.filename = "../../outside.txt"

    edit(copy, change)
    with pytest.raises(ModelFileError, match="leads out"):
        fastinfer.load(copy, signature="ids")


@pytest.mark.parametrize(
    ("levels", "calls", "limit"), [(1, 0, "MAX_NESTING"), (40, 1, "MAX_NESTING"), (25, 2, "MAX_NODES")]
)
def test_functions_that_write_out_too_far(copy, levels, calls, limit):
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
        fastinfer.load(copy, signature="ids")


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


def test_libraries_are_imported_only_to_read(module):
    code = """
import sys, fastinfer.api.readings, fastinfer.formats.tfjs
assert not {"google.protobuf", "google_crc32c", "cramjam"} & set(sys.modules)
fastinfer.load(sys.argv[1], signature="ids")
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, module], check=True)
