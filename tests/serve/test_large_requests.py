"""Large requests, in the server's own process: they read as small ones do, and a refusal costs little."""

import asyncio
import gzip
import json
import random
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from served import save_version

from fastinfer.errors import InputError
from fastinfer.serve import bodies, documents, tf_rest, tf_tensors
from fastinfer.serve.config_files import read_models
from fastinfer.serve.grpc_server import GrpcServer
from fastinfer.serve.http import Application
from fastinfer.serve.messages import MESSAGES
from fastinfer.serve.metrics import Metrics
from fastinfer.serve.repository import Repository
from fastinfer.serve.settings import ModelSource, Settings

ROWS = 1_000_000


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    keras, folder = pytest.importorskip("keras"), tmp_path_factory.mktemp("models")
    x, text = keras.Input((None,), dtype="float64", name="x"), keras.Input((1,), dtype="string", name="x")
    save_version(keras.Model(x, keras.layers.Identity(dtype="float64")(x)), folder / "echo", 1)
    save_version(keras.Model(text, keras.layers.StringLookup(vocabulary=["a"])(text)), folder / "text", 1)
    settings = Settings(tuple(ModelSource(name, folder / name) for name in ("echo", "text")))
    (repository := Repository(settings)).refresh()
    return repository, Metrics(folder), settings


async def exchange(application, method, path, body=b"", headers=()):
    named = {key.encode(): value.encode() for key, value in dict(headers).items()}
    reply = application.answer(method, path.encode(), named, body)
    status, _, text = reply if isinstance(reply, tuple) else await reply
    return status, json.loads(text)


def post(parts, path, body, headers=()):
    return asyncio.run(exchange(Application(*parts), b"POST", path, body, headers))


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(bodies, "LARGE_BYTES", 0)
    monkeypatch.setattr(documents, "LARGE_BYTES", 0)
    monkeypatch.setattr(documents, "_PIECE_BYTES", 24)


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, list | documents.LongList):
        items = [whole(item) for item in value]
        assert len(items) == len(value)
        return items
    return value


def test_pieces_give_what_one_parse_gives(tiny_pieces):
    rng = random.Random(0)
    document = {"a": [[1, 2.5] * 9, [], {'k"]': "\\", "é": [[0]] * 9}, "],[" * 12], "b": None, "c": {}}
    for _ in range(3000):
        text = bytearray(json.dumps(document, indent=rng.choice([None, 1])).encode())
        at = rng.randrange(len(text) + 1)
        text[at : at + rng.randrange(2)] = rng.choice([b"", *(bytes([x]) for x in b'[]{},:" 1\\')])
        try:
            want = json.loads(text)
        except ValueError:
            with pytest.raises(InputError):
                whole(documents.parse_object(bytes(text)))
        else:
            assert whole(documents.parse_object(bytes(text))) == want


def test_every_form_keeps_float64_in_pieces(parts, tiny_pieces):
    rows = (1.7e9 + np.arange(12).reshape(3, 4) / 8).tolist()
    for key, value in [("instances", rows), ("instances", [{"x": x} for x in rows]), ("inputs", {"x": rows})]:
        status, reply = post(parts, "/v1/models/echo:predict", json.dumps({key: value}).encode())
        assert (status, *reply.values()) == (200, rows)
    for data in (rows, np.ravel(rows).tolist()):
        body = json.dumps({"inputs": [{"data": data, "name": "x", "datatype": "FP64", "shape": [3, 4]}]})
        reply = post(parts, "/v2/models/echo/infer", body.encode())[1]
        assert reply["outputs"][0]["data"] == np.ravel(rows).tolist()
    status, reply = post(parts, "/v1/models/echo:predict", json.dumps({"inputs": [*rows, [1]]}).encode())
    assert status == 400 and "ragged" in reply["error"]


def repeated(item):
    return b"[" + b",".join([item] * ROWS) + b"]"


@pytest.mark.parametrize("is_compressed", [False, True])
def test_too_many_rows_are_refused_unparsed(parts, is_compressed):
    rows, entry = repeated(b"[0]"), b'"name":"x","shape":[%d,1],"datatype":' % ROWS
    head = b'{"inputs":[{%b"BYTES","parameters":{"binary_data_size":%d}}]}' % (entry, 4 * ROWS)
    for path, body, headers in [
        ("/v1/models/echo:predict", b'{"instances":%b}' % rows, {}),
        ("/v1/models/echo:predict", b'{"\\u0069nstances":%b}' % repeated(b'{"x":[NaN]}'), {}),
        ("/v1/models/echo:predict", b'{"inputs":%b}' % rows, {}),
        ("/v1/models/echo:predict", b'{"other":%b,"inputs":{"x":%b}}' % (rows, rows), {}),
        ("/v2/models/echo/infer", b'{"inputs":[{"data":%b,%b"FP64"}]}' % (rows, entry), {}),
        (
            "/v2/models/text/infer",
            head + bytes(4 * ROWS),
            {"inference-header-content-length": str(len(head))},
        ),
    ]:
        sent = gzip.compress(body, 1) if is_compressed else body
        tracemalloc.start()
        status, reply = post(parts, path, sent, headers | {"content-encoding": "gzip" * is_compressed})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert status == 413 and f"{ROWS} rows" in reply["error"]
        assert peak < 4 * len(body)


def test_grpc_looks_at_the_shape_before_the_values(parts, monkeypatch):
    def predict(shape, values):
        tensor = {"dtype": 2, "tensor_shape": {"dim": [{"size": n} for n in shape]}, "double_val": values}
        request = MESSAGES["PredictRequest"](model_spec={"name": "echo"}, inputs={"x": tensor})
        method = GrpcServer(*parts).methods["tensorflow.serving.PredictionService"]["Predict"]
        return MESSAGES["PredictResponse"].FromString(asyncio.run(method(request.SerializeToString())))

    values = 1.7e9 + np.arange(200_000) / 8
    assert predict((2, 100_000), values).outputs["output_0"].double_val == values.tobytes()
    monkeypatch.delattr(tf_tensors, "_read")
    for given in (values, [1]):
        with pytest.raises(InputError, match="200000 rows"):
            predict((200_000, 1), given)


def test_health_is_answered_while_a_large_body_is_read(parts, monkeypatch):
    is_reading, was_answered, read = threading.Event(), threading.Event(), tf_rest.read_request

    def read_slowly(*arguments):
        is_reading.set()
        assert was_answered.wait(20)
        return read(*arguments)

    async def both():
        application, body = Application(*parts), b'{"instances":%b}' % repeated(b"[0]")
        large = asyncio.create_task(exchange(application, b"POST", "/v1/models/echo:predict", body))
        await asyncio.to_thread(is_reading.wait, 20)
        health = await exchange(application, b"GET", "/v2/health/live")
        was_answered.set()
        return health[0], (await large)[0]

    monkeypatch.setattr(tf_rest, "read_request", read_slowly)
    assert asyncio.run(both()) == (200, 413)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_config_file_as_windows_saves_it(tmp_path, encoding):
    text = '# models\r\nmodel_config_list {\r\n config { name: "größe" base_path: "/m" }\r\n}\r\n'
    (tmp_path / "models.config").write_bytes(text.encode(encoding))
    assert read_models(tmp_path / "models.config") == (ModelSource("größe", Path("/m")),)
