"""A real server on folders that TensorFlow Serving would serve."""

import shutil

import grpc
import numpy as np
import pytest
from google.protobuf import json_format
from reference import assert_close, keras_result, normal, randomize
from served import NO_PROXY, grpc_predict, serving

from fastinfer.serve import warm_up
from fastinfer.serve.repository import Repository
from fastinfer.serve.settings import Loading, ModelSource, Settings

tf = pytest.importorskip("tensorflow")

X = normal(3, 2)


class Module(tf.Module):
    def __init__(self):
        self.scale, self.other = tf.Variable([2.0, 3.0]), tf.Variable([5.0, 7.0])

    def signatures(self):
        def traced(function, **shapes):
            specs = [tf.TensorSpec(shape, name=name) for name, shape in shapes.items()]
            return tf.function(function, specs, autograph=False)

        rows, product = (None, 2), tf.function(lambda x, factors: x * factors, autograph=False)
        return {
            "serving_default": traced(lambda x: {"y": product(x, self.scale)}, x=rows),
            "other": traced(lambda x: {"y": product(x, self.other)}, x=rows),
            "heated": traced(lambda x, heat: {"y": x / heat, "total": tf.reduce_sum(x)}, x=rows, heat=()),
            "ranked": traced(lambda query, items: {"y": query @ tf.transpose(items)}, query=rows, items=rows),
            "any_rank": traced(lambda x: {"y": x + 1}, x=None),
            "python": traced(lambda x: {"y": tf.numpy_function(abs, [x], tf.float32)}, x=rows),
        }


def record_warm_up(folder, *requests):
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    (folder / "assets.extra").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / warm_up.FILE)) as writer:
        for signature, inputs in requests:
            tensors = {name: tf.make_tensor_proto(x) for name, x in inputs.items()}
            request = {"model_spec": {"signature_name": signature}, "inputs": tensors}
            writer.write(PredictionLog(predict_log={"request": request}).SerializeToString())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("models"), Module()
    tf.saved_model.save(module, str(folder / "module/1"), module.signatures())
    record_warm_up(folder / "module/1", ("ranked", {"query": X[:1], "items": X}), ("any_rank", {"x": X[0]}))
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    results = {}
    for name in ("keras", "tf_keras"):
        keras = pytest.importorskip(name)
        model = randomize(
            keras.Sequential([keras.Input((2,), name="Row"), keras.layers.Dense(3, name="head")])
        )
        (model.export if name == "keras" else model.save)(str(folder / name / "7"))
        results[name] = keras_result(model, X)
    return results


@pytest.fixture(scope="module")
def server(folder, expected):
    configs = [f"config {{ name: '{path.name}' base_path: '{path}' }}" for path in folder.iterdir()]
    (folder / "config").write_text(f"model_config_list {{ {' '.join(configs)} }}")
    with serving(folder, f"--model_config_file={folder / 'config'}") as started:
        yield started
    assert "Traceback" not in started.log.read_text()


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", NO_PROXY) as opened:
        yield opened


@pytest.mark.parametrize(("name", "output"), [("keras", "output_0"), ("tf_keras", "head")])
def test_keras_exports(server, channel, expected, name, output):
    for rows in (X.tolist(), [{"Row": row} for row in X.tolist()]):
        assert_close(np.float32(server.predict(name, {"instances": rows})[1]["predictions"]), expected[name])
    reply = grpc_predict(channel, name, {"Row": X})
    assert_close(tf.make_ndarray(reply.outputs[output]), expected[name])
    assert reply.model_spec.version.value == 7


@pytest.mark.parametrize("version", ["keras/7", "tf_keras/7", "module/1"])
def test_metadata_is_the_folders_own(server, channel, folder, version):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
    from tensorflow_serving.apis import get_model_metadata_pb2 as messages
    from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

    (graph,) = SavedModel.FromString((folder / version / "saved_model.pb").read_bytes()).meta_graphs
    real, name = messages.SignatureDefMap(signature_def=graph.signature_def), version.split("/")[0]
    as_json = json_format.MessageToDict(real, True, preserving_proto_field_name=True)
    assert server.get(f"/v1/models/{name}/metadata")[1]["metadata"] == {"signature_def": as_json}
    request = messages.GetModelMetadataRequest(model_spec={"name": name}, metadata_field=["signature_def"])
    packed = PredictionServiceStub(channel).GetModelMetadata(request).metadata["signature_def"]
    assert packed.Unpack(got := messages.SignatureDefMap()) and got == real


@pytest.mark.parametrize(
    ("signature", "inputs"),
    [
        ("serving_default", {"x": X}),
        ("other", {"x": X}),
        ("heated", {"x": X, "heat": np.float32(2)}),
        ("heated", {"x": normal(20_000, 2) + 1, "heat": np.float32(2)}),
        ("ranked", {"query": X, "items": X}),
        ("ranked", {"query": X[:1], "items": X}),
        ("any_rank", {"x": X}),
        ("any_rank", {"x": X.ravel()}),
    ],
)
def test_every_signature_answers_as_in_tensorflow(server, channel, signature, inputs):
    module = Module()
    want = {name: y.numpy() for name, y in module.signatures()[signature](*inputs.values()).items()}
    reply = grpc_predict(channel, "module", inputs, spec={"signature_name": signature})
    assert_close({name: tf.make_ndarray(y) for name, y in reply.outputs.items()}, want)
    columns = {name: x.tolist() for name, x in inputs.items()}
    got = server.predict("module", {"signature_name": signature, "inputs": columns})[1]["outputs"]
    assert_close({k: np.float32(y) for k, y in (got if len(want) > 1 else {"y": got}).items()}, want)


def test_what_a_signature_cannot_do_is_said(server):
    status, reply = server.predict("module", {"signature_name": "python", "inputs": [[1, 2]]})
    assert status == 501 and "PyFunc" in reply["error"] and "served without" in server.log.read_text()
    status, reply = server.predict("module", {"signature_name": "any_rank", "inputs": [[[1]]]})
    assert status == 400 and warm_up.FILE in reply["error"]
    assert server.predict("module", {"instances": [[1, 2, 3]]})[0] == 400


def loaded(path, signature=None, **settings):
    repository = Repository(
        Settings((ModelSource("m", path, loading=Loading(signature=signature)),), **settings)
    )
    repository.refresh()
    return repository


def test_two_names_of_one_function_load_once(folder, expected):
    version = loaded(folder / "keras", renames={"m:Row": "x"}).find("m")
    assert version.choose("serve") is version.choose("")
    assert (
        list(version.definitions.signature_def["serve"].inputs)
        == list(version.choose("").signature.inputs)
        == ["x"]
    )


def test_a_chosen_signature_becomes_the_default(folder):
    servable = loaded(folder / "module", "other").find("m").choose("")
    assert_close(servable._run([X])[0], X * np.float32([5, 7]))


def test_a_bad_warm_up_keeps_a_version_out(folder, expected, tmp_path):
    shutil.copytree(folder / "keras/7", tmp_path / "1")
    record_warm_up(tmp_path / "1", ("", {"Row": X[:, :1]}))
    assert "warmup_requests failed: input 'Row'" in loaded(tmp_path).statuses("m", 1, None)[1].error
    file = tmp_path / "1" / warm_up.FILE
    file.write_bytes(file.read_bytes()[:-1])
    assert "cut off" in loaded(tmp_path).statuses("m", 1, None)[1].error
    assert loaded(tmp_path, replays_warm_up=False).is_ready
