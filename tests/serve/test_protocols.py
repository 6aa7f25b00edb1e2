"""One real server with several models, driven by real clients."""

import base64
import gzip
import http.client
import json
import socket
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from reference import assert_close, keras_result, normal, randomize
from served import NO_PROXY, grpc_predict, save_version, scaler, serving

from bench.serving.process import free_port
from fastinfer.serve import templates
from fastinfer.serve.messages import MESSAGES

FEATURES = {
    "age": normal(3, 2),
    "ids": np.array([[1, 2], [3, 4], [0, 9]], "int32"),
    "word": np.array([["cat"], ["é"], ["?"]], object),
}
COLUMNS = {name: x.tolist() for name, x in FEATURES.items()}
BODY_BYTES = 200_000
PREDICT = b"POST /v1/models/scale:predict HTTP/1.1\r\nHost: a\r\n"


@pytest.fixture(scope="module")
def mixed():
    """Numbers, integers and strings in, and numbers and integers out."""
    keras = pytest.importorskip("keras")
    inputs = {
        "age": keras.Input((2,), name="age"),
        "ids": keras.Input((2,), dtype="int32", name="ids"),
        "word": keras.Input((1,), dtype="string", name="word"),
    }
    word = keras.layers.StringLookup(vocabulary=["cat", "é"])(inputs["word"])
    embedded = [keras.layers.Flatten()(keras.layers.Embedding(10, 3)(x)) for x in (inputs["ids"], word)]
    score = keras.layers.Dense(2)(keras.layers.Concatenate()([inputs["age"], *embedded]))
    return randomize(keras.Model(inputs, {"score": score, "token": word}))


@pytest.fixture(scope="module")
def expected(mixed):
    return keras_result(mixed, FEATURES)


@pytest.fixture(scope="module")
def server(tmp_path_factory, mixed):
    keras, folder = pytest.importorskip("keras"), tmp_path_factory.mktemp("models")
    save_version(mixed, folder / "mixed", 1)
    for version in (1, 2, 3):
        save_version(scaler(keras, version), folder / "scale", f"00{version}")
    x = keras.Input((1,), name="x")
    save_version(keras.Model(x, x - keras.ops.mean(x, axis=0)), folder / "centre", 1)
    x = keras.Input((2,))
    save_version(keras.Model(x, [keras.ops.relu(x), keras.ops.sum(x, axis=1)]), folder / "pair", 1)
    x, ids = keras.Input((1,), name="x"), keras.Input((3,), dtype="int32", name="ids")
    save_version(keras.Model([x, ids], [-x, x * keras.ops.cast(ids, "float32")]), folder / "two", 1)
    layers = [keras.layers.Embedding(9, 32), keras.layers.LSTM(32)]
    save_version(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]), folder / "ids", 1)
    layers = [keras.layers.TextVectorization(vocabulary=["a"]), keras.layers.Embedding(3, 32)]
    save_version(keras.Sequential([keras.Input((1,), dtype="string"), *layers]), folder / "text", 1)
    stateful = keras.Sequential([keras.Input((2, 1), batch_size=1), keras.layers.GRU(2, stateful=True)])
    save_version(stateful, folder / "stateful", 1)
    (folder / "saved/1").mkdir(parents=True)
    (folder / "saved/1/saved_model.pb").touch()
    policy = "model_version_policy { latest { num_versions: 2 } } version_labels { key: 'old' value: 2 }"
    configs = [
        f"config {{ name: '{path.name}' base_path: '{path}' {policy * (path.name == 'scale')} }}"
        for path in folder.iterdir()
    ]
    configs.append(
        f"config {{ name: 'team/a:b é' base_path: 'file://{folder}/scale' model_type: TENSORFLOW }}"
    )
    (folder / "config").write_text(f"model_config_list {{ {' '.join(configs)} }}")
    flags = [f"--model_config_file={folder / 'config'}", f"--max_body_bytes={BODY_BYTES}", "--max_rows=5000"]
    flags += ["--rename=centre:output_0=centred", "--enable_batching=true", "--num_load_threads=4"]
    flags += ["--skip_initialize_tpu", "--enable_grpc_healthcheck_service=true"]
    # Nothing may happen by the clock: no refusal for slowness, and no second try of the broken models.
    flags += ["--rest_api_timeout_in_ms=600000", "--max_queue_ms=600000", "--file_system_poll_wait_seconds=0"]
    with serving(folder, *flags) as started:
        yield started
    assert "Traceback" not in started.log.read_text()


def assert_outputs(got, expected):
    assert_close({name: np.array(got[name], y.dtype) for name, y in expected.items()}, expected)
    assert set(got) == set(expected)


def test_rest_in_rows_and_in_columns(server, expected):
    rows = [{name: column[i] for name, column in COLUMNS.items()} for i in range(3)]
    rows[1]["word"] = [{"b64": base64.b64encode("é".encode()).decode()}]
    rows[0]["word"], rows[2]["word"] = [{"b64": "Y2\r\nF0\n"}], [{"b64": "Pw"}]
    status, reply = server.predict("mixed", {"instances": rows, "signature_name": "serve"})
    assert status == 200
    assert_outputs({name: [row[name] for row in reply["predictions"]] for name in expected}, expected)
    assert type(reply["predictions"][0]["token"][0]) is int
    assert_outputs(server.predict("mixed", {"inputs": COLUMNS | {"extra": 1}})[1]["outputs"], expected)


def test_one_input_may_be_bare_or_named(server):
    for body in ({"instances": [[1], [2.5]]}, {"instances": [{"x": [1]}, {"x": [2.5]}]}):
        assert server.predict("scale", body) == (200, {"predictions": [[3], [7.5]]})
    for body in ({"inputs": [[1]]}, {"inputs": {"x": [[1]]}}):
        assert server.predict("scale", body) == (200, {"outputs": [[3]]})


def test_numbers_that_are_not_finite(server):
    reply = server.predict("scale", '{"inputs": [[NaN], [-Infinity], [0.5]]}')[1]
    np.testing.assert_array_equal(reply["outputs"], [[np.nan], [-np.inf], [1.5]])


def test_numbers_read_back_exactly_by_every_path(server):
    x = normal(200, 1) * np.float32(10) ** np.linspace(-36, 36, 200, dtype="float32")[:, None]
    x[:4, 0] = 0, 0.1, -0.0, 123456.7
    for rows in (*np.split(x, 20), x, np.full((1, 1), 3e38, "float32")):
        for key, reply_key in (("instances", "predictions"), ("inputs", "outputs")):
            got = server.predict("scale/versions/2", {key: rows.tolist()})[1][reply_key]
            with np.errstate(over="ignore"):
                assert np.array(got, "float32").tobytes() == (rows * 2).tobytes()
    assert server.predict("scale/versions/2", {"instances": [[0.05]]})[1] == {"predictions": [[0.1]]}


def test_several_outputs_of_a_small_model(server):
    rows = [{"output_0": [0, 2], "output_1": 1}, {"output_0": [3, 4], "output_1": 7}]
    request = {"instances": [[-1, 2], [3, 4]], "signature_name": "serving_default"}
    assert server.predict("pair", request) == (200, {"predictions": rows})
    assert server.predict("pair", request | {"signature_name": "other"})[0] == 400


def test_versions_and_labels(server):
    for route, factor in (("scale/versions/2", 2), ("scale/labels/old", 2), ("sc%61le/VERSIONS/003", 3)):
        assert server.predict(route, {"inputs": [[1]]}) == (200, {"outputs": [[factor]]})
    fine = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    listed = [{"version": "3", **fine}, {"version": "2", **fine}]
    assert server.get("/v1/models/scale") == (
        200,
        {"model_version_status": listed, "name": "scale", "ready": True},
    )
    assert server.get("/v1/models/scale/labels/old")[1] == {"model_version_status": listed[1:]}


def test_rest_metadata_is_tensorflow_servings_message(server):
    from google.protobuf import json_format
    from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap

    reply = server.get("/v1/models/centre/metadata")[1]
    assert reply["model_spec"] == {"name": "centre", "signature_name": "", "version": "1"}
    parsed = json_format.ParseDict(reply["metadata"]["signature_def"], SignatureDefMap())
    output = parsed.signature_def["serving_default"].outputs["centred"]
    assert (output.dtype, [dim.size for dim in output.tensor_shape.dim]) == (1, [-1, 1])


def test_a_name_may_be_percent_encoded(server):
    assert server.predict("team%2Fa%3Ab%20%C3%A9", {"inputs": [[1]]}) == (200, {"outputs": [[3]]})
    assert server.request("POST", "/v1/models/scale%3Apredict?trace=1", {"inputs": [[1]]})[0] == 200


def test_kserves_v1_routes(server):
    assert server.get("/") == (200, {"status": "alive"})
    assert {"scale", "mixed"} < set(server.get("/v1/models")[1]["models"])
    assert server.get("/v2/models") == server.get("/v1/models")
    assert server.get("/v1/models/stateful")[1]["ready"] is False


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("nothing", {"inputs": [[1]]}, 404, "Servable not found for request: Latest(nothing)"),
        ("scale/versions/1", {"inputs": [[1]]}, 404, "Specific(scale, 1)"),
        ("scale/labels/new", {"inputs": [[1]]}, 400, "label"),
        ("..%2F..%2Fscale", {"inputs": [[1]]}, 404, "Latest(../../scale)"),
        ("scale/versions/latest", {"inputs": [[1]]}, 400, "/versions/NUMBER"),
        ("saved", {"inputs": [[1]]}, 404, "Latest(saved). It did not load"),
        ("scale", {"inputs": [{"name": "x", "datatype": "FP32"}]}, 400, "belong to /v2/"),
        ("scale", {}, 400, "Missing"),
        ("scale", {"inputs": [[1]], "instances": [[1]]}, 400, "Both"),
        ("scale", {"instances": []}, 400, "at least one"),
        ("scale", {"instances": [{"x": [1]}, [1]]}, 400, "mix"),
        ("scale", {"instances": [{"x": [1], "y": 1}]}, 400, "takes the inputs ['x']"),
        ("scale", {"inputs": [[1]], "signature_name": "other"}, 400, "has ['serving_default', 'serve']"),
        ("scale", {"inputs": [[1], [1, 2]]}, 400, "ragged"),
        ("scale", {"inputs": [[1], [[1]]]}, 400, "a list"),
        ("scale", {"inputs": [[1, 2]]}, 400, "expected shape"),
        ("ids", {"instances": [1] * 1000}, 400, "add the batch axis"),
        ("pair", {"inputs": [1, 2]}, 400, "add the batch axis"),
        ("text", {"instances": [["a " * 1000]] + [[""]] * 100}, 413, "results would exceed"),
        ("scale", '{"inputs": [[1]], "signature_name": ' + "[" * 1010 + "]" * 1010 + "}", 400, "string"),
        ("scale", {"inputs": 1}, 400, "rows"),
        *(("scale", {"inputs": [[1], [item]]}, 400, "must hold numbers") for item in (None, True, "1")),
        ("scale", f'{{"inputs": [[NaN], [{10**400}]]}}', 400, "out of range"),
        ("scale", '{"inputs": ' + "[" * 40 + "]" * 40 + "}", 400, "nested"),
        ("scale", "[" * 50_000 + "NaN", 400, "JSON"),
        ("scale", b"\xff NaN", 400, "JSON"),
        ("scale", "[]", 400, "object"),
        ("scale", {"inputs": [[1]] * 5001}, 413, "rows"),
        ("mixed", {"inputs": [[1]]}, 400, "named"),
        ("mixed", {"inputs": COLUMNS | {"ids": [[1.0, 2]] * 3}}, 400, "must hold integers"),
        ("mixed", {"inputs": COLUMNS | {"ids": [[2**32 + 1, 2]] * 3}}, 400, "out of range for int32"),
        ("mixed", {"inputs": COLUMNS | {"ids": [[10, 2]] * 3}}, 400, "embedding"),
        ("mixed", {"inputs": COLUMNS | {"ids": [[1, 2]]}}, 400, "same number of rows"),
        ("mixed", {"inputs": COLUMNS | {"word": [[1]] * 3}}, 400, "strings"),
        ("mixed", {"inputs": COLUMNS | {"word": [[{"b64": "!"}]] * 3}}, 400, "decoded"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_rest_errors(server, route, body, status, words):
    got, reply = server.predict(route, body)
    assert (got, list(reply)) == (status, ["error"])
    assert words in reply["error"]


def test_other_routes(server):
    assert server.request("POST", "/v1/models/scale:classify", {})[0] == 501
    assert server.request("POST", "/v2/repository/index", {})[0] == 501
    assert server.request("HEAD", "/monitoring/prometheus/metrics") == (200, b"")
    assert server.predict("scale", "", Padding="a" * 140_000)[0] == 431
    assert server.request("DELETE", "/v1/models/scale")[0] == 400
    for path in ("/v1/models/scale:predict", "/v2/models/scale/infer"):
        status, reply = server.get(path)
        assert status == 400 and "takes POST" in reply["error"]
    assert server.get("/v1/models/nothing")[0] == server.get("/elsewhere")[0] == 404


def test_what_cannot_be_served_says_why(server):
    for name, words in (("stateful", "share one state"), ("saved", "it is empty")):
        [version] = server.get(f"/v1/models/{name}")[1]["model_version_status"]
        assert version["state"] == "END" and words in version["status"]["error_message"]
        assert words in server.log.read_text()
        assert server.get(f"/v2/models/{name}/ready") == (503, {"name": name, "ready": False})
    assert server.get("/v2/health/ready") == (503, {"live": True, "ready": False})
    assert "--num_load_threads has no meaning here" in server.log.read_text()


def test_size_limits_hold_for_every_encoding(server):
    body = b'{"inputs": [[1]]}'
    fitting, large = body.ljust(BODY_BYTES), body.ljust(BODY_BYTES + 1)
    for text, status in ((body, 200), (fitting, 200), (large, 413)):
        assert server.predict("scale", gzip.compress(text), Content_Encoding="gzip")[0] == status
        assert server.predict("scale", zlib.compress(text), Content_Encoding="deflate")[0] == status
        assert server.predict("scale", iter([text]))[0] == status  # in chunks
    in_chunks = b"%x\r\n%b\r\n0\r\n\r\n" % (len(large), large)
    assert server.predict("scale", in_chunks, Content_Length="10", Transfer_Encoding="chunked")[0] in (
        400,
        413,
    )
    assert server.predict("scale", fitting)[0] == 200
    assert server.predict("scale", b"", Content_Length=str(1 << 40))[0] == 413
    assert server.predict("scale", gzip.compress(body)[:-4], Content_Encoding="gzip")[0] == 400
    assert server.predict("scale", body, Content_Encoding="br")[0] == 400


def test_slow_clients_hold_up_no_one(server):
    head = PREDICT + b"Content-Length: 20\r\n"
    with server.send(head), server.send(head + b"\r\n{"):
        assert server.predict("scale", {"inputs": [[1]]})[0] == 200


@pytest.mark.parametrize("stated", [1000, 100_000])
def test_a_cut_off_body_is_refused_even_if_it_parses(server, stated):
    with server.send(PREDICT + b'Content-Length: %d\r\n\r\n{"inputs": [[1]]}' % stated) as client:
        client.shutdown(socket.SHUT_WR)
        assert client.recv(100)[:12] in (b"", b"HTTP/1.1 400")


@pytest.mark.parametrize(
    ("header", "ending", "status"),
    [
        (b"", b"", b"400"),
        (b"", b"5\r\n  ", b"400"),
        (b"", b"not a size\r\n", b"400"),
        (b"", b"0\r\n\r\n", b"200"),
        (b"Trailer: Note\r\n", b"0\r\nNote: a\r\n\r\n", b"200"),
        (b"", b"0\r\nContent-Encoding: br\r\n\r\n", b"200"),
    ],
)
def test_chunks_must_come_to_their_end(server, header, ending, status):
    chunk = b'11\r\n{"inputs": [[1]]}\r\n'
    with server.send(PREDICT + header + b"Transfer-Encoding: chunked\r\n\r\n" + chunk + ending) as client:
        if status == b"400":
            client.shutdown(socket.SHUT_WR)
        assert client.recv(100)[9:12] == status


def replies_in(stream):
    """The status and the body of each, until the server closes."""
    found = []
    while line := stream.readline():
        length = int(http.client.parse_headers(stream)["content-length"])
        found.append((int(line.split()[1]), stream.read(length)))
    return found


def raw_request(model, body, headers=b""):
    text = json.dumps(body).encode()
    return PREDICT.replace(b"scale", model) + headers + b"Content-Length: %d\r\n\r\n" % len(text) + text


def test_pipelined_requests_are_answered_in_order(server):
    queued, quick = raw_request(b"ids", {"inputs": [[1] * 9000]}), raw_request(b"scale", {"inputs": [[1]]})
    with server.send(quick + queued + quick + queued + b"not HTTP\r\n\r\n" + quick) as client:
        replies = replies_in(client.makefile("rb"))
    assert [status for status, _ in replies] == [200, 200, 200, 200, 400]
    assert (
        replies[0] == replies[2] == (200, b'{"outputs":[[3.0]]}') and replies[1] == replies[3] != replies[0]
    )


def test_an_offer_of_http_2_loses_no_body(server):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    first, last = (raw_request(b"scale", {"inputs": [[1]]}, x) for x in (offer, b"Connection: close\r\n"))
    with server.send(first * 1100 + last) as client:
        assert replies_in(client.makefile("rb")) == [(200, b'{"outputs":[[3.0]]}')] * 1101


def test_headers_and_trailers_have_an_end(server):
    trailers = PREDICT + b"Transfer-Encoding: chunked\r\n\r\n1\r\n \r\n0\r\n"
    for start in (PREDICT, trailers):
        with server.send(start + b"Endless: " + b"a" * 600_000) as client:
            assert client.recv(100).startswith(b"HTTP/1.1 431")


def test_rows_that_depend_on_each_other_are_never_merged(server):
    def centred(mean):
        return server.predict("centre", {"inputs": [[mean - 1], [mean + 1]] * 2000})[1]["outputs"]

    with ThreadPoolExecutor(8) as pool:
        assert all(y == [[-1], [1]] * 2000 for y in pool.map(centred, range(16)))


def test_metrics_count_only_served_names(server):
    def samples():
        families = text_string_to_metric_families(server.get("/monitoring/prometheus/metrics")[1].decode())
        return {(x.name, *sorted(x.labels.values())): x.value for family in families for x in family.samples}

    before = samples()
    for model, body in (("scale", [[1]]), ("scale", "x"), ("a%22%0Ab", [[1]])):
        server.predict(model, {"inputs": body})
    grown = {
        key for key, value in samples().items() if value == before.get(key, 0) + 1 and "bucket" not in key[0]
    }
    assert grown == {
        (":tensorflow:serving:request_count", "OK", "scale"),
        (":tensorflow:serving:request_count", "INVALID_ARGUMENT", "scale"),
        (":tensorflow:serving:request_latency_count", "REST", "predict", "scale"),
    }


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", NO_PROXY) as opened:
        yield opened


def floats(shape, values):
    return {"dtype": 1, "tensor_shape": {"dim": [{"size": size} for size in shape]}, "float_val": values}


def test_grpc_predict(channel, expected):
    import tensorflow as tf

    reply = grpc_predict(channel, "mixed", FEATURES)
    assert_close({name: tf.make_ndarray(y) for name, y in reply.outputs.items()}, expected)
    assert len(reply.outputs["score"].float_val) == 6
    assert (reply.model_spec.version.value, reply.model_spec.signature_name) == (1, "serving_default")
    assert list(grpc_predict(channel, "mixed", FEATURES, output_filter=["token"]).outputs) == ["token"]
    for values, want in (([1, 2], [2, 4, 4]), ([], [0, 0, 0])):
        reply = grpc_predict(channel, "scale", {"x": floats([3, 1], values)}, spec={"version_label": "old"})
        assert reply.outputs["output_0"].float_val == want


@pytest.mark.parametrize(
    ("model", "inputs", "code"),
    [
        ("nothing", {"x": floats([1, 1], [1])}, "NOT_FOUND"),
        ("", {}, "INVALID_ARGUMENT"),
        ("scale", {"y": floats([1, 1], [1])}, "INVALID_ARGUMENT"),
        ("scale", {"x": np.ones((1, 1), "float64")}, "INVALID_ARGUMENT"),
        ("scale", {"x": floats([1, 1], [1, 2])}, "INVALID_ARGUMENT"),
        ("scale", {"x": floats([-1, 1], [1])}, "INVALID_ARGUMENT"),
        ("scale", {"x": floats([2, 1], []) | {"tensor_content": b"1234"}}, "INVALID_ARGUMENT"),
        ("scale", {"x": floats([1 << 40, 1], [1])}, "RESOURCE_EXHAUSTED"),
        ("scale", {"x": np.ones((BODY_BYTES // 4 + 1, 1), "float32")}, "RESOURCE_EXHAUSTED"),
    ],
)
def test_grpc_errors(channel, model, inputs, code):
    with pytest.raises(grpc.RpcError) as caught:
        grpc_predict(channel, model, inputs)
    assert caught.value.code().name == code


def test_grpc_status_and_metadata(channel):
    from tensorflow_serving import apis
    from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc

    models = model_service_pb2_grpc.ModelServiceStub(channel)
    reply = models.GetModelStatus(
        apis.get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "scale"})
    )
    assert [(x.version, x.state) for x in reply.model_version_status] == [(3, 30), (2, 30)]
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        models.HandleReloadConfigRequest(apis.model_management_pb2.ReloadConfigRequest())

    messages = apis.get_model_metadata_pb2
    request = messages.GetModelMetadataRequest(model_spec={"name": "mixed"}, metadata_field=["signature_def"])
    reply = prediction_service_pb2_grpc.PredictionServiceStub(channel).GetModelMetadata(request)
    signatures = messages.SignatureDefMap()
    assert reply.metadata["signature_def"].Unpack(signatures)
    inputs = signatures.signature_def["serving_default"].inputs
    assert {name: x.dtype for name, x in inputs.items()} == {"age": 1, "ids": 3, "word": 7}


def test_grpc_requests_that_look_alike_get_their_own_answers(channel):
    for n, x in enumerate([*normal(6, 2, 1), np.zeros((2, 1), "float32"), np.ones((2, 1), "float32")]):
        for version in (2, 3):
            for tensor in (x, floats([2, 1], x.ravel())):
                reply = grpc_predict(channel, "scale", {"x": tensor}, spec={"version": {"value": version}})
                assert reply.outputs["output_0"].float_val == (x * version).ravel().tolist()
        ids = np.arange(n, n + 6, dtype="int32").reshape(2, 3)
        inputs = [
            {"name": "ids", "datatype": "INT32", "shape": [2, 3]},
            {"name": "x", "datatype": "FP32", "shape": [2, 1]},
        ]
        reply = grpc_infer(
            channel, "two", inputs, id=str(n // 4), raw_input_contents=[ids.tobytes(), x.tobytes()]
        )
        assert reply.raw_output_contents == [(-x).tobytes(), (x * np.float32(ids)).tobytes()]
        assert reply.id == str(n // 4)


def test_a_template_needs_more_than_bytes_that_match():
    x = np.float32([1, 2])
    assert templates.of_request(b"a" + x.tobytes(), [x], lambda data: [np.frombuffer(data[1:], "float32")])
    assert not templates.of_request(b"a" + x.tobytes(), [x], lambda data: [x])


def test_grpc_names_an_unknown_signature_as_tensorflow_serving_does(channel):
    with pytest.raises(grpc.RpcError, match="FAILED_PRECONDITION"):
        grpc_predict(channel, "scale", {"x": floats([1, 1], [1])}, spec={"signature_name": "other"})


def test_grpc_health_follows_readiness(channel):
    check, not_serving = channel.unary_unary("/grpc.health.v1.Health/Check"), b"\x08\x02"
    assert check(b"") == check(b"\x0a\x11PredictionService") == not_serving
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        check(b"\x0a\x01a")
    assert next(channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")) == not_serving


def grpc_infer(channel, model, inputs, **fields):
    request = MESSAGES["InferRequest"](model_name=model, inputs=inputs, **fields).SerializeToString()
    reply = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(request, timeout=60)
    return MESSAGES["InferResponse"].FromString(reply)


def test_open_inference_over_grpc(channel, expected):
    words = [word.encode() for word in FEATURES["word"].flat]
    inputs = [
        {"name": "word", "datatype": "BYTES", "shape": [3, 1], "contents": {"bytes_contents": words}},
        {
            "name": "ids",
            "datatype": "INT32",
            "shape": [3, 2],
            "contents": {"int_contents": FEATURES["ids"].flat},
        },
        {
            "name": "age",
            "datatype": "FP32",
            "shape": [3, 2],
            "contents": {"fp32_contents": FEATURES["age"].flat},
        },
    ]
    reply = grpc_infer(channel, "mixed", inputs, id="7", outputs=[{"name": "score"}])
    assert (reply.id, reply.model_version, len(reply.outputs), reply.outputs[0].shape) == (
        "7",
        "1",
        1,
        [3, 2],
    )
    assert_close(np.frombuffer(reply.raw_output_contents[0], "float32").reshape(3, 2), expected["score"])


@pytest.mark.parametrize(
    ("tensor", "fields", "words"),
    [
        ({}, {}, "fp32_contents has 0 values"),
        ({"name": "y"}, {}, "takes the inputs"),
        ({"datatype": "FP64"}, {}, "must be FP32"),
        ({"shape": [5001, 1]}, {}, "5001 rows"),
        ({"parameters": {"shared_memory_region": {"string_param": "a"}}}, {}, "extension"),
        ({}, {"raw_input_contents": [b"123"]}, "needs 4 bytes"),
        ({}, {"raw_input_contents": [b"1234"] * 2}, "all inputs"),
        ({}, {"model_version": "new"}, "a version is a number"),
        ({}, {"model_version": "1"}, "NOT_FOUND"),
    ],
)
def test_open_inference_errors_over_grpc(channel, tensor, fields, words):
    with pytest.raises(grpc.RpcError, match=words):
        grpc_infer(channel, "scale", [{"name": "x", "datatype": "FP32", "shape": [1, 1]} | tensor], **fields)


@pytest.mark.parametrize("style", ["defaults", "json", "gzip"])
def test_triton_client(server, expected, style):
    triton = pytest.importorskip("tritonclient.http")
    inputs = [
        triton.InferInput(name, list(x.shape), datatype).set_data_from_numpy(x, binary_data=style != "json")
        for (name, x), datatype in zip(FEATURES.items(), ("FP32", "INT32", "BYTES"), strict=True)
    ]
    outputs = [triton.InferRequestedOutput(name, binary_data=name == "token") for name in expected]
    more = {"defaults": {}, "json": {"outputs": outputs}, "gzip": {"request_compression_algorithm": "gzip"}}
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        reply = client.infer("mixed", inputs[::-1], request_id="7", **more[style])
        assert_close({name: reply.as_numpy(name) for name in expected}, expected)
        assert (reply.get_response()["id"], reply.get_response()["model_version"]) == ("7", "1")
        with pytest.raises(triton.InferenceServerException, match="takes the inputs"):
            client.infer("mixed", inputs[:2])
        assert client.is_server_live() and client.is_model_ready("scale", "2")
        assert not client.is_model_ready("scale", "1")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        metadata = client.get_model_metadata("scale")
    assert metadata["versions"] == ["2", "3"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 1]}]


def test_open_inference_by_hand(server):
    def infer(binary=b"", length=None, **changes):
        tensor = {"name": "x", "datatype": "FP32", "shape": [2, 1], "data": [[1], [2]]} | changes
        text = json.dumps({"inputs": [tensor]}).encode() if length != 0 else b""
        header = {"Inference-Header-Content-Length": str(len(text) if length is None else length)}
        return server.request("POST", "/v2/models/scale/infer", text + binary, header)

    assert infer()[1]["outputs"] == [
        {"name": "output_0", "datatype": "FP32", "shape": [2, 1], "data": [3, 6]}
    ]
    assert infer(np.float32(2).tobytes(), length=0)[1].endswith(np.float32(6).tobytes())
    wrong = [{"shape": [3, 1]}, {"shape": [True, 2]}, {"datatype": "FP64"}, {"data": None}, {"binary": b"1"}]
    wrong += [{"length": length} for length in (-1, 10**6, "x")]
    wrong += [{"binary": b"1234", "parameters": {"binary_data_size": size}} for size in (-4, 4, 8)]
    assert [infer(**changes)[0] for changes in wrong] == [400] * len(wrong)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"instances": [[1]]}, "belongs to /v1/"),
        ({"inputs": [[1]]}, "each with 'name', 'datatype'"),
        ({"inputs": {"x": [[1]]}}, "each with 'name', 'datatype'"),
        ({"inputs": [{"name": "x", "shape": [1, 1], "data": [1]}]}, "input 'x' has no 'datatype'"),
        ({"inputs": [{"name": "x", "shape": [1, 1], "datatype": "FP32"}]}, "input 'x' has no 'data'"),
        (
            {"inputs": [{"name": "x", "parameters": {"binary_data_size": 4}}]},
            "Inference-Header-Content-Length",
        ),
    ],
)
def test_open_inference_errors(server, body, words):
    status, reply = server.request("POST", "/v2/models/scale/infer", body)
    assert status == 400 and words in reply["error"]


def test_requests_with_the_same_json_get_their_own_answers(server):
    def infer(model, tensors, outputs, extra=b""):
        inputs = [
            {"name": name, "datatype": kind, "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
            for name, kind, x in tensors
        ]
        wanted = [{"name": name, "parameters": {"binary_data": True}} for name in outputs]
        text = json.dumps({"inputs": inputs, "outputs": wanted}).encode()
        body = b"".join([text, *(x.tobytes() for *_, x in tensors), extra])
        header = {"Inference-Header-Content-Length": str(len(text))}
        status, reply = server.request("POST", f"/v2/models/{model}/infer", body, header)
        if status != 200:
            return status
        head, brace, data = reply.partition(b"}}]}")
        return [x["shape"] for x in json.loads(head + brace)["outputs"]], np.frombuffer(
            data, "float32"
        ).tolist()

    for n in (1, 2, 3):
        x = np.full((1, 1), n, "float32")
        for version in (2, 3):
            assert infer(f"scale/versions/{version}", [("x", "FP32", x)], ["output_0"]) == (
                [[1, 1]],
                [n * version],
            )
        assert infer("scale", [("x", "FP32", x)], ["output_0"], extra=b"1234") == 400
        tensors = [("ids", "INT32", np.full((1, 3), n + 1, "int32")), ("x", "FP32", x)]
        assert infer("two", tensors, ["output_1", "output_0"]) == ([[1, 3], [1, 1]], [n * (n + 1)] * 3 + [-n])


def test_a_port_in_use_and_a_bad_file_stop_the_command(server, tmp_path):
    (tmp_path / "model.keras").touch()
    command = [sys.executable, "-m", "fastinfer", "serve", tmp_path / "model.keras", "--port=0"]
    for port, words in ((server.port, "cannot listen"), (free_port(), "it is empty")):
        ended = subprocess.run(
            [*command, f"--rest_api_port={port}"], capture_output=True, text=True, timeout=60
        )
        assert ended.returncode == 1 and words in ended.stderr and "Traceback" not in ended.stderr
