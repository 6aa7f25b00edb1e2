"""Versions come and go, workers die, and the server is stopped."""

import http.client
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Event

import grpc
import numpy as np
import pytest
from served import NO_PROXY, eventually, save_version, scaler, serving

from bench.serving.process import listens, workers_of
from fastinfer.errors import InputError
from fastinfer.serve import config_files
from fastinfer.serve.repository import Repository
from fastinfer.serve.settings import Batching, ModelSource, Settings
from fastinfer.serve.supervisor import Restarts

ONE = {"inputs": [[1]]}


def test_a_swap_fails_no_request_and_sigterm_finishes_the_last(keras3, tmp_path):
    save_version(scaler(keras3, 1), tmp_path / "m", 1)
    content = save_version(scaler(keras3, 2), tmp_path / "draft", 2, "h5").read_bytes()
    flags = ["--model_name=m", f"--model_base_path={tmp_path / 'm'}", "--file_system_poll_wait_seconds=0.05"]
    with serving(tmp_path, *flags) as server, ThreadPoolExecutor(1) as pool:
        replies, done = [], Event()

        def ask():
            while not done.wait(0.002):
                replies.append(server.predict("m", ONE))

        asking = pool.submit(ask)
        try:
            eventually(lambda: replies)
            (tmp_path / "draft/2/model.h5").write_bytes(content[: len(content) // 2])
            (tmp_path / "draft/2").rename(tmp_path / "m/2")
            eventually(lambda: "did not load" in server.log.read_text())
            (tmp_path / "m/2/model.h5").write_bytes(content)
            eventually(
                lambda: server.get("/v1/models/m/versions/1")[1]["model_version_status"][0]["state"] == "END"
            )
            eventually(lambda: replies[-1][1] == {"outputs": [[2]]})
        finally:
            done.set()
        asking.result()
        factors = [reply["outputs"][0][0] for _, reply in replies]
        assert factors == sorted(factors) and set(factors) == {1, 2}

        body = json.dumps(ONE).encode()
        head = b"POST /v1/models/m:predict HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n"
        with server.send(head + b"Content-Length: %d\r\n\r\n" % len(body)) as client:
            assert b"100 Continue" in client.recv(100)
            server.process.terminate()
            eventually(lambda: not listens(server.port))
            assert server.process.poll() is None
            client.sendall(body)
            assert client.makefile("rb").read().endswith(b'{"outputs":[[2.0]]}')
        assert server.process.wait(60) == 0


def test_sighup_reads_all_again_and_drops_nothing(keras3, tmp_path, tmp_path_factory):
    """Nothing is polled here. One HTTP connection and one Unix socket serve throughout."""

    def configure(*names):
        entries = (f"config {{ name: '{name}' base_path: '{tmp_path}/m' }}" for name in names)
        (tmp_path / "config").write_text(f"model_config_list {{ {' '.join(entries)} }}")

    save_version(scaler(keras3, 1), tmp_path / "m", 1)
    configure("m")
    unix = tmp_path_factory.mktemp("s") / "s"
    flags = [f"--model_config_file={tmp_path}/config", "--file_system_poll_wait_seconds=0"]
    with serving(tmp_path, *flags, f"--grpc_socket_path={unix}") as server, server.connect() as connection:

        def factor():
            connection.request("POST", "/v1/models/m:predict", json.dumps(ONE))
            with grpc.insecure_channel(f"unix:{unix}", NO_PROXY) as channel:
                assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60) == b"\x08\x01"
            return json.load(connection.getresponse())["outputs"][0][0]

        assert factor() == 1
        workers = workers_of(server.process)
        save_version(scaler(keras3, 2), tmp_path / "m", 2)
        configure("m", "m")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: factor() == 1 and "all stays as it is" in server.log.read_text())
        configure("m", "new")
        os.killpg(server.process.pid, signal.SIGHUP)
        eventually(lambda: factor() == 2 and server.predict("new", ONE)[0] == 200)
        assert workers_of(server.process) == workers

        os.kill(workers[0], signal.SIGKILL)  # its replacement has the new configuration too
        eventually(lambda: server.log.read_text().count("Serving version 2 of 'new'") == 2)


def test_slow_clients_are_cut_off(tmp_path):
    """With a server of its own, since a short limit would fail other requests on a slow machine."""
    head = b"POST /v1/models/m:predict HTTP/1.1\r\nHost: a\r\nContent-Length: 20\r\n"
    with serving(tmp_path, f"--model_base_path={tmp_path}", "--rest_api_timeout_in_ms=2000") as server:
        server.send(head + b"\r\n{").close()
        with (
            server.send(head) as in_head,
            server.send(head + b"\r\n{") as in_body,
            grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", NO_PROXY) as channel,
        ):
            predict, done = channel.stream_unary("/tensorflow.serving.PredictionService/Predict"), Event()
            try:
                with pytest.raises(grpc.RpcError, match="did not arrive"):
                    predict(iter(done.wait, True), timeout=60)
            finally:
                done.set()
            assert in_head.recv(100)[:12] in (b"", b"HTTP/1.1 408")
            assert in_body.recv(100).startswith(b"HTTP/1.1 408")
    assert "Traceback" not in server.log.read_text()


def test_requests_whose_clients_have_gone_leave_the_queue(keras3, tmp_path):
    """A batch starts only once two rows wait, and one row is far too much work for the event loop."""
    layers = [keras3.layers.Embedding(2, 128), keras3.layers.LSTM(128)]
    model = keras3.Sequential([keras3.Input((None,), dtype="int32", name="x"), *layers])
    (tmp_path / "batching").write_text(
        "max_batch_size { value: 2 } batch_timeout_micros { value: 600000000 }"
    )
    flags = ["--enable_batching", f"--batching_parameters_file={tmp_path / 'batching'}", "--port=0"]
    flags += ["--max_queue_ms=600000", "--rest_api_timeout_in_ms=600000"]
    row = [1] * 5000
    requests = {
        "/v1/models/model:predict": {"inputs": [row]},
        "/v2/models/model/infer": {
            "inputs": [{"name": "x", "datatype": "INT32", "shape": [1, 5000], "data": row}]
        },
    }
    with serving(tmp_path, save_version(model, tmp_path, 1), *flags) as server:

        def has_cancelled(count):
            return b'status="CANCELLED"} %d.0' % count in server.get("/monitoring/prometheus/metrics")[1]

        for count, (route, request) in enumerate(requests.items(), 1):
            with server.connect() as connection:
                connection.request("POST", route, json.dumps(request))
            eventually(partial(has_cancelled, count))
        with ThreadPoolExecutor(2) as pool:  # those that stay are answered
            assert [
                status for status, _ in pool.map(partial(server.request, "POST"), requests, requests.values())
            ] == [200, 200]
    assert "Traceback" not in server.log.read_text()


def test_a_replacement_that_dies_too_leaves_the_other_worker_serving(tmp_path):
    with serving(tmp_path, f"--model_base_path={tmp_path}", "--workers=2", "--port=0") as server:
        eventually(lambda: len(workers_of(server.process)) == 2)
        survivor, *_ = seen = workers_of(server.process)
        eventually(lambda: server.log.read_text().count("has no folder of a version") == 2)
        for _ in range(2):
            os.kill(seen[-1], signal.SIGKILL)
            eventually(lambda: set(workers_of(server.process)) - set(seen))
            seen.extend(set(workers_of(server.process)) - set(seen))
        assert set(workers_of(server.process)) == {survivor, seen[-1]}
        eventually(lambda: listens(server.port))
        assert server.get("/v2/health/live")[0] == 200
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_pauses_grow_with_early_deaths_and_end_with_a_long_life():
    restarts = Restarts(2)
    assert [restarts.note_death(0, is_early=True, now=101) for _ in range(7)] == [0, 1, 3, 7, 15, 30, 30]
    assert not restarts.is_crash_loop  # the other one lives
    assert [restarts.take_due(now) for now in (130, 131, 132)] == [[], [0], []]
    assert restarts.note_death(0, is_early=False, now=140) == 0


def test_the_server_ends_if_no_worker_can_start(tmp_path):
    command = [sys.executable, "-m", "fastinfer", "serve", f"--model_base_path={tmp_path}"]
    flags = ["--rest_api_port=0", "--port=0", f"--grpc_socket_path={tmp_path / 'absent/socket'}"]
    ended = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=180)
    assert ended.returncode == 1 and "failed to start 3 times" in ended.stderr


def test_tls_on_both_ports_and_a_worker_that_dies(keras3, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    request += " -addext basicConstraints=critical,CA:FALSE"
    command = [*request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    model = save_version(scaler(keras3, 1), tmp_path, 1)
    flags = [f"--tls_cert={certificate}", f"--tls_key={key}", f"--tls_client_ca={certificate}", "--workers=2"]
    with serving(tmp_path, model, *flags) as server:

        def is_live(shows_certificate):
            context = ssl.create_default_context(cafile=certificate)
            if shows_certificate:
                context.load_cert_chain(certificate, key)
            connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context, timeout=60)
            try:
                connection.request("GET", "/v2/health/live")
                return connection.getresponse().status == 200
            except OSError:
                return False
            finally:
                connection.close()

        def grpc_outcome(*identity):
            credentials = grpc.ssl_channel_credentials(certificate.read_bytes(), *identity)
            with grpc.secure_channel(f"127.0.0.1:{server.grpc_port}", credentials, NO_PROXY) as channel:
                with pytest.raises(grpc.RpcError) as caught:
                    channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(b"\xff", timeout=60)
            return caught.value.code().name

        assert is_live(True) and not is_live(False)
        assert grpc_outcome(key.read_bytes(), certificate.read_bytes()) == "INVALID_ARGUMENT"
        assert grpc_outcome() == "UNAVAILABLE"
        eventually(lambda: server.log.read_text().count("Serving version") == 2)
        os.kill(workers_of(server.process)[0], signal.SIGKILL)
        eventually(lambda: server.log.read_text().count("Serving version") == 3)
        eventually(lambda: listens(server.port))  # a worker logs its models before it opens the port
        assert is_live(True)

        subprocess.run(command, check=True, capture_output=True)
        assert not is_live(True)
        server.process.send_signal(signal.SIGHUP)
        identity = key.read_bytes(), certificate.read_bytes()
        eventually(lambda: is_live(True) and grpc_outcome(*identity) == "INVALID_ARGUMENT")


def factors(repository):
    versions = repository.models["m"].versions
    return {number: x.choose("")._run([np.ones((1, 1))])[0].item() for number, x in versions.items()}


def test_the_newest_version_that_loads_is_served(keras3, tmp_path):
    files = {number: save_version(scaler(keras3, number), tmp_path, number) for number in (1, 2, 10)}
    content = files[10].read_bytes()
    files[10].write_bytes(b"")
    (tmp_path / "notes").mkdir()
    repository = Repository(Settings((ModelSource("m", tmp_path),)))
    repository.refresh()
    assert factors(repository) == {2: 2}
    files[10].write_bytes(content)
    repository.refresh(debounce=True)
    assert factors(repository) == {2: 2}
    repository.refresh(debounce=True)
    assert factors(repository) == {10: 10}
    (files[10].parent / "dangling").symlink_to("nowhere")
    files[10].write_bytes(b"")
    repository.refresh()
    assert factors(repository) == {10: 10} and "empty" in repository.statuses("m", 10, None)[10].error
    shutil.copy(files[1], files[10])  # replaced where it is
    repository.refresh()
    assert factors(repository) == {10: 1}
    shutil.rmtree(files[10].parent)  # rolled back
    repository.refresh()
    assert factors(repository) == {2: 2}
    shutil.rmtree(tmp_path)
    repository.refresh()
    assert factors(repository) == {2: 2}


def test_a_label_moves_only_to_a_version_that_has_loaded(keras3, tmp_path):
    save_version(scaler(keras3, 1), tmp_path, 1)
    save_version(scaler(keras3, 2), tmp_path, 2)
    source = ModelSource("m", tmp_path, None, frozenset({1}), {"stable": 1})
    repository = Repository(Settings((source,)))
    repository.refresh()
    assert factors(repository) == {1: 1}
    repository._sources = (replace(source, specific=frozenset({2, 3}), labels={"stable": 3}),)
    repository.refresh()
    assert repository.find("m", label="stable").number == 1
    save_version(scaler(keras3, 3), tmp_path, 3)
    repository.refresh()
    assert repository.find("m", label="stable").number == 3 and factors(repository) == {2: 2, 3: 3}


def test_a_waiting_label_stops_no_rollback_and_a_new_model_no_service(keras3, tmp_path):
    files = [save_version(scaler(keras3, number), tmp_path, number) for number in (1, 2)]
    repository = Repository(Settings((source := ModelSource("m", tmp_path, labels={"stable": 2}),)))
    repository.refresh()
    shutil.rmtree(files[1].parent)
    repository._sources = replace(source, labels={"stable": 3}), ModelSource("absent", tmp_path / "absent")
    repository.refresh()
    assert (repository.find("m").number, repository.find("m", label="stable").number) == (1, 2)
    assert repository.is_ready


def test_configuration_files(tmp_path):
    def written(text):
        (tmp_path / "file").write_text(text)
        return tmp_path / "file"

    batching = "max_batch_size { value: 32 } batch_timeout_micros { value: 500 } allowed_batch_sizes: 32"
    assert config_files.read_batching(written(batching)) == Batching(32, 10, 0.0005)
    assert config_files.read_metrics_path(written("prometheus_config { enable: true path: '/m' }")) == "/m"
    assert config_files.read_metrics_path(written("")) is None
    assert config_files.read_tls(written("server_key: 'a' server_cert: 'b'")).key == b"a"
    model = "model_config_list {{ config {{ name: 'm' base_path: '{}' {} }} }}".format
    [source] = config_files.read_models(written(model("/m", "model_version_policy { all {} }")))
    assert (source.newest, source.specific) == (None, None)
    for text in ("", model("/m", "colour: 1"), model("gs://bucket/m", "")):
        with pytest.raises(InputError):
            config_files.read_models(written(text))


def test_the_messages_leave_the_default_pool_to_tensorflow():
    check = (
        "import sys, fastinfer.serve.grpc_server, fastinfer.serve.launch;"
        "assert 'tensorflow' not in sys.modules;"
        "from google.protobuf import descriptor_pool;"
        "descriptor_pool.Default().FindMessageTypeByName('tensorflow.serving.PredictRequest')"
    )
    ended = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert ended.stderr.splitlines()[-1].startswith("KeyError")


@pytest.mark.slow
def test_soak():
    assert subprocess.run([sys.executable, "-m", "bench.serving.soak"]).returncode == 0
